#include "worker/engine/step.h"

#include <algorithm>

namespace parley {
namespace {

template <typename T>
int Size(const std::vector<T>& items) {
  return static_cast<int>(items.size());
}

// How many of the next rows fit in the plan's arrays.
int RowsThatFit(const Sequence& sequence, int max_rows, const StepPlan& plan,
                const StepLimits& limits) {
  const int begin = sequence.planned;
  const int unsampled = std::max(0, sequence.first_sampled() - begin);
  int rows = std::min({max_rows, sequence.unplanned(), limits.rows - Size(plan.tokens),
                       unsampled + limits.samples - Size(plan.samples)});
  if (sequence.keys.HidesBefore(begin + rows) &&
      Size(plan.hidden_from) + begin + rows > limits.hidden_entries) {
    return 0;
  }
  if (rows == sequence.unplanned() &&
      (Size(plan.penalties) + Size(sequence.penalties.entries()) > limits.penalty_entries ||
       sequence.awaits_mask())) {
    --rows;
  }
  return rows;
}

void AddChunk(const Sequence& sequence, int end, StepPlan& plan) {
  const GenerationRequest& request = sequence.request;
  const KvLease& kv = *sequence.kv;
  const int begin = sequence.planned;
  SequenceChunk& chunk = plan.chunks.emplace_back();
  chunk.first_row = Size(plan.tokens);
  chunk.num_rows = end - begin;
  chunk.first_position = begin;
  chunk.first_page = Size(plan.pages);
  chunk.adapter = request.adapter;

  const int known_end = std::min(end, sequence.known_tokens());
  plan.tokens.insert(plan.tokens.end(), request.tokens.begin() + begin,
                     request.tokens.begin() + known_end);
  if (end > known_end) plan.tokens.push_back(PendingToken(sequence.pending_sample));
  plan.pages.insert(plan.pages.end(), kv.pages().begin(), kv.pages().end());
  if (kv.NeedsCopy(begin)) plan.copies.push_back(kv.FirstCopy());

  if (sequence.keys.HidesBefore(end)) {
    chunk.first_hidden = Size(plan.hidden_from);
    plan.hidden_from.insert(plan.hidden_from.end(), request.hidden_from.begin(),
                            request.hidden_from.begin() + std::min(end, sequence.prompt_tokens));
    plan.hidden_from.resize(chunk.first_hidden + end, kNeverHidden);
  }
}

// Adds a sample of the last chunk, for the token at `position`.
SampleRequest& AddSample(int position, StepPlan& plan) {
  const SequenceChunk& chunk = plan.chunks.back();
  SampleRequest& sample = plan.samples.emplace_back();
  sample.row = chunk.first_row + position - 1 - chunk.first_position;
  sample.position = position;
  return sample;
}

void AddDraw(const Sequence& sequence, int position, StepPlan& plan) {
  SampleRequest& sample = AddSample(position, plan);
  sample.params = sequence.request.sampling;
  sample.top_logprobs = sequence.request.top_logprobs;
  sample.needs_logprob = sequence.request.logprobs;
  if (sequence.next_mask) sample.mask = plan.num_masks++;
  if (!sequence.penalties.active()) return;
  const std::vector<PenaltyEntry>& entries = sequence.penalties.entries();
  sample.first_penalty = Size(plan.penalties);
  sample.num_penalties = Size(entries);
  sample.penalize_input = sequence.pending_draws > 0;
  plan.penalties.insert(plan.penalties.end(), entries.begin(), entries.end());
}

}  // namespace

void Step::Clear() {
  plan.tokens.clear();
  plan.chunks.clear();
  plan.pages.clear();
  plan.hidden_from.clear();
  plan.samples.clear();
  plan.penalties.clear();
  plan.copies.clear();
  plan.num_masks = 0;
  plan.keeps_buffers = false;
  parts.clear();
}

int Step::Add(const std::shared_ptr<Sequence>& sequence, int max_rows, const StepLimits& limits) {
  Sequence& s = *sequence;
  const int begin = s.planned;
  const int wanted_end = begin + RowsThatFit(s, max_rows, plan, limits);
  if (wanted_end <= begin) return 0;
  const int end = std::min(wanted_end, s.kv->Grow(wanted_end));
  if (end <= begin) return 0;

  AddChunk(s, end, plan);
  Part& part = parts.emplace_back(Part{sequence, s.epoch, end, Size(plan.samples)});
  const int last_score = std::min(end, s.prompt_tokens - 1);
  for (int position = std::max(s.next_score(), begin + 1); position <= last_score; ++position) {
    AddSample(position, plan).forced_token = s.request.tokens[position];
    ++part.num_scores;
  }
  part.draws = s.generates() && end == s.input_end();
  if (part.draws) {
    AddDraw(s, end, plan);
    s.pending_sample = Size(plan.samples) - 1;
    ++s.pending_draws;
  }
  s.planned = end;
  return end - begin;
}

}  // namespace parley
