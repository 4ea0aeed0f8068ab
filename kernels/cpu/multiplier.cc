#include "kernels/cpu/multiplier.h"

#include <algorithm>
#include <limits>

#include "common/status.h"

namespace parley::cpu {
namespace {

// Enough rows to hide the reading of a panel, and few enough to stay in the cache beside it.
constexpr int kTaskRows = 48;

// A smaller task costs more to hand over than to run.
constexpr size_t kMinTaskBytes = size_t{16} << 10;

bool AltersInputs(const PackedWeights& weights) {
  return weights.rounding.type != InputRounding::Type::kNone || !weights.input_order.empty();
}

void Round(const Isa& isa, const InputRounding& rounding, const float* x, int n, float* out) {
  const bool fp8 = rounding.type == InputRounding::Type::kFp8;
  float scale = rounding.scale
                    ? *rounding.scale
                    : std::min(isa.largest_magnitude(x, n), rounding.limit) / (fp8 ? kFp8Max : 127);
  scale = std::max(scale, std::numeric_limits<float>::min());  // For a row of zeros.
  if (fp8) {
    isa.round_to_fp8(x, n, scale, out);
  } else {
    isa.round_to_int8(x, n, scale, rounding.zero, out);
  }
}

}  // namespace

absl::Status Multiplier::Reserve(int max_rows, int max_inputs, int64_t& reserved_bytes) {
  RETURN_IF_ERROR(normed_.Reserve(max_rows, max_inputs, reserved_bytes));
  RETURN_IF_ERROR(altered_.Reserve(max_rows, max_inputs, reserved_bytes));
  RETURN_IF_ERROR(low_rank_.Reserve(max_rows, kMaxAdapterRank, reserved_bytes));
  RETURN_IF_ERROR(pairs_.Reserve(max_rows, max_inputs / 2, reserved_bytes));
  outliers_.resize(max_rows);
  const int blocks = CeilDiv(max_inputs, kBlockInputs);
  RETURN_IF_ERROR(int8_blocks_.Reserve(max_rows, blocks, reserved_bytes));
  return int16_blocks_.Reserve(max_rows, blocks, reserved_bytes);
}

void Multiplier::Run(const Linear& linear, const Rows<float>& input,
                     std::span<const RowSource> sources, const Rows<float>& output,
                     absl::FunctionRef<void(int)> finish) {
  const RowGroup all{&linear, {0, static_cast<int>(sources.size())}};
  Run({&all, 1}, input, sources, output, finish);
}

void Multiplier::Run(std::span<const RowGroup> groups, const Rows<float>& input,
                     std::span<const RowSource> sources, const Rows<float>& output,
                     absl::FunctionRef<void(int)> finish) {
  const int rows = static_cast<int>(sources.size());
  const auto linear_of = [&](int row) -> const Linear& {
    const auto ends_before = [&](const RowGroup& group) {
      return group.rows.first + group.rows.count <= row;
    };
    return *std::partition_point(groups.begin(), groups.end(), ends_before)->linear;
  };
  processor_.ForEachRow(rows, [&](int row) {
    const Linear& linear = linear_of(row);
    Prepare(linear, linear.AdapterFor(sources[row]), input[sources[row].row], row);
  });
  for (const RowGroup& group : groups)
    AddTasks(group.linear->weights, group.rows, static_cast<int>(groups.size()));
  RunTasks(normed_, output);
  for (const RowGroup& group : groups) AddLowRank(group, sources, output);
  processor_.ForEachRow(rows, [&](int row) {
    const Linear& linear = linear_of(row);
    const int outputs = linear.weights.outputs;
    float* y = output[row];
    if (!linear.bias.empty()) processor_.isa.add(linear.bias.data(), 1, outputs, y);
    if (const PackedAdapter* adapter = linear.AdapterFor(sources[row])) {
      if (!adapter->bias.empty()) processor_.isa.add(adapter->bias.data(), 1, outputs, y);
      for (size_t i = 0; i < adapter->scale.size(); ++i) y[i] *= adapter->scale[i];
    }
    finish(row);
  });
}

void Multiplier::Prepare(const Linear& linear, const PackedAdapter* adapter, const float* x,
                         int row) {
  const Isa& isa = processor_.isa;
  const PackedWeights& weights = linear.weights;
  const int n = weights.inputs;
  const bool in_blocks =
      weights.kind == PackedWeights::Kind::kInt4 || weights.kind == PackedWeights::Kind::kBytes;
  if (linear.norm) {
    isa.normalize(adapter != nullptr && adapter->norm ? *adapter->norm : *linear.norm, x,
                  normed_[row]);
    x = normed_[row];
  } else if (adapter != nullptr || !(in_blocks || weights.paired)) {
    std::copy_n(x, n, normed_[row]);
  }
  if (AltersInputs(weights)) {
    float* altered = altered_[row];
    if (const std::optional<float> threshold = weights.rounding.outlier_threshold) {
      SplitOutliers(isa, std::span(x, n), *threshold, outliers_[row], altered);
      x = altered;
    }
    if (weights.input_order.empty()) Round(isa, weights.rounding, x, n, altered);
    for (size_t i = 0; i < weights.input_order.size(); ++i) altered[i] = x[weights.input_order[i]];
    x = altered;
  }
  if (weights.paired) {
    isa.pairs->pair_up(x, n, pairs_[row]);
  } else if (weights.kind == PackedWeights::Kind::kInt4) {
    isa.quantize_int8(x, n, weights.group_size, int8_blocks_[row]);
  } else if (in_blocks) {
    isa.quantize_int16(x, n, weights.group_size, int16_blocks_[row]);
  }
}

void Multiplier::AddTasks(const PackedWeights& weights, RowRange rows, int products) {
  const int row_run = CeilDiv(rows.count, CeilDiv(rows.count, kTaskRows));
  const int min_panels = static_cast<int>(CeilDiv(kMinTaskBytes, weights.panel_bytes * row_run));
  const int shares = CeilDiv(processor_.pool.threads() * kTasksPerThread, products);
  const int panel_run =
      RoundUp(std::max(min_panels, CeilDiv(weights.num_panels, shares)), 4);  // Whole tiles.
  for (int panel = 0; panel < weights.num_panels; panel += panel_run) {
    for (int row = 0; row < rows.count; row += row_run) {
      tasks_.push_back({&weights,
                        {rows.first + row, std::min(row_run, rows.count - row)},
                        panel,
                        std::min(panel_run, weights.num_panels - panel)});
    }
  }
}

void Multiplier::RunTasks(const Rows<float>& input, const Rows<float>& output, bool accumulate) {
  const Isa& isa = processor_.isa;
  processor_.pool.ParallelFor(static_cast<int>(tasks_.size()), [&](int index) {
    const Task& task = tasks_[index];
    const PackedWeights& weights = *task.weights;
    const int step = weights.paired ? 2 : 1;
    const auto product = [&]<typename Input>(const Rows<Input>& inputs) {
      return PanelProduct<Input>{
          .inputs = inputs[task.rows.first],
          .input_stride = inputs.stride(),
          .rows = task.rows.count,
          .depth = weights.inputs / step,
          .panels = weights.panel(task.first_panel),
          .panel_bytes = weights.panel_bytes,
          .num_panels = task.num_panels,
          .outputs = output[task.rows.first] + task.first_panel * kPanelWidth,
          .output_stride = output.stride(),
          .accumulate = accumulate,
          .group_size = weights.group_size / step,
          .table = &weights.table};
    };
    const Rows<float>& floats = AltersInputs(weights) ? altered_ : input;
    switch (weights.kind) {
      case PackedWeights::Kind::kBf16:
        return weights.paired ? isa.pairs->multiply_bf16(product(pairs_))
                              : isa.multiply_bf16(product(floats));
      case PackedWeights::Kind::kFp8:
        return weights.paired ? isa.pairs->multiply_fp8(product(pairs_))
                              : isa.multiply_fp8(product(floats));
      case PackedWeights::Kind::kBytes:
        isa.multiply_bytes(product(int16_blocks_));
        if (weights.rounding.outlier_threshold) AddOutliersOf(task, output);
        return;
      case PackedWeights::Kind::kTable:
        return isa.multiply_table(product(floats));
      case PackedWeights::Kind::kInt4:
        return isa.multiply_int4(product(int8_blocks_));
    }
  });
  tasks_.clear();
}

void Multiplier::AddOutliersOf(const Task& task, const Rows<float>& output) const {
  for (int panel = task.first_panel; panel < task.first_panel + task.num_panels; ++panel) {
    for (int row = task.rows.first; row < task.rows.first + task.rows.count; ++row) {
      if (outliers_[row].empty()) continue;
      AddOutliers(outliers_[row], task.weights->panel(panel), output[row] + panel * kPanelWidth);
    }
  }
}

// Two thin products for each run of rows that share an adapter.
void Multiplier::AddLowRank(const RowGroup& group, std::span<const RowSource> sources,
                            const Rows<float>& output) {
  const int last = group.rows.first + group.rows.count;
  for (int first = group.rows.first, end = first; first < last; first = end) {
    while (end < last && sources[end].adapter == sources[first].adapter) ++end;
    const PackedAdapter* adapter = group.linear->AdapterFor(sources[first]);
    if (adapter == nullptr || adapter->down.outputs == 0) continue;
    AddTasks(adapter->down, {first, end - first});
    RunTasks(normed_, low_rank_);
    AddTasks(adapter->up, {first, end - first});
    RunTasks(low_rank_, output, /*accumulate=*/true);
  }
}

}  // namespace parley::cpu
