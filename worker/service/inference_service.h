#pragma once

#include <memory>
#include <string>

#include "common/rpc_server.h"
#include "worker/session/executor.h"

namespace parley {

class Handlers;

// The worker's parley.v1.Inference. gRPC's threads only hand work over: to `session_threads` if it
// needs the store, and else to threads of the service's own, which an outage cannot hold up.
class InferenceService {
 public:
  static std::unique_ptr<InferenceService> Create(std::string model_name, const Guard& guard,
                                                  CallGate& gate, Executor& session_threads,
                                                  int max_message_mib);
  // The gRPC server must be gone first.
  virtual ~InferenceService() = default;

  virtual grpc::Service* grpc_service() = 0;
  virtual grpc::Service* feed_service() = 0;

  // Until this is called, all but GetStatus is UNAVAILABLE.
  virtual void StartServing(Handlers& handlers) = 0;
  virtual void ReportDraining() = 0;
  // Ends the replies that are still being generated as UNAVAILABLE, so that they move elsewhere.
  virtual void CutOffReplies() = 0;
  // The same, and the status gives `reason` from now on, without asking the back end.
  virtual void ReportFailure(const absl::Status& reason) = 0;
};

}  // namespace parley
