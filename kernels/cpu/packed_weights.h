#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cpu/processor.h"

namespace parley::cpu {

// What the weights' format says of their activations.
struct InputRounding {
  enum class Type { kNone, kFp8, kInt8 };
  Type type = Type::kNone;
  std::optional<float> scale;  // Unset: from the token's largest magnitude, up to `limit`.
  float limit = 0;
  int zero = 0;
  std::optional<float> outlier_threshold;
};

// Weights in the panels that isa.h describes. The last panel is padded with zeros.
struct PackedWeights {
  enum class Kind { kBf16, kFp8, kBytes, kTable, kInt4 };
  Kind kind = Kind::kBf16;
  bool paired = false;  // For PairProducts.
  int outputs = 0;
  int inputs = 0;
  int group_size = 0;
  CodeTable table = {};
  InputRounding rounding;
  std::vector<int32_t> input_order;
  int num_panels = 0;
  size_t panel_bytes = 0;
  std::shared_ptr<std::byte> panels;

  std::byte* panel(int index) const { return panels.get() + index * panel_bytes; }
  int64_t bytes() const { return static_cast<int64_t>(num_panels * panel_bytes); }
};

absl::StatusOr<PackedWeights> Pack(const Weights& weights, Processor& processor);

// A LinearAdapter. One that is left empty changes nothing.
struct PackedAdapter {
  int64_t bytes() const { return down.bytes() + up.bytes(); }

  std::optional<Norm> norm;
  PackedWeights down;  // Its outputs are the rank.
  PackedWeights up;
  std::vector<float> bias;
  std::vector<float> scale;
};

absl::StatusOr<PackedAdapter> Pack(const LinearAdapter& adapter, ThreadPool& pool);

// values[i] (+)= scale * the weight of `output` for input i. Only for kBf16.
void ReadOutput(const PackedWeights& weights, int output, float scale, bool accumulate,
                float* values);

}  // namespace parley::cpu
