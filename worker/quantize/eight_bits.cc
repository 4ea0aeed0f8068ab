#include "worker/quantize/eight_bits.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <mutex>
#include <numeric>

#include "worker/checkpoint/parallel.h"
#include "worker/checkpoint/simd.h"
#include "worker/model/round_to_nearest.h"

namespace parley {
namespace {

constexpr int kOutputsPerTask = 64;
constexpr int kAlphaSteps = 10;
// The search reads about this many outputs' weights, evenly spread.
constexpr int kSearchedOutputs = 512;
// No input counts as smaller than this share of the largest: other text may wake it.
constexpr float kSmallestShare = 1e-4f;

void ReadRow(const Weights& dense, int64_t output, std::span<float> row) {
  const Bf16* values = &std::get<DenseWeights>(dense.data).values[output * dense.inputs];
  for (size_t i = 0; i < row.size(); ++i) row[i] = ToFloat(values[i]);
}

Weights RoundRows(const Weights& dense, TargetKind kind, std::span<const float> smoothing) {
  Weights rounded{dense.outputs, dense.inputs};
  PrepareTarget(kind, rounded);
  ForEachRange(dense.outputs, kOutputsPerTask, [&](int64_t begin, int64_t end) {
    std::vector<float> row(dense.inputs);
    for (int64_t output = begin; output < end; ++output) {
      ReadRow(dense, output, row);
      for (size_t i = 0; i < smoothing.size(); ++i) row[i] *= smoothing[i];
      StoreOutput(row, static_cast<int>(output), rounded);
    }
  });
  return rounded;
}

std::vector<float> LargestWeights(const Weights& dense) {
  std::vector<float> largest(dense.inputs);
  std::mutex mutex;
  ForEachRange(dense.outputs, kOutputsPerTask, [&](int64_t begin, int64_t end) {
    std::vector<float> row(dense.inputs);
    std::vector<float> own(dense.inputs);
    for (int64_t output = begin; output < end; ++output) {
      ReadRow(dense, output, row);
      for (size_t i = 0; i < row.size(); ++i) own[i] = std::max(own[i], std::abs(row[i]));
    }
    const std::lock_guard lock(mutex);
    for (size_t i = 0; i < own.size(); ++i) largest[i] = std::max(largest[i], own[i]);
  });
  return largest;
}

std::vector<float> WithFloor(std::vector<float> ranges) {
  const float floor = *std::max_element(ranges.begin(), ranges.end()) * kSmallestShare;
  for (float& range : ranges) range = floor > 0 ? std::max(range, floor) : 1;
  return ranges;
}

// Magnitudes order as their bits do, and an integer maximum vectorizes.
PARLEY_SIMD_CLONES float LargestProduct(const float* values, std::span<const float> factors) {
  int32_t largest = 0;
  for (size_t i = 0; i < factors.size(); ++i) {
    largest = std::max(largest, std::bit_cast<int32_t>(std::abs(values[i] * factors[i])));
  }
  return std::bit_cast<float>(largest);
}

// Rows of one side of a product, each of which is rounded in steps of its largest magnitude.
class Operand {
 public:
  Operand(std::span<const float> rows, int width) : rows_(rows), squares_(width) {
    for (size_t first = 0; first < rows.size(); first += width) {
      for (int i = 0; i < width; ++i) squares_[i] += rows[first + i] * rows[first + i];
    }
  }

  size_t count() const { return rows_.size() / squares_.size(); }

  double Energy(std::span<const float> factors) const {
    double sum = 0;
    for (size_t i = 0; i < factors.size(); ++i) sum += squares_[i] * factors[i] * factors[i];
    return sum;
  }

  double SquaredRanges(std::span<const float> factors) const {
    double sum = 0;
    for (size_t first = 0; first < rows_.size(); first += factors.size()) {
      sum += std::pow(LargestProduct(&rows_[first], factors), 2);
    }
    return sum;
  }

 private:
  std::span<const float> rows_;
  std::vector<double> squares_;
};

std::vector<float> SampleOutputs(const Weights& dense) {
  const int stride = CeilDiv(dense.outputs, kSearchedOutputs);
  std::vector<float> rows(int64_t{CeilDiv(dense.outputs, stride)} * dense.inputs);
  for (int64_t i = 0; i * stride < dense.outputs; ++i) {
    ReadRow(dense, i * stride, std::span(rows).subspan(i * dense.inputs, dense.inputs));
  }
  return rows;
}

// Each side's rounding noise is multiplied by the other side's values.
std::vector<float> LeastNoisy(std::vector<std::vector<float>> candidates, const Weights& dense,
                              const InputRanges& ranges, bool static_inputs) {
  const std::vector<float> outputs = SampleOutputs(dense);
  const Operand weights(outputs, dense.inputs);
  const Operand inputs(ranges.sample, dense.inputs);
  std::vector<double> noise(candidates.size());
  ForEachRange(std::ssize(candidates), 1, [&](int64_t index, int64_t /*end*/) {
    const std::vector<float>& factors = candidates[index];
    std::vector<float> inverses = factors;
    for (float& inverse : inverses) inverse = 1 / inverse;
    const double input_ranges = static_inputs
                                    ? std::pow(LargestInput(ranges, factors), 2) * inputs.count()
                                    : inputs.SquaredRanges(inverses);
    noise[index] = input_ranges * weights.Energy(factors) +
                   weights.SquaredRanges(factors) * inputs.Energy(inverses);
  });
  return std::move(candidates[std::min_element(noise.begin(), noise.end()) - noise.begin()]);
}

}  // namespace

Weights RoundToFp8(const Weights& dense) { return RoundRows(dense, TargetKind::kFp8, {}); }

Weights RoundToInt8(const Weights& dense, std::span<const float> smoothing) {
  return RoundRows(dense, TargetKind::kInt8, smoothing);
}

std::vector<float> ChooseSmoothing(const Weights& dense, const InputRanges& ranges,
                                   std::optional<float> alpha, bool static_inputs) {
  const std::vector<float> inputs = WithFloor(ranges.largest);
  const std::vector<float> weights = WithFloor(LargestWeights(dense));
  const auto factors_for = [&](float strength) {
    std::vector<float> factors(inputs.size());
    double logarithms = 0;
    for (size_t i = 0; i < factors.size(); ++i) {
      factors[i] = std::pow(inputs[i], strength) / std::pow(weights[i], 1 - strength);
      logarithms += std::log(factors[i]);
    }
    // A factor common to all changes no code, and this one keeps values within FP16's range.
    const auto typical = static_cast<float>(std::exp(logarithms / factors.size()));
    for (float& factor : factors) factor /= typical;
    return factors;
  };
  if (alpha) return factors_for(*alpha);
  std::vector<std::vector<float>> candidates = {std::vector<float>(inputs.size(), 1)};
  for (int step = 0; step <= kAlphaSteps; ++step) {
    candidates.push_back(factors_for(static_cast<float>(step) / kAlphaSteps));
  }
  return LeastNoisy(std::move(candidates), dense, ranges, static_inputs);
}

float LargestInput(const InputRanges& ranges, std::span<const float> smoothing) {
  float largest = 0;
  for (size_t i = 0; i < ranges.largest.size(); ++i) {
    largest = std::max(largest, ranges.largest[i] / (smoothing.empty() ? 1 : smoothing[i]));
  }
  return largest;
}

}  // namespace parley
