#include "common/rpc_status.h"

#include <grpcpp/client_context.h>
#include <grpcpp/server_context.h>

#include <string>

#include "common/unicode.h"

namespace parley {
namespace {

constexpr char kAnsweredTrailer[] = "parley-answered";
constexpr char kCrashedTrailer[] = "parley-crashed";

// Clients drop a call whose trailers pass 8 KiB, and a byte may be sent as three.
constexpr size_t kMaxMessageBytes = 2000;

}  // namespace

grpc::Status ToGrpc(grpc::ServerContextBase* context, const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  context->AddTrailingMetadata(kAnsweredTrailer, "1");
  if (status.GetPayload(kCrashedTrailer)) context->AddTrailingMetadata(kCrashedTrailer, "1");
  return {static_cast<grpc::StatusCode>(status.code()),
          Shortened(std::string(status.message()), kMaxMessageBytes)};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

bool ServerAnswered(const grpc::ClientContext& context) {
  return context.GetServerTrailingMetadata().contains(kAnsweredTrailer);
}

absl::Status CrashError(std::string_view message) {
  absl::Status status = absl::UnavailableError(std::string(message));
  status.SetPayload(kCrashedTrailer, absl::Cord());
  return status;
}

bool ServerCrashed(const grpc::ClientContext& context) {
  return context.GetServerTrailingMetadata().contains(kCrashedTrailer);
}

}  // namespace parley
