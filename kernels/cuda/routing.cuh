#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/routing.h"

namespace parley::cuda {

__device__ inline int IndexAmongHeld(const Routing& routing, int expert) {
  int index = 0;
  bool is_held = false;
#pragma unroll
  for (int word = 0; word < kMaxExperts / 32; ++word) {
    const int place = expert - word * 32;
    index += __popc(routing.held[word] & ~__funnelshift_lc(0, ~0u, max(place, 0)));
    is_held |= place >= 0 && place < 32 && (routing.held[word] >> place & 1);
  }
  return is_held ? index : -1;
}

inline constexpr int kEach = kMaxExperts / 32;  // The logits that a lane holds.

__device__ inline float LoadLogit(const Routing& routing, int row, int expert) {
  return expert < routing.groups.matrices ? LoadFresh<float>(routing.logits.Row(row) + expert)
                                          : -INFINITY;
}

// Ordered as the logits are, and above 0 for every expert that exists.
__device__ inline uint32_t KeyOf(const Routing& routing, int expert, float logit) {
  return expert < routing.groups.matrices ? max(OrderedBits(logit), 1u) : 0;
}

// `logit` is that of choice i in lane i, and -infinity in the lanes after them.
__device__ inline float WeightOf(const Routing& routing, float logit,
                                 const float (&logits)[kEach]) {
  const float largest = __shfl_sync(kWholeWarp, logit, 0);
  const float weight = __expf(logit - largest);
  float sum = routing.renormalize ? weight : 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) sum += routing.renormalize ? 0 : __expf(logits[i] - largest);
  return weight / ReduceLanes(sum, Sum());
}

// A whole warp calls this, and lane i gets the row's i-th choice, without its slot.
__device__ inline ExpertChoice ChooseExperts(const Routing& routing, int row) {
  const int lane = threadIdx.x % 32;
  float logits[kEach];
  uint32_t keys[kEach];  // 0 once taken.
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    logits[i] = LoadLogit(routing, row, lane * kEach + i);
    keys[i] = KeyOf(routing, lane * kEach + i, logits[i]);
  }

  int expert = 0;
  float logit = -INFINITY;
#pragma unroll 1
  for (int choice = 0; choice < routing.groups.per_row; ++choice) {
    static_assert(kEach == 8);
    const uint32_t key = max(max(max(keys[0], keys[1]), max(keys[2], keys[3])),
                             max(max(keys[4], keys[5]), max(keys[6], keys[7])));
    const uint32_t best_key = __reduce_max_sync(kWholeWarp, key);
    int own = 0;
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i) own = keys[i] == key ? i : own;
    const int best =
        __reduce_min_sync(kWholeWarp, key == best_key ? lane * kEach + own : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = lane * kEach + i == best ? 0 : keys[i];
    if (lane == choice) expert = best, logit = FromOrderedBits(best_key);
  }
  return {.expert = IndexAmongHeld(routing, expert), .weight = WeightOf(routing, logit, logits)};
}

// The same for row 0 and a block of kMaxExperts threads, which is sooner: each finds the rank of
// one expert. announce(choice, expert) comes first, since the weights can wait.
template <typename Announce>
__device__ ExpertChoice ChooseExpertsTogether(const Routing& routing, Announce announce) {
  __shared__ alignas(16) uint32_t keys[kMaxExperts];
  __shared__ int2 chosen[kMaxExpertsPerRow];
  const int lane = threadIdx.x % 32;
  const int expert = threadIdx.x;
  const float logit = LoadLogit(routing, 0, expert);
  float logits[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) logits[i] = LoadLogit(routing, 0, lane * kEach + i);
  const int index = IndexAmongHeld(routing, expert);
  const uint32_t key = keys[expert] = KeyOf(routing, expert, logit);
  __syncthreads();
  if (expert < routing.groups.matrices) {
    int4 above = {};
#pragma unroll 8
    for (int first = 0; first < routing.groups.matrices; first += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(keys + first);
      // Those before an expert's own four win a tie, which is what taking 1 away does.
      const uint32_t bar = key - (first + 4 <= expert);
      above.x += four.x > bar, above.y += four.y > bar;
      above.z += four.z > bar, above.w += four.w > bar;
    }
    int rank = above.x + above.y + above.z + above.w;
#pragma unroll
    for (int i = 0; i < 3; ++i) rank += i < expert % 4 && keys[expert / 4 * 4 + i] == key;
    if (rank < routing.groups.per_row) {
      announce(rank, index);
      chosen[rank] = {index, __float_as_int(logit)};
    }
  }
  __syncthreads();
  const int2 own =
      lane < routing.groups.per_row ? chosen[lane] : int2{0, __float_as_int(-INFINITY)};
  return {.expert = own.x, .weight = WeightOf(routing, __int_as_float(own.y), logits)};
}

__device__ inline ExpertChoice LoadChoice(const Routing& routing, int row, int choice) {
  const int4 bits = LoadFresh<int4>(routing.choices + row * routing.groups.per_row + choice);
  return {bits.x, bits.y, __int_as_float(bits.z)};
}

}  // namespace parley::cuda
