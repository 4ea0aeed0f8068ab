#pragma once

#include <cstdint>

#include "absl/status/status.h"

struct grpc_byte_buffer;
namespace google::protobuf {
class Descriptor;
}

namespace parley {

// Looks at a gRPC request before protobuf builds anything from it. It must be within RequestSize's
// limits, and within `max_bytes` once decompressed, which gRPC does not check. `request` is left
// decompressed, or empty if it is refused.
absl::Status ScreenRequest(grpc_byte_buffer*& request, const google::protobuf::Descriptor& type,
                           int64_t max_bytes);

}  // namespace parley
