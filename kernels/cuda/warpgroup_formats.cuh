#pragma once

#include "kernels/cuda/linear_formats.cuh"
#include "kernels/cuda/wgmma.cuh"

// How Hopper multiplies a block of weights by a stage of inputs.
namespace parley::cuda {

// Whether MultiplyBlock's products have ended when it returns.
//
// Plain weights: where memory is the limit, one more load in flight is worth more than overlapped
// products. Grouped ones: small tiles use each warp's own products, which cost fewer cycles.
constexpr bool EndsAtOnce(WeightFormat format, int rows) {
  return rows <= (IsGrouped(format) ? 16 : 64);
}

// Starts the block's products, and calls `done_with_previous` once the last block's have ended.
template <int kRows, WeightFormat kFormat, typename Sum, typename Callback>
__device__ void MultiplyBlock(const PlainFormat<kFormat>& format, Sum (&sums)[kRows / 2],
                              const uint8_t* block, const uint8_t* inputs,
                              typename PlainFormat<kFormat>::Held /*held*/,
                              Callback done_with_previous) {
  const uint64_t weight_lines = DescribeLines(block + format.warp / 4 * 64 * kLineBytes);
  const uint64_t input_lines = DescribeLines(inputs);
  BeginMmas();
#pragma unroll
  for (int byte = 0; byte < kLineBytes; byte += kMmaBytes) {
    const uint64_t a = AdvanceLines(weight_lines, byte);
    const uint64_t b = AdvanceLines(input_lines, byte);
    if constexpr (kFormat == WeightFormat::kFp8) {
      Mma<kRows>::Fp8(sums, a, b, true);
    } else if constexpr (kFormat == WeightFormat::kInt8) {
      Mma<kRows>::Int8(sums, a, b, true);
    } else {
      Mma<kRows>::Bf16(sums, a, b, true);
    }
  }
  CommitMmas();
  WaitForMmas<EndsAtOnce(kFormat, kRows) ? 0 : 1>();
  done_with_previous();
}

// Widens one batch of fragments while the last one multiplies.
template <int kRows, WeightFormat kFormat, bool kSmallGroups, typename Callback>
__device__ void MultiplyBlock(const GroupedFormat<kFormat, kSmallGroups>& format,
                              float (&sums)[kRows / 2], const uint8_t* block, const uint8_t* inputs,
                              typename GroupedFormat<kFormat, kSmallGroups>::Held held,
                              Callback done_with_previous) {
  if constexpr (EndsAtOnce(kFormat, kRows)) {
    MultiplyByWarp<kRows>(format, sums, block, inputs, held, done_with_previous);
  } else {
    // Wide tiles have few registers to spare, and products long enough to hide a short batch.
    constexpr int kBatch = kRows >= 128 ? 1 : kSmallGroups ? 2 : 4;
    const uint64_t input_lines = DescribeLines(inputs);
#pragma unroll
    for (int first = 0; first < 8; first += kBatch) {
      uint32_t fragments[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        format.Fragment(block, first + i, held, fragments[i]);
        Pin(fragments[i]);
      }
      BeginMmas();
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const int byte = i / 4 * kRows * kLineBytes + i % 4 * kMmaBytes;
        Mma<kRows>::Bf16(sums, fragments[i - first], AdvanceLines(input_lines, byte), true);
      }
      CommitMmas();
      WaitForMmas<1>();
      if (first == 0) done_with_previous();
    }
  }
}

}  // namespace parley::cuda
