#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace parley {

struct GetRequest {
  std::string url;
  std::string bearer_token;  // Sent to the URL's own scheme, host and port alone.
  int64_t first_byte = 0;
  int stall_seconds = 0;  // How long the server may stay silent.
};

// Follows redirects, and hands the body to `consume`, whose error ends the transfer. Failures:
//   UNAVAILABLE        the network or the server failed; another try may work
//   OUT_OF_RANGE       the server cannot start at first_byte
//   UNAUTHENTICATED, PERMISSION_DENIED, NOT_FOUND    HTTP 401, 403 and 404
absl::Status HttpGet(const GetRequest& request,
                     absl::FunctionRef<absl::Status(std::string_view)> consume);

std::string EscapeUrlPart(std::string_view part);

}  // namespace parley
