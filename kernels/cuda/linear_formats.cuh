#pragma once

#include <type_traits>

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/linear.h"
#include "kernels/cuda/mma.cuh"

// How a thread reads a block of weights. Weights are the A of the tensor cores' products, 16
// outputs to a warp, so one packing serves any number of rows.
//
// Fragment(block, i, held, fragment) gives the i-th run of 32 bytes; they must be asked for in
// order, with the same `held`, after Begin(block, held).
namespace parley::cuda {

inline constexpr int kMultiplyThreads = 2 * kWarpgroupThreads;
inline constexpr int kMultiplyWarps = kMultiplyThreads / 32;

template <WeightFormat kPlainFormat>
class PlainFormat {
 public:
  static constexpr WeightFormat kFormat = kPlainFormat;
  static constexpr float kSumFactor = 1;
  using Sum = std::conditional_t<kFormat == WeightFormat::kInt8, int, float>;
  struct Held {};

  __device__ PlainFormat(const PackedWeights& /*weights*/, int warp)
      : warp(warp), half_lines{Keep(HalfLinesOffset(0)), Keep(HalfLinesOffset(1))} {}

  __device__ void Begin(const uint8_t* /*block*/, Held& /*held*/) const {}

  __device__ void Fragment(const uint8_t* block, int i, Held&, uint32_t (&fragment)[4]) const {
    LoadFragments(block + warp * 16 * kLineBytes + QuarterLinesOffset(i), fragment);
  }

  const int warp;
  const uint32_t half_lines[2];
};

// LLM.int8 has kernels of its own, since its outliers cost registers.
struct Int8WithOutliers : PlainFormat<WeightFormat::kInt8> {
  using PlainFormat::PlainFormat;
};

template <WeightFormat kCodeFormat, bool kSmallGroups = true>
class GroupedFormat {
 public:
  static constexpr WeightFormat kFormat = kCodeFormat;
  static constexpr float kSumFactor = kGroupedSumFactor;
  using Sum = float;

  // Pairs are the thread's two outputs.
  struct Held {
    uint4 words;
    uint32_t scales;
    uint32_t zeros;
  };

  __device__ GroupedFormat(const PackedWeights& weights, int /*warp*/)
      : half_lines{Keep(HalfLinesOffset(0)), Keep(HalfLinesOffset(1))},
        weights_(weights),
        pair_(Keep(threadIdx.x / 4)),
        thread_(Keep(threadIdx.x)) {}

  __device__ void Begin(const uint8_t* block, Held& held) const {
    held.words = reinterpret_cast<const uint4*>(block)[thread_];
    LoadGroup(block + CodeBytes(kFormat), held);
  }

  // This arithmetic is what limits a 4-bit step of few rows, so a pair of weights gets one mask and
  // one multiply-add.
  __device__ void Fragment(const uint8_t* block, int i, Held& held, uint32_t (&fragment)[4]) const {
    if (i > 0 && i * kWords % 4 == 0) {
      held.words =
          reinterpret_cast<const uint4*>(block)[i * kWords / 4 * kMultiplyThreads + thread_];
    }
    if (i > 0 && kSmallGroups && i % 2 == 0) {
      LoadGroup(block + CodeBytes(kFormat) + i * weights_.groups_per_block / 8 * kGroupBytes, held);
    }
    const __nv_bfloat162 scales = AsPair(held.scales);
    // -zero * scale
    const __nv_bfloat162 offsets =
        __hmul2_rn(AsPair(__byte_perm(held.zeros, 0x80, 0x4140)), scales);
    const uint32_t words[4] = {held.words.x, held.words.y, held.words.z, held.words.w};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      __nv_bfloat162 first, second;
      Decode(kWords == 2 ? words[i % 2 * 2 + j] : words[i % 4] >> kHalfShift * j, first, second);
      fragment[2 * j] = Scale(first, __low2bfloat162(scales), __low2bfloat162(offsets));
      fragment[2 * j + 1] = Scale(second, __high2bfloat162(scales), __high2bfloat162(offsets));
    }
  }

  const uint32_t half_lines[2];

 private:
  static constexpr int kWords = CodeBytes(kFormat) / (kMultiplyThreads * 32);  // For a fragment.
  static constexpr int kHalfShift = kFormat == WeightFormat::kTable4 ? 16 : 8;
  static constexpr bool kHasZeros =
      kFormat == WeightFormat::kUint4 || kFormat == WeightFormat::kUint8;

