#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace parley {

struct Span {
  int size() const { return end - first; }
  // Grown to multiples of `unit`, but not past `total`.
  Span Aligned(int unit, int total) const {
    return {first / unit * unit, std::min(total, (end + unit - 1) / unit * unit)};
  }

  int first = 0;
  int end = 0;
};

// The part of a matrix that a rank needs.
struct Window {
  static constexpr int kAlignment = 32;  // Whole words, in every packing.

  std::vector<Span> outputs;  // In order, and apart.
  Span inputs;
};

// A linear layer or a table of a checkpoint, and the shape that the config gives it.
struct Module {
  Window whole() const { return {{{0, outputs}}, {0, inputs}}; }
  // A reader may leave any values outside it, and had better not touch their bytes.
  Window window() const { return windows.empty() ? whole() : windows[rank]; }

  std::string name;  // Its tensors are NAME.weight, NAME.bias and so on.
  int outputs = 0;
  int inputs = 0;
  bool transposed = false;      // A float weight is stored as [inputs, outputs].
  std::vector<Window> windows;  // For each rank, or empty. They differ along one axis only.
  int rank = 0;
};

}  // namespace parley
