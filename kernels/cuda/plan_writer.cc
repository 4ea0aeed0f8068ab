#include "kernels/cuda/plan_writer.h"

#include <algorithm>

#include "kernels/numeric.h"

namespace parley::cuda {
namespace {

struct Offsets {
  int64_t tokens, places, samples, sample_places, gathered_places, attention_items,
      attention_merges, lists;
};

Offsets OffsetsFor(const StepShape& shape) {
  int64_t end = 2 * sizeof(PlanHeader);
  const auto take = [&](int64_t bytes) {
    const int64_t start = RoundUp<int64_t>(end, 16);
    end = start + bytes;
    return start;
  };
  return {
      take(shape.rows * sizeof(int32_t)),
      take(shape.rows * sizeof(RowPlace)),
      take(shape.samples * sizeof(SampleRequest)),
      take(shape.samples * sizeof(RowPlace)),
      take(shape.samples * sizeof(RowPlace)),
      take((shape.attention_items + shape.narrow_items + shape.wide_items) * sizeof(AttentionItem)),
      take(shape.attention_merges * sizeof(AttentionMerge)),
      take(0)};
}

}  // namespace

DevicePlan LocatePlan(uint8_t* base, const StepShape& shape) {
  const Offsets offsets = OffsetsFor(shape);
  return {reinterpret_cast<PlanHeader*>(base),
          reinterpret_cast<int32_t*>(base + offsets.tokens),
          reinterpret_cast<RowPlace*>(base + offsets.places),
          reinterpret_cast<SampleRequest*>(base + offsets.samples),
          reinterpret_cast<RowPlace*>(base + offsets.sample_places),
          reinterpret_cast<PlanHeader*>(base) + 1,
          reinterpret_cast<RowPlace*>(base + offsets.gathered_places),
          reinterpret_cast<AttentionItem*>(base + offsets.attention_items),
          reinterpret_cast<AttentionMerge*>(base + offsets.attention_merges),
          reinterpret_cast<int32_t*>(base + offsets.lists)};
}

int64_t MaxPlanBytes(const ModelShape& model, int max_attention_items) {
  const StepLimits& limits = model.limits();
  return OffsetsFor({2 * limits.rows, 2 * limits.samples, 2 * max_attention_items,
                     AttentionWork::kMaxMerges})
             .lists +
         (model.max_page_entries() + limits.hidden_entries) * sizeof(int32_t) +
         limits.penalty_entries * sizeof(PenaltyEntry);
}

int64_t WritePlan(const StepPlan& plan, const AttentionWork& attention, const StepShape& shape,
                  SampleResult* results, uint8_t* base) {
  const auto& [items, merges, narrow_items, wide_items, has_few_queries] = attention;
  const DevicePlan out = LocatePlan(base, shape);
  std::copy(plan.tokens.begin(), plan.tokens.end(), out.tokens);
  for (const SequenceChunk& chunk : plan.chunks) {
    for (int i = 0; i < chunk.num_rows; ++i) {
      const int position = chunk.first_position + i;
      // A model with no attention needs no pages.
      const int page = items.empty() ? 0 : plan.pages[chunk.first_page + position / kPageTokens];
      out.places[chunk.first_row + i] = {position, page, chunk.adapter, chunk.first_row + i};
    }
  }
  std::copy(plan.samples.begin(), plan.samples.end(), out.samples);
  for (int i = 0; i < std::ssize(plan.samples); ++i) {
    out.gathered_places[i] = out.sample_places[i] = out.places[plan.samples[i].row];
    out.gathered_places[i].row = i;
  }
  std::copy(items.begin(), items.end(), out.attention_items);
  std::copy(merges.begin(), merges.end(), out.attention_merges);

  int32_t* hidden = std::copy(plan.pages.begin(), plan.pages.end(), out.lists);
  int32_t* penalties = std::copy(plan.hidden_from.begin(), plan.hidden_from.end(), hidden);
  const PenaltyEntry* end = std::copy(plan.penalties.begin(), plan.penalties.end(),
                                      reinterpret_cast<PenaltyEntry*>(penalties));
  *out.header = {.rows = static_cast<int32_t>(plan.tokens.size()),
                 .samples = static_cast<int32_t>(plan.samples.size()),
                 .attention_items = static_cast<int32_t>(items.size()) - narrow_items - wide_items,
                 .narrow_items = narrow_items,
                 .wide_items = wide_items,
                 .attention_merges = static_cast<int32_t>(merges.size()),
                 .first_hidden = static_cast<int32_t>(hidden - out.lists),
                 .first_penalty = static_cast<int32_t>(penalties - out.lists),
                 .results = results};
  *out.gathered_header = {.rows = out.header->samples, .samples = out.header->samples};
  return reinterpret_cast<const uint8_t*>(end) - base;
}

}  // namespace parley::cuda
