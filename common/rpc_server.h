#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/access/guard.h"
#include "common/access/tls_files.h"
#include "common/server_flags.h"

namespace grpc {
class CallbackGenericService;
class ChannelInterface;
class Server;
class ServerContextBase;
class Service;
}  // namespace grpc

namespace parley {

// Its health is readiness; the empty name's is liveness.
inline constexpr char kInferenceService[] = "parley.v1.Inference";

// After a drain, the time for the last bytes to leave. Health watches never end by themselves, so
// a server cannot wait for its connections to close.
inline constexpr absl::Duration kFlushTime = absl::Milliseconds(50);

// Counts the calls that a drain waits for. Thread-safe.
class CallGate {
 public:
  struct Leave {
    void operator()(CallGate* gate) const;
  };
  // Keep it until the call's OnDone.
  using Pass = std::unique_ptr<CallGate, Leave>;

  // UNAVAILABLE once the gate is closed.
  absl::StatusOr<Pass> Enter();
  void Close();
  // Returns how many calls are still running.
  int WaitUntilEmpty(absl::Duration timeout);

 private:
  absl::Mutex mu_;
  int running_ ABSL_GUARDED_BY(mu_) = 0;
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

// An address beyond loopback needs credentials or --insecure. `flag` is for the message.
absl::Status CheckExposure(const ServerFlags& flags, const std::string& flag,
                           const std::string& address, Guard::Role role = Guard::Role::kGateway);

absl::Status CheckServerFlags(const ServerFlags& flags, Guard::Role role = Guard::Role::kGateway);

bool CameByStatusSocket(const grpc::ServerContextBase& context);

// A gRPC server with Parley's transport settings, health and reflection. It starts live and not
// ready.
class RpcServer {
 public:
  // Prints "listening ADDRESS" on standard output. The services and `gate` must outlive the
  // server. It is for a service to admit each call, with a ServedCall.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const ServerFlags& flags,
                                                          grpc::Service* service, CallGate* gate,
                                                          Guard::Role role = Guard::Role::kGateway,
                                                          grpc::Service* feeds = nullptr);
  ~RpcServer();  // Stops.

  // Its calls pass the service's checks like any others, but need no TLS.
  std::shared_ptr<grpc::ChannelInterface> InProcessChannel();
  // Null without --tls-cert.
  const TlsFiles* tls() const { return tls_.get(); }

  // Thread-safe. Once a drain has begun, the server stays not ready.
  void SetReady(bool ready);
  // Liveness and readiness drop for good: the process should be killed.
  void SetDead();

  // Drops readiness, closes the gate, and gives running calls --drain-timeout to finish.
  void Drain();
  // Cancels what still runs, and waits for every call's OnDone.
  void Stop();

 private:
  RpcServer(CallGate* gate, absl::Duration drain_timeout);

  absl::Status StartHealthPort(const std::string& address);
  std::vector<grpc::Server*> Servers() const;

  CallGate* const gate_;
  const absl::Duration drain_timeout_;
  std::shared_ptr<TlsFiles> tls_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::CallbackGenericService> nothing_else_;
  std::unique_ptr<grpc::Server> health_server_;
  absl::Mutex mu_;
  bool draining_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace parley
