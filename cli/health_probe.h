#pragma once

#include <atomic>
#include <optional>
#include <thread>

#include "absl/time/time.h"
#include "common/address.h"
#include "common/health.h"

namespace parley {

// Asks one server for its health, over and over, on a thread of its own.
class HealthProbe {
 public:
  explicit HealthProbe(const Address& address);
  ~HealthProbe();

  bool was_ready() const { return was_ready_; }
  // Counted in probes, not by the clock, so that a machine that was asleep kills nothing.
  absl::Duration failing_for() const;

  void Reset() {
    was_ready_ = false;
    failures_ = 0;
  }

 private:
  void Run();
  // Waits for as long as it takes, since a busy server may be slow, counting failures meanwhile.
  std::optional<bool> Ask(const char* service);

  HealthStub stub_;
  grpc::CompletionQueue queue_;
  std::atomic<bool> stop_ = false;
  std::atomic<bool> was_ready_ = false;
  std::atomic<int> failures_ = 0;
  std::thread thread_;
};

}  // namespace parley
