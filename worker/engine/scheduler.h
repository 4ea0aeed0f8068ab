#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "worker/engine/engine.h"
#include "worker/engine/offloader.h"
#include "worker/engine/prefix_cache.h"
#include "worker/engine/sequence.h"
#include "worker/engine/step.h"
#include "worker/engine/tile_fitter.h"

namespace parley {

// Decides who runs in each step, first come first served. It touches no tensor and takes no lock.
class Scheduler {
 public:
  using SequencePtr = std::shared_ptr<Sequence>;

  // Gets the sequences of a step that only decodes, and how many more rows there is room for. It
  // may set their `draft` and `drafted_rows`.
  using Drafter = absl::FunctionRef<void(std::span<Sequence* const> sequences, int spare_rows)>;

  // A step that decodes takes at most `prefill_rows_beside_decode` rows of prompts. `fitter` may be
  // null, and must outlive the scheduler.
  Scheduler(PrefixCache& cache, Offloader& offloader, const StepLimits& limits,
            int prefill_rows_beside_decode, const TileFitter* fitter = nullptr);

  void Add(SequencePtr sequence);

  // Fills `step`, which stays empty if nothing can run. At most one step may be uncommitted, and
  // none that has drafted rows.
  void Plan(absl::Time now, Step& step, Drafter drafter = [](auto...) {});
  // Applies the oldest step's results, and tells the listeners its tokens.
  void Commit(const Step& step, std::span<const SampleResult> results);

  void Purge(const std::string& owner);
  void Claim(const CacheContext& context);
  void FailAll(const absl::Status& status);

  // The sequences that have ended since the last call. Their listeners have not been told.
  std::vector<SequencePtr> TakeFinished();

  bool idle() const { return running_.empty() && waiting_.empty(); }
  // Whether the last plan left work that a new request would have to queue behind.
  bool backlogged() const { return backlogged_; }
  // Whether the last plan left the first in the queue waiting for pages.
  bool short_of_pages() const { return short_of_pages_; }
  EngineLoad Load() const;

 private:
  enum class Kv { kKeep, kDiscard };

  void EndCancelledAndLate(absl::Time now);
  // Preempts until the pages that running sequences need are there, and returns how many are over.
  int MakeRoom();
  // Returns how many of the pages are still over.
  int Admit(int spare_pages);
  void RestorePrefixes();
  // Takes out of `decodes_`, in turn, those that the fitter has no place for.
  void RestSome();
  void AddDecodes(Step& step, Drafter drafter, int spare_pages);
  void AddPrefills(Step& step);
  bool IsShort(int prompt_rows) const;

  void CommitPart(const Step::Part& part, std::span<const SampleResult> results);
  void AcceptDraft(const Step::Part& part, std::span<const SampleResult> results);
  void AppendToken(const SequencePtr& sequence, const SampleResult& result);

  // Puts a running sequence first in the queue, and its KV in the cache.
  void Requeue(size_t running_index);
  // The sequence stays in its list until RemoveFinished.
  void Finish(const SequencePtr& sequence, absl::Status status, Kv kv);
  void RemoveFinished();
  template <typename Visit>
  void ForEachSequence(Visit visit);

  PrefixCache& cache_;
  Offloader& offloader_;
  const StepLimits limits_;
  const int prefill_rows_beside_decode_;
  const TileFitter* const fitter_;

  std::vector<SequencePtr> running_;  // Oldest first.
  std::deque<SequencePtr> waiting_;
  std::vector<SequencePtr> finished_;
  bool lists_hold_finished_ = false;

  struct Prefill {
    const SequencePtr* sequence;
    int reserved_rows;
  };
  // Of the step being planned.
  std::vector<Prefill> prefills_;
  std::vector<const SequencePtr*> decodes_;
  std::vector<Sequence*> draftable_;

  bool backlogged_ = false;
  bool short_of_pages_ = false;
  size_t next_to_rest_ = 0;  // In `decodes_`.
  int64_t requeues_ = 0;
  EngineLoad totals_;
};

}  // namespace parley
