#include "tests/model/planted_faults.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "absl/strings/str_format.h"
#include "worker/checkpoint/module.h"
#include "worker/checkpoint/weight_storage.h"
#include "worker/model/config.h"
#include "worker/model/round_to_nearest.h"

namespace parley {
namespace {

std::string LayerName(int layer) { return absl::StrFormat("model.layers.%d.", layer); }

void ShiftZeros(OwnedTensor& tensor) {
  for (int8_t& zero : tensor.As<int8_t>()) zero = std::min(zero + 1, 7);
}

void DropScales(OwnedTensor& tensor) {
  for (float& scale : tensor.As<float>()) scale = 1;
}

void TransposeScales(OwnedTensor& tensor) {
  const std::span<float> scales = tensor.As<float>();
  const std::vector<float> original(scales.begin(), scales.end());
  for (size_t i = 0; i < scales.size(); ++i) {
    scales[i] = original[i % tensor.shape[0] * tensor.shape[1] + i / tensor.shape[0]];
  }
}

void UntransposeScales(OwnedTensor& tensor) {
  std::swap(tensor.shape[0], tensor.shape[1]);
  TransposeScales(tensor);
  std::swap(tensor.shape[0], tensor.shape[1]);
}

void SwapNibbles(OwnedTensor& tensor) {
  constexpr uint64_t kLow = 0x0F0F0F0F0F0F0F0F;
  for (uint64_t& word : tensor.As<uint64_t>()) word = (word & kLow) << 4 | (word >> 4 & kLow);
}

}  // namespace

constexpr PlantedFault kShiftedZeros = {"shifted zero points", "weight_zero_point", ShiftZeros};
constexpr PlantedFault kTransposedScales = {"transposed scales", "weight_scale", TransposeScales};
constexpr PlantedFault kUntransposedScales = {"scales transposed back", "weight_scale",
                                              UntransposeScales};
constexpr PlantedFault kSwappedNibbles = {"swapped nibbles", "weight_packed", SwapNibbles};
constexpr PlantedFault kDroppedScales = {"dropped scales", "weight_scale", DropScales};

void PlantedFault::Plant(OwnedTensors& tensors, int first, int end) const {
  for (auto& [tensor_name, tensor] : tensors) {
    for (int layer = first; layer < end; ++layer) {
      if (tensor_name.starts_with(LayerName(layer)) && tensor_name.ends_with(suffix))
        damage(tensor);
    }
  }
}

void PackInt4(ModelCopy& copy) {
  const TensorSet floats = ValueOf(TensorSet::Open(copy.Save()));
  for (const std::string& name : floats.Untaken()) {
    if (!name.ends_with("_proj.weight")) continue;
    const Tensor& tensor = *floats.Find(name);
    Weights weights{static_cast<int>(tensor.shape[0]), static_cast<int>(tensor.shape[1])};
    GroupedWeights& grouped = MakeGrouped(weights, 64);
    std::vector<float> row(weights.inputs);
    for (int n = 0; n < weights.outputs; ++n) {
      ASSERT_TRUE(ToFloats(tensor, int64_t{n} * weights.inputs, row));
      StoreOutput(row, n, weights);
    }
    for (uint8_t& zero : grouped.zeros) zero -= 8;
    const Shape groups = {weights.outputs, weights.inputs / 64};
    copy.tensors.erase(name);
    copy.tensors[name + "_packed"] =
        OwnedTensor::Of(DType::kI32, {weights.outputs, weights.inputs / 8}, grouped.codes);
    copy.tensors[name + "_scale"] = OwnedTensor::Of(DType::kF32, groups, grouped.scales);
    copy.tensors[name + "_zero_point"] = OwnedTensor::Of(DType::kI8, groups, grouped.zeros);
  }
  copy.PatchConfig(R"({"quantization_config": {"quant_method": "compressed-tensors",
      "format": "pack-quantized", "config_groups": {"all": {"weights":
      {"num_bits": 4, "group_size": 64, "symmetric": false}}}}})");
}

void StoreKvScale(OwnedTensors& tensors, float scale) {
  for (int layer = 0; tensors.contains(LayerName(layer) + "input_layernorm.weight"); ++layer) {
    for (const char* name : {"self_attn.k_scale", "self_attn.v_scale"}) {
      tensors[LayerName(layer) + name] = OwnedTensor::Of<float>(DType::kF32, {}, {scale});
    }
  }
}

void WriteRandomLora(const ScratchFolder& folder, const std::filesystem::path& model,
                     float spread) {
  constexpr int kRank = 8;
  const ModelConfig config =
      ValueOf(ReadModelConfig(ValueOf(Settings::Read(model / "config.json"))));
  const int hidden = config.hidden_size;
  const int queries = config.heads.query_heads * config.heads.head_dim;
  const int keys = config.heads.kv_heads * config.heads.head_dim;
  const Module modules[] = {
      {"self_attn.q_proj", queries, hidden},      {"self_attn.k_proj", keys, hidden},
      {"self_attn.v_proj", keys, hidden},         {"self_attn.o_proj", hidden, queries},
      {"mlp.gate_proj", config.mlp_size, hidden}, {"mlp.up_proj", config.mlp_size, hidden},
      {"mlp.down_proj", hidden, config.mlp_size}};
  std::minstd_rand random(hidden);
  const auto matrix = [&](int rows, int columns, float bound) {
    std::vector<float> values(static_cast<size_t>(rows) * columns);
    for (float& value : values) value = bound * (static_cast<float>(random() % 2001) / 1000 - 1);
    return OwnedTensor::Of(DType::kF32, {rows, columns}, values);
  };
  OwnedTensors tensors;
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    for (const Module& module : modules) {
      const std::string stem =
          absl::StrFormat("base_model.model.model.layers.%d.%s.lora_", layer, module.name);
      tensors[stem + "A.weight"] =
          matrix(kRank, module.inputs, std::sqrt(3.0f / static_cast<float>(module.inputs)));
      tensors[stem + "B.weight"] = matrix(module.outputs, kRank, spread);
    }
  }
  folder.Write("adapter_model.safetensors", ToSafetensors(tensors));
  folder.Write("adapter_config.json", R"({"peft_type": "LORA", "target_modules": "all-linear"})");
}

}  // namespace parley
