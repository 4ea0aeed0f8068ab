#pragma once

#include <span>

#include "kernels/weights.h"

namespace parley {

// Writes one output's weight for each input, with any input_order undone.
void Dequantize(const Weights& weights, int output, std::span<float> values);

// One weight, by its column among the codes.
float GroupedWeight(const GroupedWeights& grouped, int inputs, int output, int column);

}  // namespace parley
