#include "kernels/dequantize.h"

#include <algorithm>
#include <cstddef>

#include "common/log.h"

namespace parley {
namespace {

float Decode(const GroupedWeights& grouped, size_t index, size_t group) {
  const uint8_t code = grouped.code_bits() == 8 ? grouped.codes[index]
                                                : grouped.codes[index / 2] >> (index % 2 * 4) & 15;
  if (grouped.has_zeros()) return static_cast<float>(code - grouped.zeros[group]);
  return grouped.code == GroupedWeights::Code::kFp8 ? ToFloat(Fp8{code}) : grouped.table[code];
}

}  // namespace

float GroupedWeight(const GroupedWeights& grouped, int inputs, int output, int column) {
  const size_t row = output;
  const size_t group = row * CeilDiv(inputs, grouped.group_size) + column / grouped.group_size;
  return Decode(grouped, row * inputs + column, group) * grouped.scales[group];
}

void Dequantize(const Weights& weights, int output, std::span<float> values) {
  const int inputs = weights.inputs;
  PARLEY_CHECK(output >= 0 && output < weights.outputs && values.size() == inputs);
  const size_t first = static_cast<size_t>(output) * inputs;
  if (const auto* dense = std::get_if<DenseWeights>(&weights.data)) {
    for (int i = 0; i < inputs; ++i) values[i] = ToFloat(dense->values[first + i]);
  } else if (const auto* fp8 = std::get_if<Fp8Weights>(&weights.data)) {
    const float scale = fp8->scales[output];
    for (int i = 0; i < inputs; ++i) values[i] = ToFloat(fp8->values[first + i]) * scale;
  } else if (const auto* int8 = std::get_if<Int8Weights>(&weights.data)) {
    const float scale = int8->scales[output];
    for (int i = 0; i < inputs; ++i)
      values[i] = static_cast<float>(int8->values[first + i]) * scale;
  } else {
    const auto& grouped = std::get<GroupedWeights>(weights.data);
    size_t group = static_cast<size_t>(output) * CeilDiv(inputs, grouped.group_size);
    for (int start = 0; start < inputs; start += grouped.group_size, ++group) {
      for (int i = start; i < std::min(inputs, start + grouped.group_size); ++i) {
        values[grouped.input_order.empty() ? i : grouped.input_order[i]] =
            Decode(grouped, first + i, group) * grouped.scales[group];
      }
    }
  }
}

}  // namespace parley
