#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/device_plan.h"
#include "kernels/cuda/layout.h"

namespace parley::cuda {

struct AttentionWork {
  static constexpr int kMaxMerges = 2048;

  std::vector<AttentionItem> items;  // The ordinary, the narrow, the wide; each longest first.
  std::vector<AttentionMerge> merges;
  int narrow_items = 0;  // For a warp each.
  int wide_items = 0;
  bool has_few_queries = false;  // As in StepShape.
};

// Deals a step's attention out to blocks. The cut affects speed alone.
void PlanAttention(std::span<const SequenceChunk> chunks, const PaddedHeads& heads, bool portable,
                   bool fp8_kv, AttentionWork& work);

int MaxAttentionItems(const StepLimits& limits, const PaddedHeads& heads);

}  // namespace parley::cuda
