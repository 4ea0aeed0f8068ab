#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace grpc {
class ClientContext;
class ServerContextBase;
class Status;
}  // namespace grpc

namespace parley {

// The status to finish a call with. A failure is marked as the server's own answer, so that a
// gateway can tell a worker that declined from one that died: both are UNAVAILABLE.
grpc::Status ToGrpc(grpc::ServerContextBase* context, const absl::Status& status);

absl::Status FromGrpc(const grpc::Status& status);

// Whether a finished call's failure came from ToGrpc, and not from the transport.
bool ServerAnswered(const grpc::ClientContext& context);

// UNAVAILABLE from a worker whose back end has failed, perhaps because of this call.
absl::Status CrashError(std::string_view message);
// Whether a finished call ended with that.
bool ServerCrashed(const grpc::ClientContext& context);

}  // namespace parley
