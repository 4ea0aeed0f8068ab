#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/backend.h"
#include "worker/engine/step.h"

namespace parley {

// Makes constrained sequences' masks on threads of its own, while the device runs the forward pass
// of the step that needs them.
class MaskMaker {
 public:
  // Waking a thread takes a good part of a small model's step. With `spins`, the engine's thread
  // and one of these spin for a moment before they sleep.
  explicit MaskMaker(bool spins);
  ~MaskMaker();

  // Starts on a new sequence's first mask. Any thread may call it.
  void Begin(const Sequence& sequence);

  // Starts on the masks that follow the tokens of a step just committed. One that takes longer than
  // `patience` marks its sequence as slow.
  void Follow(const Step& step, absl::Duration patience);

  // Gives the back end the masks of the one step in flight. A sequence whose mask is not there
  // within `patience` is taken out of the step, and runs those rows again later.
  absl::Status Supply(const Step& step, absl::Duration patience, Backend& backend);

 private:
  struct Job {
    std::shared_ptr<NextMask> next;
    std::optional<int32_t> token;
    absl::Time due;
    std::string scope;
  };

  void Work();
  // The oldest job whose scope would still leave a thread to the others, or the end.
  std::deque<Job>::iterator NextJob() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t threads_per_scope_;
  const absl::Duration spin_time_;
  std::atomic<int64_t> steps_followed_ = 0;
  std::vector<TokenMask> masks_;  // Of the step being supplied.
  absl::Mutex mutex_;
  absl::CondVar queued_;
  absl::CondVar made_;
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mutex_);
  std::multiset<std::string> running_ ABSL_GUARDED_BY(mutex_);  // Each job's scope.
  bool one_spins_ ABSL_GUARDED_BY(mutex_) = false;  // It will take a job with no signal.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace parley
