#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/locked_folder.h"
#include "common/server_flags.h"
#include "common/worker_flags.h"

namespace parley {

struct SupervisorOptions {
  ServerFlags server;
  WorkerFlags worker;
  int replicas = 1;
  // Well under the time that the other workers wait for SQLite's lock, which it may be holding.
  absl::Duration frozen_timeout = absl::Seconds(5);
  std::vector<std::string> gateway_arguments;
  std::vector<std::string> worker_arguments;
};

// Runs a gateway and its workers on this machine. Use it from the main thread.
class Supervisor {
 public:
  explicit Supervisor(SupervisorOptions options);
  // Drains the gateway, then the workers.
  ~Supervisor();

  // Returns when every replica can be reached through the gateway. It fails if a child ends before
  // that, and is CANCELLED by SIGTERM or SIGINT.
  absl::Status Start();
  // The gateway's addresses, with the ports that they got.
  const std::string& address() const { return address_; }
  const std::string& http_address() const { return http_address_; }

  // Restarts the children that die or freeze, until SIGTERM or SIGINT.
  void Watch();

 private:
  class Child;

  absl::Status Launch();
  absl::Status WaitUntilReady();

  const SupervisorOptions options_;
  std::string address_;
  std::string http_address_;
  std::unique_ptr<LockedFolder> socket_folder_;
  std::string status_socket_;
  std::vector<std::unique_ptr<Child>> children_;  // The gateway first.
};

}  // namespace parley
