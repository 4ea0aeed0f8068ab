#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/attention.h"

// The arithmetic that the attention kernels must do alike.
namespace parley::cuda {

// Below every real score, yet finite, so that a query that has seen no key needs no special case.
inline constexpr float kNoScore = -1e30f;

struct AttentionLaunch {
  AttentionLaunch(const AttentionArgs& args, const DevicePlan& plan)
      : args(args),
        plan(plan),
        group(args.kv.heads.query_heads / args.kv.heads.kv_heads),
        group_inverse(CeilDiv<uint64_t>(uint64_t{1} << 31, group)) {}

  AttentionArgs args;
  DevicePlan plan;
  int group;               // The query heads that share a KV head,
  uint32_t group_inverse;  // and 2^31 over that, to divide by.
};

inline constexpr float kLog2E = 1.44269504f;

// A softmax over some keys: its largest score, as a power of two, and the sum of its weights.
struct alignas(8) Softmax {
  float largest = kNoScore;
  float sum = 0;
};

// Adds a segment to what came before it. An empty one changes no bit.
class Merge {
 public:
  Merge() = default;
  __device__ Merge(Softmax& total, Softmax segment) {
    const float largest = fmaxf(total.largest, segment.largest);
    total_factor_ = Exp2(total.largest - largest);
    segment_factor_ = Exp2(segment.largest - largest);
    total = {largest, (*this)(total.sum, segment.sum)};
  }
  __device__ float operator()(float total, float segment) const {
    return fmaf(total, total_factor_, segment * segment_factor_);
  }

 private:
  float total_factor_ = 1;
  float segment_factor_ = 0;
};

__device__ inline int WindowOf(const AttentionArgs& args) {
  return args.window > 0 ? args.window : kNeverHidden;
}

__device__ inline int FirstVisibleTile(const AttentionArgs& args, int position) {
  return max(0, position - WindowOf(args) + 1) / kPageTokens;
}

__device__ inline int PartialIndex(const AttentionArgs& args, int partial, int kv_head) {
  return partial * args.kv.heads.kv_heads + kv_head;
}

__device__ inline float KvScale(const AttentionArgs& args, int kv_head, bool values) {
  return args.kv.fp8_scales ? args.kv.fp8_scales[values * args.kv.heads.kv_heads + kv_head] : 1;
}

// Stores one query's finished values. for_each(store) must call store(column, BF16 values).
template <typename ForEach>
__device__ void StoreHead(const AttentionArgs& args, int row, int head, ForEach for_each) {
  const int head_dim = args.kv.heads.head_dim;
  StoreRounded(args.output, args.byte_copy, args.byte_copy.rounding.first, [&](auto store) {
    for_each([&](int column, auto values) {
      if (column < head_dim) store(row, head * head_dim + column, values);
    });
  });
}

}  // namespace parley::cuda