  __device__ void LoadGroup(const uint8_t* group, Held& held) const {
    held.scales = reinterpret_cast<const uint32_t*>(group)[pair_];
    held.zeros = kHasZeros ? reinterpret_cast<const uint16_t*>(group + kGroupScaleBytes)[pair_] : 0;
  }

  // Two neighbouring weights of each of the thread's outputs.
  __device__ void Decode(uint32_t codes, __nv_bfloat162& first, __nv_bfloat162& second) const {
    if constexpr (kFormat == WeightFormat::kUint4) {
      first = AsPair(codes & 0x000F000F), second = AsPair(codes & 0x00F000F0);
    } else if constexpr (kFormat == WeightFormat::kUint8) {
      first = AsPair(codes & 0x00FF00FF), second = AsPair(__byte_perm(codes, 0, 0x4341));
    } else if constexpr (kFormat == WeightFormat::kFp8Codes) {
      first = ShiftFp8(codes, false), second = ShiftFp8(codes, true);
    } else {
      // A permute picks four bytes from eight, so each code's top bit chooses between two of them.
      const auto look_up = [&](const uint32_t(&bytes)[4]) {
        return __byte_perm(__byte_perm(bytes[0], bytes[1], codes),
                           __byte_perm(bytes[2], bytes[3], codes), (codes >> 1 & 0x4444) | 0x3210);
      };
      const uint32_t low = look_up(weights_.table[0]);
      const uint32_t high = look_up(weights_.table[1]);
      first = AsPair(__byte_perm(low, high, 0x5140)),
      second = AsPair(__byte_perm(low, high, 0x7362));
    }
  }

  __device__ static uint32_t Scale(__nv_bfloat162 codes, __nv_bfloat162 scale,
                                   __nv_bfloat162 offset) {
    return AsBits(kHasZeros ? __hfma2(codes, scale, offset) : __hmul2_rn(codes, scale));
  }

  const PackedWeights& weights_;
  const uint32_t pair_;
  const uint32_t thread_;
};

// Returns function.operator()<Format>().
template <typename Function>
cudaError_t WithFormat(WeightFormat format, Function function) {
  using enum WeightFormat;
  if (format == kBf16) return function.template operator()<PlainFormat<kBf16>>();
  if (format == kFp8) return function.template operator()<PlainFormat<kFp8>>();
  if (format == kInt8) return function.template operator()<PlainFormat<kInt8>>();
  if (format == kUint4) return function.template operator()<GroupedFormat<kUint4>>();
  if (format == kTable4) return function.template operator()<GroupedFormat<kTable4>>();
  if (format == kUint8) return function.template operator()<GroupedFormat<kUint8>>();
  return function.template operator()<GroupedFormat<kFp8Codes>>();
}

// The same, with the special formats: one for outliers, and a faster one for large 4-bit groups.
template <typename Function>
cudaError_t WithFormat(const LinearArgs& args, Function function) {
  const PackedWeights& weights = args.weights;
  if (args.outliers.entries) return function.template operator()<Int8WithOutliers>();
  if (weights.format != WeightFormat::kUint4 || weights.groups_per_block > 1) {
    return WithFormat(weights.format, function);
  }
  return function.template operator()<GroupedFormat<WeightFormat::kUint4, false>>();
}

// Sets a thread's sums to what a part of the product starts from.
template <typename Sum, int kSums>
__device__ void StartSums(const PackedWeights& weights, int tile, int part, Sum (&sums)[kSums]) {
  int2 start = {};
  if (std::is_integral_v<Sum> && part == 0 && weights.initial_sums) {
    start =
        reinterpret_cast<const int2*>(weights.initial_sums + tile * kTileFeatures)[threadIdx.x / 4];
  }
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = i / 2 % 2 == 0 ? start.x : start.y;
}

// Multiplies a block by a stage of inputs with each warp's own products, and calls `midway`
// between.
template <int kRows, typename Format, typename Callback>
__device__ void MultiplyByWarp(const Format& format, typename Format::Sum (&sums)[kRows / 2],
                               const uint8_t* block, const uint8_t* inputs,
                               typename Format::Held held, Callback midway) {
  WarpMultiplyLines<kRows, LinesPerBlock(Format::kFormat)>(
      sums, inputs, format.half_lines, [&](int i, uint32_t(&fragment)[4]) {
        format.Fragment(block, i, held, fragment);
        if (i == 4) midway();
      });
}

}  // namespace parley::cuda
