#include "worker/engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "common/log.h"
#include "common/status.h"
#include "worker/engine/speculation/draft_rows.h"

namespace parley {
namespace {

// The prefix keeps callers' names apart from the scheduler's own.
std::string OwnerName(const std::string& owner) { return "owner:" + owner; }

}  // namespace

Scheduler::Scheduler(PrefixCache& cache, Offloader& offloader, const StepLimits& limits,
                     int prefill_rows_beside_decode, const TileFitter* fitter)
    : cache_(cache),
      offloader_(offloader),
      limits_(limits),
      prefill_rows_beside_decode_(prefill_rows_beside_decode),
      fitter_(fitter) {}

void Scheduler::Add(SequencePtr sequence) { waiting_.push_back(std::move(sequence)); }

template <typename Visit>
void Scheduler::ForEachSequence(Visit visit) {
  for (const SequencePtr& sequence : running_) visit(sequence);
  for (const SequencePtr& sequence : waiting_) visit(sequence);
  RemoveFinished();
}

void Scheduler::Plan(absl::Time now, Step& step, Drafter drafter) {
  step.Clear();
  EndCancelledAndLate(now);
  const int spare_pages = Admit(MakeRoom());
  RestorePrefixes();

  prefills_.clear();
  decodes_.clear();
  for (const SequencePtr& sequence : running_) {
    if (!sequence->kv->ready()) continue;
    sequence->kv->SaveAhead(offloader_);
    if (sequence->unplanned() > 1) {
      prefills_.push_back({&sequence, 0});
    } else if (sequence->unplanned() == 1) {
      decodes_.push_back(&sequence);
    }
  }
  if (fitter_ != nullptr && prefills_.empty()) RestSome();
  AddDecodes(step, drafter, short_of_pages_ ? 0 : spare_pages);
  backlogged_ = !waiting_.empty();
  AddPrefills(step);
  totals_.steps += step.rows() > 0;
}

void Scheduler::EndCancelledAndLate(absl::Time now) {
  ForEachSequence([&](const SequencePtr& sequence) {
    if (sequence->cancelled->load(std::memory_order_relaxed)) {
      Finish(sequence, absl::CancelledError("the request was cancelled"), Kv::kKeep);
    } else if (sequence->request.deadline <= now) {
      Finish(sequence,
             absl::DeadlineExceededError(sequence->started
                                             ? "the deadline passed while the request ran"
                                             : "the deadline passed while the request was queued"),
             Kv::kKeep);
    } else if (const auto& next = sequence->next_mask; next && next->made && !next->mask.ok()) {
      Finish(sequence, next->mask.status(), Kv::kKeep);
    }
  });
}

int Scheduler::MakeRoom() {
  const auto owed_by = [](const SequencePtr& s) { return s->kv->PagesOwed(s->input_end()); };
  int owed = 0;
  for (const SequencePtr& sequence : running_) owed += owed_by(sequence);
  // The newest usually has the least to redo. The oldest is never preempted, so it always ends.
  while (owed > cache_.pool(kDevice).available() && running_.size() > 1) {
    owed -= owed_by(running_.back());
    Requeue(running_.size() - 1);
    ++totals_.preemptions;
  }
  return cache_.pool(kDevice).available() - owed;
}

bool Scheduler::IsShort(int prompt_rows) const {
  return prompt_rows <= std::max(256, limits_.rows / 2);
}

int Scheduler::Admit(int spare_pages) {
  short_of_pages_ = false;
  if (waiting_.empty()) return spare_pages;
  // A request is admitted only when there are rows for it: by then more of it may be cached.
  int backlog = 0;
  int short_backlog = 0;
  const auto count = [&](int rows) {
    backlog += rows;
    if (rows > 1 && IsShort(rows)) short_backlog += rows;
  };
  for (const SequencePtr& sequence : running_) count(sequence->unplanned());

  while (!waiting_.empty() && running_.size() < limits_.chunks && short_backlog < limits_.rows) {
    Sequence& sequence = *waiting_.front();
    const int end = sequence.input_end();
    CacheMatch match = cache_.Find(sequence.keys, sequence.first_sampled());
    int pages = KvLease::PagesNeeded(match, end);
    if (pages > spare_pages && running_.empty()) {
      // A context that fills the pool leaves no room for a page to copy from.
      match.partial = nullptr;
      match.partial_tokens = 0;
      pages = KvLease::PagesNeeded(match, end);
    }
    // Some pages stay over for those that are decoding, or this one would soon be preempted.
    const int headroom = std::min<int>(running_.size(), cache_.pool(kDevice).capacity / 32);
    short_of_pages_ = pages + headroom > spare_pages;
    const int rows = end - match.num_tokens();
    if (short_of_pages_ || (backlog >= limits_.rows && !IsShort(rows))) break;

    spare_pages -= pages;
    count(rows);
    sequence.planned = match.num_tokens();
    sequence.kv.emplace(cache_, sequence.keys, std::move(match));
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
  return spare_pages;
}

void Scheduler::RestorePrefixes() {
  for (size_t i = 0; i < running_.size(); ++i) {
    Sequence& sequence = *running_[i];
    if (sequence.kv->ready()) continue;
    const KvLease::Readiness readiness = sequence.kv->Restore(offloader_);
    if (readiness == KvLease::Readiness::kLost) {
      Requeue(i--);  // Its next match ends before the lost page.
    } else if (readiness == KvLease::Readiness::kReady && !sequence.started) {
      sequence.started = true;
      sequence.result.cached_tokens = sequence.planned;
      totals_.prompt_tokens += sequence.prompt_tokens;
      totals_.cached_tokens += sequence.planned;
    }
  }
}

void Scheduler::RestSome() {
  const size_t kept = fitter_->Fit(static_cast<int>(decodes_.size()));
  if (kept == decodes_.size()) return;
  next_to_rest_ = (next_to_rest_ + decodes_.size() - kept) % decodes_.size();
  std::ranges::rotate(decodes_, decodes_.begin() + next_to_rest_);
  decodes_.resize(kept);
}

void Scheduler::AddDecodes(Step& step, Drafter drafter, int spare_pages) {
  // A prompt's rows are never wasted, so no guess takes their time.
  if (prefills_.empty() && !decodes_.empty()) {
    draftable_.clear();
    for (const SequencePtr* sequence : decodes_) draftable_.push_back(sequence->get());
    const int room = std::min(limits_.rows, limits_.samples);
    drafter(draftable_, std::max(0, room - static_cast<int>(decodes_.size())));
  }
  for (const SequencePtr* sequence : decodes_) {
    const int drafted_rows = std::exchange((*sequence)->drafted_rows, 0);
    if (step.Add(*sequence, 1, limits_) > 0 && drafted_rows > 0) {
      AddDraftRows(drafted_rows, limits_, spare_pages, step);
    }
  }
}

void Scheduler::AddPrefills(Step& step) {
  int rows = limits_.rows - step.rows();
  if (step.rows() > 0) rows = std::min(rows, prefill_rows_beside_decode_);
  // Half goes to short prompts first, so that they do not wait for the whole of a long one.
  int short_rows = rows / 2;
  for (auto& [sequence, reserved_rows] : prefills_) {
    const int unplanned = (*sequence)->unplanned();
    reserved_rows = IsShort(unplanned) ? std::min(unplanned, short_rows) : 0;
    short_rows -= reserved_rows;
    rows -= reserved_rows;
  }
  for (const auto& [sequence, reserved_rows] : prefills_) {
    rows += reserved_rows;
    rows -= step.Add(*sequence, rows, limits_);
    backlogged_ |= (*sequence)->unplanned() >= limits_.rows;
  }
}

void Scheduler::Commit(const Step& step, std::span<const SampleResult> results) {
  PARLEY_CHECK(results.size() == step.plan.samples.size());
  for (const Step::Part& part : step.parts) {
    // A sequence that ended or was preempted after this was planned just forgets it. The step
    // wrote only past what is cached, and later steps overwrite that before they read it.
    if (part.epoch != part.sequence->epoch) continue;
    if (part.drafted_rows > 0) {
      AcceptDraft(part, results.subspan(part.first_sample, 1 + part.drafted_rows));
    } else {
      CommitPart(part, results.subspan(part.first_sample, part.num_scores + part.draws));
    }
  }
  RemoveFinished();
}

void Scheduler::CommitPart(const Step::Part& part, std::span<const SampleResult> results) {
  Sequence& sequence = *part.sequence;
  if (!std::ranges::all_of(results, &SampleResult::finite)) {
    return Finish(
        part.sequence,
        Error(absl::StatusCode::kInternal,
              "the model gave non-finite logits within the first %d tokens of the context",
              part.end_position),
        Kv::kDiscard);
  }
  sequence.kv->Advance(part.end_position);
  for (const SampleResult& score : results.first(part.num_scores)) {
    sequence.result.scores.push_back(score.chosen.logprob);
  }
  if (part.draws) {
    AppendToken(part.sequence, results.back());
  } else if (part.end_position == sequence.final_tokens) {
    Finish(part.sequence, absl::OkStatus(), Kv::kKeep);
  }
}

void Scheduler::AcceptDraft(const Step::Part& part, std::span<const SampleResult> results) {
  Sequence& sequence = *part.sequence;
  totals_.drafted_tokens += part.drafted_rows;
  if (!std::ranges::all_of(results, &SampleResult::finite)) {
    // A wrong guess may be to blame, so plain steps decide.
    sequence.draft_failed = true;
    --sequence.planned;
    --sequence.pending_draws;
    return;
  }
  CommitPart(part, results.first(1));
  // A row whose input was guessed right has given what a plain step would. The others' KV lies past
  // what counts as computed, and is overwritten.
  for (const SampleResult& result : results.subspan(1)) {
    if (sequence.finished || !sequence.draft.Matches(sequence.request.tokens)) return;
    ++totals_.accepted_tokens;
    ++sequence.pending_draws;
    sequence.kv->Advance(++sequence.planned);
    AppendToken(part.sequence, result);
  }
}

void Scheduler::AppendToken(const SequencePtr& sequence, const SampleResult& result) {
  GenerationRequest& request = sequence->request;
  const int32_t token = result.chosen.token;
  --sequence->pending_draws;
  request.tokens.push_back(token);
  sequence->penalties.AddGenerated(token);
  ++totals_.generated_tokens;

  const bool wants_more =
      sequence->listener->OnToken({result.chosen, std::span(result.top, request.top_logprobs)});
  if (sequence->EndsWith(token)) {
    sequence->result.cause = FinishCause::kEndToken;
  } else if (!wants_more) {
    sequence->result.cause = FinishCause::kListener;
  } else if (sequence->known_tokens() < sequence->final_tokens) {
    return;
  }
  Finish(sequence, absl::OkStatus(), Kv::kKeep);
}

void Scheduler::Requeue(size_t running_index) {
  SequencePtr sequence = std::move(running_[running_index]);
  running_.erase(running_.begin() + running_index);
  if (sequence->preemption_owner.empty()) {
    sequence->preemption_owner = absl::StrFormat("preempted:%d", ++requeues_);
  }
  sequence->kv->KeepFor(sequence->preemption_owner);
  sequence->kv.reset();
  sequence->pending_draws = 0;
  ++sequence->epoch;
  waiting_.push_front(std::move(sequence));
}

void Scheduler::Finish(const SequencePtr& sequence, absl::Status status, Kv kv) {
  if (sequence->kv && kv == Kv::kKeep) {
    sequence->kv->KeepFor(OwnerName(sequence->request.cache_owner));
  }
  sequence->kv.reset();
  if (!sequence->preemption_owner.empty()) cache_.Purge(sequence->preemption_owner);
  sequence->result.status = std::move(status);
  sequence->finished = true;
  ++sequence->epoch;
  finished_.push_back(sequence);
  lists_hold_finished_ = true;
}

void Scheduler::RemoveFinished() {
  if (!std::exchange(lists_hold_finished_, false)) return;
  const auto finished = [](const SequencePtr& sequence) { return sequence->finished; };
  std::erase_if(running_, finished);
  std::erase_if(waiting_, finished);
}

std::vector<Scheduler::SequencePtr> Scheduler::TakeFinished() {
  return std::exchange(finished_, {});
}

void Scheduler::Purge(const std::string& owner) {
  ForEachSequence([&](const SequencePtr& sequence) {
    if (sequence->request.cache_owner != owner) return;
    Finish(sequence, absl::CancelledError("the request's session was deleted"), Kv::kDiscard);
  });
  cache_.Purge(OwnerName(owner));
}

void Scheduler::Claim(const CacheContext& context) {
  const CacheMatch match = cache_.Find(PageKeys(context), context.tokens.size());
  const std::string owner = OwnerName(context.cache_owner);
  if (match.partial != nullptr) {
    cache_.Claim(match.partial, owner, match.partial_tokens);
  } else if (!match.pages.empty()) {
    cache_.Claim(match.pages.back(), owner, kPageTokens);
  }
}

void Scheduler::FailAll(const absl::Status& status) {
  ForEachSequence([&](const SequencePtr& sequence) { Finish(sequence, status, Kv::kDiscard); });
}

EngineLoad Scheduler::Load() const {
  const auto tokens = [](int64_t pages) { return pages * kPageTokens; };
  const SlotPool& device = cache_.pool(kDevice);
  EngineLoad load = totals_;
  load.running = static_cast<int>(running_.size());
  load.max_running = limits_.chunks;
  load.kv_capacity_tokens = tokens(device.capacity);
  load.kv_active_tokens = tokens(device.capacity - device.available());
  load.kv_cached_tokens = tokens(device.used()) - load.kv_active_tokens;
  load.kv_host_tokens = tokens(cache_.pool(kHost).used());
  load.kv_disk_tokens = tokens(cache_.pool(kDisk).used());
  return load;
}

}  // namespace parley
