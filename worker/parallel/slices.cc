#include "worker/parallel/slices.h"

#include <algorithm>
#include <numeric>

namespace parley {
namespace {

using Indices = std::span<const int32_t>;

// These name every field, so that a new one cannot be left out unnoticed.

DenseWeights CutOutputs(const DenseWeights& dense, int inputs, Indices rows) {
  const auto& [values] = dense;
  return {TakeRows(values, inputs, rows)};
}

GroupedWeights CutOutputs(const GroupedWeights& grouped, int inputs, Indices rows) {
  const auto& [code, group_size, codes, scales, zeros, table, input_order] = grouped;
  const int groups = CeilDiv(inputs, group_size);
  return {code,
          group_size,
          TakeRows(codes, inputs * grouped.code_bits() / 8, rows),
          TakeRows(scales, groups, rows),
          TakeRows(zeros, groups, rows),
          table,
          input_order};
}

// Other values and scales, whose inputs are rounded alike.
Fp8Weights With(const Fp8Weights& fp8, std::vector<Fp8> values, std::vector<float> scales) {
  const auto& [old_values, old_scales, input_scale, input_limit] = fp8;
  return {std::move(values), std::move(scales), input_scale, input_limit};
}

Int8Weights With(const Int8Weights& int8, std::vector<int8_t> values, std::vector<float> scales) {
  const auto& [old_values, old_scales, input_scale, input_zero, outlier_threshold] = int8;
  return {std::move(values), std::move(scales), input_scale, input_zero, outlier_threshold};
}

// FP8 or INT8.
template <typename ScaledBytes>
ScaledBytes CutOutputs(const ScaledBytes& bytes, int inputs, Indices rows) {
  return With(bytes, TakeRows(bytes.values, inputs, rows), TakeRows(bytes.scales, 1, rows));
}

Weights CutInputs(const DenseWeights& dense, const Weights& whole, Indices inputs) {
  const int width = RoundUp(static_cast<int>(inputs.size()), 8);
  return {whole.outputs, width,
          DenseWeights{TakeColumns(dense.values, whole.inputs, inputs, width)}};
}

template <typename ScaledBytes>
Weights CutInputs(const ScaledBytes& bytes, const Weights& whole, Indices inputs) {
  const int width = RoundUp(static_cast<int>(inputs.size()), 8);
  return {whole.outputs, width,
          With(bytes, TakeColumns(bytes.values, whole.inputs, inputs, width), bytes.scales)};
}

// The columns that are taken from one group.
struct GroupPart {
  int32_t group = 0;
  std::vector<int32_t> columns;
};

// The largest size among those that need the least padding. A part may fill several new groups.
int NewGroupSize(std::span<const GroupPart> parts, int old_size) {
  if (parts.size() == 1) return RoundUp(static_cast<int>(parts[0].columns.size()), 128);
  const auto padded = [&](int size) {
    size_t columns = 0;
    for (const GroupPart& part : parts.first(parts.size() - 1)) {
      columns += RoundUp<size_t>(part.columns.size(), size);
    }
    return columns;
  };
  int best = old_size;
  for (const int size : {128, 64, 32}) {
    if (padded(size) < padded(best)) best = size;
  }
  return best;
}

std::vector<uint8_t> TakeNibbles(const std::vector<uint8_t>& codes, int inputs, Indices columns) {
  const auto bytes = static_cast<int>(columns.size() / 2);
  std::vector<int32_t> low(bytes);
  std::vector<int32_t> high(bytes);
  bool whole_bytes = true;
  for (int i = 0; i < bytes; ++i) {
    low[i] = columns[2 * i] / 2;
    high[i] = columns[2 * i + 1] / 2;
    whole_bytes =
        whole_bytes && columns[2 * i] % 2 == 0 && columns[2 * i + 1] == columns[2 * i] + 1;
  }
  std::vector<uint8_t> taken = TakeColumns(codes, inputs / 2, low, bytes);
  if (whole_bytes) return taken;
  const std::vector<uint8_t> second = TakeColumns(codes, inputs / 2, high, bytes);
  ForEachRange(std::ssize(taken), int64_t{64} * bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += bytes) {
      for (int i = 0; i < bytes; ++i) {
        taken[row + i] = (taken[row + i] >> columns[2 * i] % 2 * 4 & 0xF) |
                         second[row + i] >> columns[2 * i + 1] % 2 * 4 << 4;
      }
    }
  });
  return taken;
}

Weights CutInputs(const GroupedWeights& grouped, const Weights& whole, Indices inputs) {
  const auto count = static_cast<int>(inputs.size());
  std::vector<int32_t> new_input(whole.inputs, -1);
  for (int i = 0; i < count; ++i) new_input[inputs[i]] = i;
  const auto new_input_of = [&](int32_t column) {
    return new_input[grouped.input_order.empty() ? column : grouped.input_order[column]];
  };
  std::vector<GroupPart> parts;
  for (int32_t column = 0; column < whole.inputs; ++column) {
    if (new_input_of(column) < 0) continue;
    const int32_t group = column / grouped.group_size;
    if (parts.empty() || parts.back().group != group) parts.push_back({group});
    parts.back().columns.push_back(column);
  }

  GroupedWeights cut = {.code = grouped.code,
                        .group_size = NewGroupSize(parts, grouped.group_size),
                        .table = grouped.table};
  std::vector<int32_t> columns;
  std::vector<int32_t> groups;
  int32_t next_padding = count;
  for (const GroupPart& part : parts) {
    for (const int32_t column : part.columns) {
      columns.push_back(column);
      cut.input_order.push_back(new_input_of(column));
    }
    // Padded layers need an input buffer for each width, so their widths are kept few.
    const int last_multiple = next_padding > count ? 128 : 8;
    while (columns.size() % (&part == &parts.back() ? last_multiple : cut.group_size) != 0) {
      columns.push_back(columns.back());  // Any code will do, since its input is zero.
      cut.input_order.push_back(next_padding++);
    }
    groups.resize(CeilDiv<size_t>(columns.size(), cut.group_size), part.group);
  }
  if (std::ranges::is_sorted(cut.input_order)) cut.input_order.clear();

  const auto width = static_cast<int>(columns.size());
  cut.codes = grouped.code_bits() == 4 ? TakeNibbles(grouped.codes, whole.inputs, columns)
                                       : TakeColumns(grouped.codes, whole.inputs, columns, width);
  const int old_groups = CeilDiv(whole.inputs, grouped.group_size);
  cut.scales = TakeColumns(grouped.scales, old_groups, groups, std::ssize(groups));
  cut.zeros = TakeColumns(grouped.zeros, old_groups, groups, std::ssize(groups));
  return {whole.outputs, width, std::move(cut)};
}

}  // namespace

Weights TakeOutputs(const Weights& weights, Indices outputs) {
  return std::visit(
      [&](const auto& kind) {
        return Weights{static_cast<int>(outputs.size()), weights.inputs,
                       CutOutputs(kind, weights.inputs, outputs)};
      },
      weights.data);
}

Weights TakeInputs(const Weights& weights, Indices inputs) {
  return std::visit([&](const auto& kind) { return CutInputs(kind, weights, inputs); },
                    weights.data);
}

}  // namespace parley
