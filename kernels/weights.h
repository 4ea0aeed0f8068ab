#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "kernels/numeric.h"

// The kinds of weight that exist at run time, in host memory and in plain row-major order. Every
// file format is read into one of them, and each back end repacks them as it likes.
namespace parley {

struct DenseWeights {
  std::vector<Bf16> values;  // [outputs, inputs]
};

// Codes with one scale for each group of columns.
struct GroupedWeights {
  enum class Code {
    kUint4,   // weight = (code - zero) * scale; two to a byte, the low nibble first
    kUint8,   // The same, one to a byte. Activations keep 16 bits or more.
    kTable4,  // weight = table[code] * scale (NF4, FP4); packed as kUint4; no zeros
    kFp8,     // weight = code * scale; activations keep 16 bits or more; no zeros
  };

  int code_bits() const { return code == Code::kUint4 || code == Code::kTable4 ? 4 : 8; }
  bool has_zeros() const { return code == Code::kUint4 || code == Code::kUint8; }

  Code code = Code::kUint4;
  // 32, 64 or a multiple of 128. The last group may be short, so RoundUp(inputs, 128) gives one
  // group for the whole row.
  int group_size = 0;
  std::vector<uint8_t> codes;  // [outputs, inputs * code_bits() / 8]
  std::vector<float> scales;   // [outputs, groups]
  std::vector<uint8_t> zeros;  // [outputs, groups], in the codes' range
  std::vector<float> table;    // [16] for kTable4
  // Empty, or a permutation: column j multiplies input input_order[j].
  std::vector<int32_t> input_order;
};

// weight = value * scale. Activations are rounded to FP8 too, as x / input_scale.
struct Fp8Weights {
  std::vector<Fp8> values;    // [outputs, inputs]
  std::vector<float> scales;  // [outputs]
  // Unset: min(the token's largest magnitude, input_limit) / 448.
  std::optional<float> input_scale;
  float input_limit = std::numeric_limits<float>::infinity();
};

// weight = value * scale. Activations become clamp(round(x / input_scale) + input_zero, -128, 127),
// with ties to even.
struct Int8Weights {
  std::vector<int8_t> values;        // [outputs, inputs]
  std::vector<float> scales;         // [outputs]
  std::optional<float> input_scale;  // Unset: each token's largest magnitude over 127.
  int input_zero = 0;                // Only with input_scale.
  // LLM.int8; only without input_scale. An input of at least this magnitude is an outlier of its
  // token. It counts as 0 in the 8-bit product and in the token's scale. Instead it is rounded to
  // BF16, and scale * (the FP32 sum of outlier * value, from the first column on) is added.
  std::optional<float> outlier_threshold;
};

struct Weights {
  int outputs = 0;
  int inputs = 0;  // A multiple of 8.
  std::variant<DenseWeights, GroupedWeights, Fp8Weights, Int8Weights> data;
};

}  // namespace parley
