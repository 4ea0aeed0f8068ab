#pragma once

#include <memory>

#include "gateway/relay.h"

namespace parley {

// parley.v1.Inference, answered by replicas.
std::unique_ptr<grpc::Service> MakeGatewayService(const RelayEnvironment& environment,
                                                  int max_message_mib);

}  // namespace parley
