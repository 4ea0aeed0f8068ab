#include "worker/checkpoint/http_get.h"

#include <curl/curl.h>

#include <cstdlib>
#include <memory>

#include "common/log.h"
#include "common/status.h"

// Older versions send credentials along a redirect to another port or scheme of the same host.
static_assert(LIBCURL_VERSION_NUM >= 0x075500, "libcurl 7.85 or later is needed");

namespace parley {
namespace {

struct Transfer {
  absl::FunctionRef<absl::Status(std::string_view)> consume;
  absl::Status status;
};

size_t OnBody(char* data, size_t /*one*/, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  transfer.status = transfer.consume({data, size});
  return transfer.status.ok() ? size : 0;
}

absl::StatusCode CodeOfHttpError(long http_code) {
  switch (http_code) {
    case 401:
      return absl::StatusCode::kUnauthenticated;
    case 403:
      return absl::StatusCode::kPermissionDenied;
    case 404:
      return absl::StatusCode::kNotFound;
    case 416:
      return absl::StatusCode::kOutOfRange;
    default:
      return absl::StatusCode::kUnavailable;
  }
}

}  // namespace

absl::Status HttpGet(const GetRequest& request,
                     absl::FunctionRef<absl::Status(std::string_view)> consume) {
  static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(),
                                                                   curl_easy_cleanup);
  if (initialized != CURLE_OK || !handle) return absl::InternalError("cannot start libcurl");
  CURL* curl = handle.get();
  Transfer transfer{consume};
  char detail[CURL_ERROR_SIZE] = "";
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "parley");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR,
                   request.url.starts_with("https:") ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, long{request.stall_seconds});
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, long{request.stall_seconds});
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
  curl_easy_setopt(curl, CURLOPT_RESUME_FROM_LARGE, curl_off_t{request.first_byte});
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  if (const char* authorities = std::getenv("SSL_CERT_FILE")) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, authorities);
  }
  if (!request.bearer_token.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
  }

  const CURLcode result = curl_easy_perform(curl);
  RETURN_IF_ERROR(transfer.status);
  long http_code = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &http_code);
  if (http_code >= 400) {
    curl_header* message = nullptr;
    const bool explained =
        curl_easy_header(curl, "X-Error-Message", 0, CURLH_HEADER, -1, &message) == CURLHE_OK;
    return Error(CodeOfHttpError(http_code), "HTTP %d%s%s", http_code, explained ? ", " : "",
                 explained ? message->value : "");
  }
  if (result == CURLE_OK) return absl::OkStatus();
  return {
      result == CURLE_RANGE_ERROR ? absl::StatusCode::kOutOfRange : absl::StatusCode::kUnavailable,
      detail[0] != '\0' ? detail : curl_easy_strerror(result)};
}

std::string EscapeUrlPart(std::string_view part) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, part.data(), static_cast<int>(part.size())), curl_free);
  PARLEY_CHECK(escaped != nullptr);
  return escaped.get();
}

}  // namespace parley
