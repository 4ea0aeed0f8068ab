#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/linear_formats.cuh"

// LLM.int8's second product: each row's few outliers times their columns of the weights.
namespace parley::cuda {

// A column lies across 128 lines of a tile, which is slow to read, and most rows have their
// outliers in the same few. So a warp keeps those that it has read, four outputs to a lane.
struct OutlierColumns {
  static constexpr int kSlots = 32;

  int own_column = -1;  // Lane i knows which one slot i holds.
  uint32_t weights[kSlots];
};

// `entry` is the lane's among the first 32 of the list.
__device__ __forceinline__ float4 SumOutliers(const uint32_t* list, uint32_t entry,
                                              const PackedWeights& weights, int tile,
                                              OutlierColumns& kept) {
  const int lane = threadIdx.x % 32;
  const int count = __shfl_sync(kWholeWarp, entry, 0);
  float4 sum = Splat(0);
#pragma unroll 1
  for (int i = 1; i <= count; ++i) {
    if (i % 32 == 0) entry = LoadFresh<uint32_t>(list + i + lane);
    const uint32_t outlier = __shfl_sync(kWholeWarp, entry, i);
    const int column = outlier & 0xFFFF;
    const int slot = column * 0x9E3779B1u / (0x80000000u / OutlierColumns::kSlots * 2);
    if (__shfl_sync(kWholeWarp, kept.own_column, slot) != column) {
      uint32_t bytes = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        bytes |= uint32_t{*weights.At(tile * kTileFeatures + lane * 4 + j, column)} << 8 * j;
      }
      kept.weights[slot] = bytes;
      if (lane == slot) kept.own_column = column;
    }
    const char4 w = reinterpret_cast<const char4&>(kept.weights[slot]);
    sum = Fma(make_float4(w.x, w.y, w.z, w.w), Splat(__uint_as_float(outlier & 0xFFFF0000)), sum);
  }
  return sum;
}

struct NoTerms {
  template <typename... Args>
  __device__ explicit NoTerms(const Args&... /*args*/) {}

  template <typename Batch, typename Values>
  __device__ void operator()(const Batch& /*rows*/, Values& /*y*/) {}
};

class Int8OutlierTerms {
 public:
  __device__ Int8OutlierTerms(const LinearArgs& args, int tile) : args_(args), tile_(tile) {}

  template <typename Batch, int kCount>
  __device__ void operator()(const Batch& rows, float4 (&y)[kCount]) {
    const OutlierLists& lists = args_.outliers;

    uint32_t entries[kCount];
    rows.ForAll([&](int i, int row) {
      entries[i] = LoadFresh<uint32_t>(lists.Row(row) + threadIdx.x % 32);
    });
    rows.ForAll([&](int i, int row) {
      if (__shfl_sync(kWholeWarp, entries[i], 0) == 0) return;
      y[i] = y[i] + SumOutliers(lists.Row(row), entries[i], args_.weights, tile_, kept_);
    });
  }

 private:
  const LinearArgs& args_;
  int tile_;
  OutlierColumns kept_;
};

// Adds to a batch of a tile's scaled sums.
template <typename Format>
using OutlierTerms =
    std::conditional_t<std::is_same_v<Format, Int8WithOutliers>, Int8OutlierTerms, NoTerms>;

}  // namespace parley::cuda
