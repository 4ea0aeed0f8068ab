#pragma once

#include "parley/v1/inference.grpc.pb.h"

namespace parley {

// The API's service, with each request screened before it is parsed (request_screen.h).
class ScreenedService : public v1::Inference::CallbackService {
 protected:
  explicit ScreenedService(int max_message_mib);
};

}  // namespace parley
