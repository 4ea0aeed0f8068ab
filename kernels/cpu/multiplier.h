#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cpu/mapping.h"
#include "kernels/cpu/outliers.h"
#include "kernels/cpu/packed_weights.h"
#include "kernels/cpu/processor.h"

namespace parley::cpu {

struct RowSource {
  int row = 0;
  int32_t adapter = -1;
};

// A LinearOp without its input and its destination.
struct Linear {
  std::optional<Norm> norm;
  PackedWeights weights;
  std::vector<float> bias;
  std::vector<PackedAdapter> adapters;

  const PackedAdapter* AdapterFor(const RowSource& source) const {
    return source.adapter >= 0 && source.adapter < std::ssize(adapters) ? &adapters[source.adapter]
                                                                        : nullptr;
  }
};

struct RowRange {
  int first = 0;
  int count = 0;
};

struct RowGroup {
  const Linear* linear = nullptr;
  RowRange rows;
};

// Normalizes and rounds activations as their weights need, and shares out the products.
class Multiplier {
 public:
  explicit Multiplier(Processor& processor) : processor_(processor) {}

  absl::Status Reserve(int max_rows, int max_inputs, int64_t& reserved_bytes);

  // Computes output[i] from input[sources[i].row], and calls finish(i) while it is in the cache.
  void Run(const Linear& linear, const Rows<float>& input, std::span<const RowSource> sources,
           const Rows<float>& output, absl::FunctionRef<void(int row)> finish);

  // The same with a Linear for each run of rows. The groups cover the sources in order.
  void Run(std::span<const RowGroup> groups, const Rows<float>& input,
           std::span<const RowSource> sources, const Rows<float>& output,
           absl::FunctionRef<void(int row)> finish);

 private:
  // A thread's share of a product.
  struct Task {
    const PackedWeights* weights = nullptr;
    RowRange rows;
    int first_panel = 0;
    int num_panels = 0;
  };

  void Prepare(const Linear& linear, const PackedAdapter* adapter, const float* x, int row);
  void AddLowRank(const RowGroup& group, std::span<const RowSource> sources,
                  const Rows<float>& output);
  // `products` is the number that will run together.
  void AddTasks(const PackedWeights& weights, RowRange rows, int products = 1);
  // Runs and forgets the tasks. `input` serves weights that take their inputs as they are.
  void RunTasks(const Rows<float>& input, const Rows<float>& output, bool accumulate = false);
  void AddOutliersOf(const Task& task, const Rows<float>& output) const;

  Processor& processor_;
  Rows<float> normed_;
  Rows<float> altered_;  // Rounded or reordered, for the weights that ask for it.
  Rows<float> pairs_;
  Rows<Int8Block> int8_blocks_;
  Rows<Int16Block> int16_blocks_;
  Rows<float> low_rank_;
  std::vector<std::vector<Outlier>> outliers_;  // By row.
  std::vector<Task> tasks_;
};

}  // namespace parley::cpu
