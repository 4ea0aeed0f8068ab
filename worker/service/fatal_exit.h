#pragma once

#include <functional>

#include "absl/status/status.h"

namespace parley {

// Ends the process because its back end or its group of ranks has failed. There is no drain, since
// nothing can finish. Any thread may call it.
[[noreturn]] void ExitForFailure(const absl::Status& reason);

// While one exists, ExitForFailure calls `announce` first, and leaves a moment for health checks to
// see the result.
class FailureNotice {
 public:
  explicit FailureNotice(std::function<void(const absl::Status&)> announce);
  FailureNotice(const FailureNotice&) = delete;
  ~FailureNotice();

 private:
  friend void ExitForFailure(const absl::Status& reason);

  const std::function<void(const absl::Status&)> announce_;
};

}  // namespace parley
