#pragma once

#include <optional>
#include <string>

#include "kernels/weights.h"
#include "worker/checkpoint/module.h"
#include "worker/checkpoint/settings.h"
#include "worker/checkpoint/tensor_set.h"

// What the formats share that store a byte for each weight, as NAME.weight [outputs, inputs].
namespace parley {

bool HasWeightOfType(const TensorSet& tensors, const std::string& module, DType type);

// Takes a single positive number.
absl::StatusOr<float> TakeScale(TensorSet& tensors, const std::string& name);

// W8A8, with NAME.weight_scale for the tensor or each output, and NAME.input_scale if static.
absl::StatusOr<Fp8Weights*> ReadFp8(TensorSet& tensors, const Module& module, bool static_inputs,
                                    Weights& weights);
absl::StatusOr<Int8Weights*> ReadInt8(TensorSet& tensors, const Module& module, bool static_inputs,
                                      Weights& weights);

// Fills the values alone.
absl::StatusOr<Int8Weights*> ReadInt8Values(TensorSet& tensors, const Module& module,
                                            Weights& weights);

struct BlockShape {
  int outputs = 0;
  int inputs = 0;
};

// From a pair of numbers, if the setting is there.
std::optional<BlockShape> ReadBlockShape(const Settings& pair);

// FP8 or INT8 weights for 16-bit activations. The tensor `scales_name` has a scale for each block.
absl::Status ReadByteBlocks(TensorSet& tensors, const Module& module, DType type,
                            const std::string& scales_name, BlockShape block, Weights& weights);

}  // namespace parley
