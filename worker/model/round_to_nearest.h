#pragma once

#include <span>

#include "kernels/weights.h"

// Quantization that needs no calibration text, one output's weights at a time.
namespace parley {

// The 8-bit kinds round their inputs too, by token.
enum class TargetKind { kBf16, kInt4, kInt8, kLlmInt8, kFp8 };

// 128, or the largest smaller size that divides `inputs`.
int Int4GroupSize(int inputs);

// Gives `weights`, whose outputs and inputs are set, the arrays of that kind.
void PrepareTarget(TargetKind kind, Weights& weights);

// Rounds finite `values` into one output of prepared weights. Threads may store different outputs
// at once.
void StoreOutput(std::span<const float> values, int output, Weights& weights);

}  // namespace parley
