#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/packed_weights.h"

// LLM.int8's 16-bit part, which goes around the 8-bit product.
namespace parley::cpu {

struct Outlier {
  int input = 0;
  float value = 0;  // Rounded to BF16.
};

// Lists the values of `x` whose magnitude is at least `threshold`. `rest` is `x` with 0 for those.
void SplitOutliers(const Isa& isa, std::span<const float> x, float threshold,
                   std::vector<Outlier>& outliers, float* rest);

// y[i] += outliers · the weights of the panel's output i. Only for packed Int8Weights.
void AddOutliers(std::span<const Outlier> outliers, const std::byte* panel, float* y);

}  // namespace parley::cpu
