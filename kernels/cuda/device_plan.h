#pragma once

#include <cuda_runtime_api.h>

#include <compare>
#include <cstdint>

#include "kernels/step_plan.h"

// A step's plan as the kernels read it. It is uploaded before the step's first kernel, so a kernel
// may read it before it waits for the kernel ahead.
namespace parley::cuda {

struct PlanHeader {
  int32_t rows = 0;
  int32_t samples = 0;
  int32_t attention_items = 0;
  int32_t narrow_items = 0;  // They follow the ordinary items,
  int32_t wide_items = 0;    // and these follow them.
  int32_t attention_merges = 0;
  // Where these start in DevicePlan::lists, which opens with the page tables.
  int32_t first_hidden = 0;
  int32_t first_penalty = 0;
  SampleResult* results = nullptr;  // In pinned host memory.
};

struct alignas(16) RowPlace {
  int32_t position = 0;
  int32_t page = 0;
  int32_t adapter = -1;
  int32_t row = 0;
};

// Attention treats a chunk as a list of queries, token by token and, within a token, the heads that
// share a KV head. One block takes up to kItemQueries of them over a range of key tiles.
inline constexpr int kItemQueries = 64;
inline constexpr int kFewQueries = 8;         // One warp takes so many, one to a thread.
inline constexpr int kWideItemQueries = 128;  // Two warpgroups that share their keys.

struct AttentionItem {
  SequenceChunk chunk;
  int32_t first_query = 0;
  int32_t num_queries = 0;
  int32_t first_tile = 0;  // Starts a segment.
  int32_t end_tile = 0;
  // If other items share these queries: where each stores its segments' results, [segment][query].
  int32_t first_partial = -1;
};

// A query whose segments were shared among items.
struct AttentionMerge {
  int32_t row = 0;
  int32_t position = 0;
  int32_t head = 0;  // Among those that share a KV head.
  int32_t first_partial = 0;
  int32_t partial_stride = 0;
};

// The sizes that launches are made for. The header holds the true ones, which may be smaller.
struct StepShape {
  int rows = 0;
  int samples = 0;
  int attention_items = 0;
  int attention_merges = 0;
  int narrow_items = 0;
  int wide_items = 0;
  bool masked = false;        // The sampler is launched apart, once the masks are known.
  bool only_largest = false;  // Of each row's logits, nothing matters but which is the largest.

  bool keeps_buffers = true;  // As in StepPlan.
  bool drops_rows = false;    // After the last attention, only the samples' rows go on.

  bool has_few_queries = false;  // No attention item but the wide ones is past kFewQueries.

  auto operator<=>(const StepShape&) const = default;
};

struct DevicePlan {
  PlanHeader* header = nullptr;
  int32_t* tokens = nullptr;
  RowPlace* places = nullptr;
  SampleRequest* samples = nullptr;
  RowPlace* sample_places = nullptr;
  // The header and places of a step that has only those rows.
  PlanHeader* gathered_header = nullptr;
  RowPlace* gathered_places = nullptr;
  AttentionItem* attention_items = nullptr;
  AttentionMerge* attention_merges = nullptr;
  int32_t* lists = nullptr;
  const uint32_t* masks = nullptr;  // As PackMasks lays them out. For the end of a step alone.
};

// The rows that a kernel works on: one for each token, or one for each sample.
struct RowSet {
  int capacity = 0;
  const int32_t* count = nullptr;
  const RowPlace* places = nullptr;
};

// What every launch of a step is given.
struct Step {
  StepShape shape;
  DevicePlan plan;
  cudaStream_t stream = nullptr;
  // Whether a kernel may start while the one ahead still runs. False for a step's first.
  bool overlap = true;
  bool portable = false;  // Use nothing that cards before Hopper lack.

  Step OfGatheredRows() const {
    Step step = *this;
    step.shape.rows = shape.samples;
    step.plan.header = plan.gathered_header;
    step.plan.places = step.plan.sample_places = plan.gathered_places;
    return step;
  }

  RowSet Rows(bool of_samples) const {
    if (of_samples) return {shape.samples, &plan.header->samples, plan.sample_places};
    return {shape.rows, &plan.header->rows, plan.places};
  }
};

}  // namespace parley::cuda
