#pragma once

#include "kernels/weights.h"

// Each of these makes `weights`, whose outputs and inputs are set, hold one kind with arrays of
// the right sizes. The arrays' memory is reused where it can be, and their contents are arbitrary.
namespace parley {

DenseWeights& MakeDense(Weights& weights);
GroupedWeights& MakeGrouped(Weights& weights, int group_size,
                            GroupedWeights::Code code = GroupedWeights::Code::kUint4);
Fp8Weights& MakeFp8(Weights& weights);
Int8Weights& MakeInt8(Weights& weights);

inline constexpr float kUsualOutlierThreshold = 6;  // LLM.int8's, and bitsandbytes' default.

}  // namespace parley
