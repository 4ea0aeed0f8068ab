#include "worker/model/round_to_nearest.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "worker/checkpoint/simd.h"
#include "worker/checkpoint/weight_storage.h"

namespace parley {
namespace {

constexpr float kLargestCode = 15;
// Keeps a scale's reciprocal finite where all weights are zero.
constexpr float kSmallestScale = 0x1p-100f;
// Adding and subtracting it rounds to a whole number, ties to even.
constexpr float kRounder = 0x1.8p23f;
// Parts of a group's range that the codes may cover. The one with the least squared error wins.
constexpr float kCoverages[] = {1.0f, 0.96f, 0.92f, 0.88f};

// The order of a sum is fixed by these lanes, not by the processor's vectors.
constexpr int kLanes = 8;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

struct Grid {
  float scale;
  float zero;
};

[[gnu::always_inline]] inline float Round(float value) { return value + kRounder - kRounder; }

[[gnu::always_inline]] inline float SquaredError(std::span<const float> group, Grid grid) {
  const float inverse = 1 / grid.scale;
  const Lanes lowest = Lanes{} - grid.zero;
  const Lanes highest = lowest + kLargestCode;
  Lanes sums{};
  for (size_t i = 0; i < group.size(); i += kLanes) {
    Lanes values;
    std::memcpy(&values, &group[i], sizeof(values));
    Lanes steps = values * inverse + kRounder - kRounder;
    steps = steps > lowest ? steps : lowest;
    steps = steps < highest ? steps : highest;
    const Lanes error = steps * grid.scale - values;
    sums += error * error;
  }
  return ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
}

[[gnu::always_inline]] inline Grid ChooseGrid(std::span<const float> group) {
  Lanes lows{};
  Lanes highs{};
  for (size_t i = 0; i < group.size(); i += kLanes) {
    Lanes values;
    std::memcpy(&values, &group[i], sizeof(values));
    lows = values < lows ? values : lows;
    highs = values > highs ? values : highs;
  }
  float low = 0;
  float high = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    low = std::min(low, lows[lane]);
    high = std::max(high, highs[lane]);
  }
  const float full_scale = std::max(high / kLargestCode - low / kLargestCode, kSmallestScale);
  const float zero = Round(-low / full_scale);
  Grid best{ToFloat(ToBf16(full_scale)), zero};
  float least_error = std::numeric_limits<float>::infinity();
  for (const float coverage : kCoverages) {
    const Grid grid{ToFloat(ToBf16(full_scale * coverage)), zero};
    const float error = SquaredError(group, grid);
    best = error < least_error ? grid : best;
    least_error = std::min(error, least_error);
  }
  return best;
}

PARLEY_SIMD_CLONES void StoreInt4(std::span<const float> values, int64_t output,
                                  GroupedWeights& weights) {
  const size_t group_size = weights.group_size;
  size_t index = output * CeilDiv(values.size(), group_size);
  for (size_t first = 0; first < values.size(); first += group_size, ++index) {
    const auto group = values.subspan(first, std::min(group_size, values.size() - first));
    const Grid grid = ChooseGrid(group);
    weights.scales[index] = grid.scale;
    weights.zeros[index] = static_cast<uint8_t>(grid.zero);
    const float inverse = 1 / grid.scale;
    const int zero = static_cast<int>(grid.zero) - std::bit_cast<int>(kRounder);
    const auto code = [&](float value) {
      return std::clamp(std::bit_cast<int>(value * inverse + kRounder) + zero, 0, 15);
    };
    uint8_t* __restrict codes = &weights.codes[(output * values.size() + first) / 2];
    for (size_t i = 0; i < group.size() / 2; ++i) {
      codes[i] = static_cast<uint8_t>(code(group[2 * i]) | code(group[2 * i + 1]) << 4);
    }
  }
}

// Magnitudes order as their bits do, and an integer maximum vectorizes.
[[gnu::always_inline]] inline float LargestMagnitude(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<uint32_t>(std::abs(value)));
  }
  return std::bit_cast<float>(largest);
}

PARLEY_SIMD_CLONES void StoreInt8(std::span<const float> values, int64_t output,
                                  Int8Weights& weights) {
  const float scale = ToFloat(ToBf16(std::max(LargestMagnitude(values) / 127, kSmallestScale)));
  weights.scales[output] = scale;
  int8_t* __restrict out = &weights.values[output * values.size()];
  for (size_t i = 0; i < values.size(); ++i) {
    out[i] = static_cast<int8_t>(std::clamp(static_cast<int>(Round(values[i] / scale)), -128, 127));
  }
}

PARLEY_SIMD_CLONES void StoreFp8(std::span<const float> values, int64_t output,
                                 Fp8Weights& weights) {
  const float scale = std::max(LargestMagnitude(values) / kFp8Max, kSmallestScale);
  weights.scales[output] = scale;
  Fp8* __restrict out = &weights.values[output * values.size()];
  for (size_t i = 0; i < values.size(); ++i) out[i].bits = ToFp8(values[i] / scale).bits;
}

PARLEY_SIMD_CLONES void StoreBf16(std::span<const float> values, int64_t output,
                                  DenseWeights& weights) {
  Bf16* __restrict out = &weights.values[output * values.size()];
  for (size_t i = 0; i < values.size(); ++i) out[i].bits = ToBf16(values[i]).bits;
}

}  // namespace

int Int4GroupSize(int inputs) {
  if (inputs % 128 == 0) return 128;
  return inputs % 64 == 0 ? 64 : 32;
}

void PrepareTarget(TargetKind kind, Weights& weights) {
  if (kind == TargetKind::kBf16) MakeDense(weights);
  if (kind == TargetKind::kInt4) MakeGrouped(weights, Int4GroupSize(weights.inputs));
  if (kind == TargetKind::kInt8) MakeInt8(weights);
  if (kind == TargetKind::kLlmInt8) MakeInt8(weights).outlier_threshold = kUsualOutlierThreshold;
  if (kind == TargetKind::kFp8) MakeFp8(weights);
}

void StoreOutput(std::span<const float> values, int output, Weights& weights) {
  if (auto* grouped = std::get_if<GroupedWeights>(&weights.data)) {
    StoreInt4(values, output, *grouped);
  } else if (auto* int8 = std::get_if<Int8Weights>(&weights.data)) {
    StoreInt8(values, output, *int8);
  } else if (auto* fp8 = std::get_if<Fp8Weights>(&weights.data)) {
    StoreFp8(values, output, *fp8);
  } else {
    StoreBf16(values, output, std::get<DenseWeights>(weights.data));
  }
}

}  // namespace parley
