#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "worker/checkpoint/tensor.h"
#include "worker/quantize/layer_quantizer.h"
#include "worker/quantize/recipe.h"

// How each method's results are stored: as GPTQ, bitsandbytes or compressed-tensors does.
namespace parley {

std::vector<Tensor> StoredTensors(const QuantizedLayer& layer, const Recipe& recipe);

// config.json's quantization_config. `float_modules` are the linears that stay as they were.
// `flattened` has the last names of those that transformers gives a batch as one matrix of tokens.
nlohmann::ordered_json StoredSettings(const Recipe& recipe,
                                      const std::vector<std::string>& float_modules,
                                      std::span<const Module> flattened);

}  // namespace parley
