#include "worker/engine/mask_maker.h"

#include <algorithm>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "kernels/host.h"

namespace parley {
namespace {

constexpr absl::Duration kSpinTime = absl::Microseconds(500);

void SpinUntil(absl::Time deadline, absl::FunctionRef<bool()> done) {
  while (!done() && absl::Now() < deadline) std::this_thread::yield();
}

}  // namespace

MaskMaker::MaskMaker(bool spins)
    : threads_per_scope_(std::clamp(UsableCpus() / 2, 2, 8)),
      spin_time_(spins ? kSpinTime : absl::ZeroDuration()) {
  for (size_t i = 0; i <= threads_per_scope_; ++i) threads_.emplace_back([this] { Work(); });
}

MaskMaker::~MaskMaker() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    queued_.SignalAll();
  }
  for (std::thread& thread : threads_) thread.join();
}

void MaskMaker::Begin(const Sequence& sequence) {
  if (!sequence.next_mask) return;
  const absl::MutexLock lock(&mutex_);
  jobs_.push_back(
      {sequence.next_mask, std::nullopt, absl::InfiniteFuture(), sequence.request.cache_scope});
  queued_.Signal();
}

void MaskMaker::Follow(const Step& step, absl::Duration patience) {
  if (step.plan.num_masks == 0) return;
  const absl::Time due = absl::Now() + patience;
  const absl::MutexLock lock(&mutex_);
  bool has_taker = one_spins_;
  for (const Step::Part& part : step.parts) {
    const Sequence& sequence = *part.sequence;
    if (!part.draws || !sequence.next_mask || part.epoch != sequence.epoch) continue;
    sequence.next_mask->made = false;
    jobs_.push_back(
        {sequence.next_mask, sequence.request.tokens.back(), due, sequence.request.cache_scope});
    if (!std::exchange(has_taker, false)) queued_.Signal();
  }
  ++steps_followed_;
}

absl::Status MaskMaker::Supply(const Step& step, absl::Duration patience, Backend& backend) {
  if (step.plan.num_masks == 0) return absl::OkStatus();
  const absl::Time deadline = absl::Now() + patience;
  const absl::Time spin_end = absl::Now() + spin_time_;
  masks_.clear();
  for (size_t i = 0; i < step.parts.size(); ++i) {
    const Step::Part& part = step.parts[i];
    Sequence& sequence = *part.sequence;
    if (!part.draws || !sequence.next_mask) continue;
    TokenMask& mask = masks_.emplace_back();
    if (part.epoch != sequence.epoch) continue;

    NextMask& next = *sequence.next_mask;
    SpinUntil(spin_end, [&] { return next.made.load(); });
    const absl::MutexLock lock(&mutex_);
    for (bool late = false; !next.made && !late;) late = made_.WaitWithDeadline(&mutex_, deadline);
    if (next.made && next.mask.ok()) {
      mask = *next.mask;
    } else {
      next.slow = true;
      sequence.planned = step.plan.chunks[i].first_position;
      sequence.pending_draws = 0;
      ++sequence.epoch;
    }
  }
  return backend.SetMasks(masks_);
}

std::deque<MaskMaker::Job>::iterator MaskMaker::NextJob() {
  if (running_.size() < threads_per_scope_) return jobs_.begin();
  const std::string& busiest = *running_.begin();
  if (busiest != *running_.rbegin()) return jobs_.begin();
  return std::ranges::find_if(jobs_, [&](const Job& job) { return job.scope != busiest; });
}

void MaskMaker::Work() {
  for (bool spun = false;;) {
    Job job;
    {
      const absl::MutexLock lock(&mutex_);
      if (spun) one_spins_ = false;
      while (NextJob() == jobs_.end() && !stopping_) queued_.Wait(&mutex_);
      if (stopping_) return;
      const auto taken = NextJob();
      job = std::move(*taken);
      jobs_.erase(taken);
      running_.insert(job.scope);
    }
    NextMask& next = *job.next;
    next.mask = next.constraint->Next(job.token);
    const bool slow = absl::Now() > job.due;
    const int64_t followed = steps_followed_;
    {
      const absl::MutexLock lock(&mutex_);
      running_.erase(running_.find(job.scope));
      if (!jobs_.empty()) queued_.Signal();  // This thread may go on with another scope's job.
      spun = jobs_.empty() && !std::exchange(one_spins_, true);
      next.slow = slow;
      next.made = true;
      made_.Signal();
    }
    if (spun) SpinUntil(absl::Now() + spin_time_, [&] { return steps_followed_ != followed; });
  }
}

}  // namespace parley
