#include "worker/quantize/stored_form.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/match.h"
#include "worker/checkpoint/parallel.h"
#include "worker/checkpoint/tensor_set.h"
#include "worker/checkpoint/weight_storage.h"

namespace parley {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kOutputsPerTask = 32;

template <typename T>
Tensor OwningTensor(std::string name, DType type, Shape shape, std::vector<T> values) {
  const auto owner = std::make_shared<const std::vector<T>>(std::move(values));
  return {std::move(name), type, std::move(shape), std::as_bytes(std::span(*owner)), owner};
}

// One module's outputs among those of its product.
struct Part {
  const Module& module;
  int64_t first;
  std::shared_ptr<const Weights> weights;

  template <typename T>
  std::span<const T> Of(const std::vector<T>& whole) const {
    const int64_t each = std::ssize(whole) / weights->outputs;
    return std::span(whole).subspan(first * each, module.outputs * each);
  }

  template <typename T>
  Tensor Bytes(DType type, const std::vector<T>& whole) const {
    return {module.name + ".weight", type, Shape{module.outputs, module.inputs},
            std::as_bytes(Of(whole)), weights};
  }
};

// For a positive value that FP16 holds exactly.
uint16_t Fp16Bits(float value) { return std::bit_cast<uint32_t>(value * 0x1p-112f) >> 13; }

// [inputs * bits / 32, outputs], with the inputs in their own order.
std::vector<uint32_t> PackCodes(const Part& part, const GroupedWeights& grouped,
                                const std::vector<int32_t>& column_of_input) {
  const int bits = grouped.code_bits();
  const int64_t outputs = part.module.outputs;
  const int64_t words = part.module.inputs * bits / 32;
  const uint8_t* codes = part.Of(grouped.codes).data();
  const auto word_of = [&](const uint8_t* row, int64_t index) {
    uint32_t word = 0;
    if (grouped.input_order.empty()) {
      std::memcpy(&word, row + 4 * index, sizeof(word));
      return word;
    }
    for (int i = 0; i < 32 / bits; ++i) {
      const int bit = column_of_input[index * (32 / bits) + i] * bits;
      word |= (row[bit / 8] >> bit % 8 & ((1U << bits) - 1)) << i * bits;
    }
    return word;
  };
  std::vector<uint32_t> packed;
  ResizeForOverwrite(packed, words * outputs);
  ForEachRange(outputs, kOutputsPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t index = 0; index < words; ++index) {
      for (int64_t n = begin; n < end; ++n) {
        packed[index * outputs + n] = word_of(codes + n * words * 4, index);
      }
    }
  });
  return packed;
}

// Version 1 stores each zero point less one, which only symmetric grids survive in every reader.
void AddGptq(const Part& part, bool version_1, std::vector<Tensor>& tensors) {
  const auto& grouped = std::get<GroupedWeights>(part.weights->data);
  const std::string& name = part.module.name;
  const int bits = grouped.code_bits();
  const int64_t inputs = part.module.inputs;
  const int64_t outputs = part.module.outputs;
  const int64_t groups = CeilDiv<int64_t>(inputs, grouped.group_size);

  std::vector<int32_t> columns(inputs);
  std::iota(columns.begin(), columns.end(), 0);
  for (int i = 0; i < std::ssize(grouped.input_order); ++i) columns[grouped.input_order[i]] = i;
  tensors.push_back(OwningTensor(name + ".qweight", DType::kI32, {inputs * bits / 32, outputs},
                                 PackCodes(part, grouped, columns)));
  for (int32_t& column : columns) column /= grouped.group_size;
  tensors.push_back(OwningTensor(name + ".g_idx", DType::kI32, {inputs}, std::move(columns)));

  const std::span<const float> own_scales = part.Of(grouped.scales);
  const std::span<const uint8_t> own_zeros = part.Of(grouped.zeros);
  std::vector<uint16_t> scales(groups * outputs);
  std::vector<uint32_t> zeros(groups * outputs * bits / 32);
  for (int64_t i = 0; i < groups * outputs; ++i) {
    const int64_t from = i % outputs * groups + i / outputs;
    scales[i] = Fp16Bits(own_scales[from]);
    zeros[i * bits / 32] |= (own_zeros[from] - (version_1 ? 1U : 0U)) << i * bits % 32;
  }
  tensors.push_back(
      OwningTensor(name + ".scales", DType::kF16, {groups, outputs}, std::move(scales)));
  tensors.push_back(
      OwningTensor(name + ".qzeros", DType::kI32, {groups, outputs * bits / 32}, std::move(zeros)));
}

void AddLlmInt8(const Part& part, std::vector<Tensor>& tensors) {
  const auto& int8 = std::get<Int8Weights>(part.weights->data);
  const std::string& name = part.module.name;
  std::vector<float> ranges;
  for (const float scale : part.Of(int8.scales)) ranges.push_back(scale * 127);
  tensors.push_back(part.Bytes(DType::kI8, int8.values));
  tensors.push_back(OwningTensor(name + ".SCB", DType::kF32, {part.module.outputs}, ranges));
  tensors.push_back(OwningTensor(name + ".weight_format", DType::kU8, {}, std::vector<uint8_t>{0}));
}

template <typename Kind>
void AddScaledBytes(const Part& part, DType type, std::vector<Tensor>& tensors) {
  const auto& kind = std::get<Kind>(part.weights->data);
  const std::string& name = part.module.name;
  const std::span<const float> scales = part.Of(kind.scales);
  tensors.push_back(part.Bytes(type, kind.values));
  tensors.push_back({name + ".weight_scale", DType::kF32, Shape{part.module.outputs, 1},
                     std::as_bytes(scales), part.weights});
  if (!kind.input_scale) return;
  tensors.push_back(
      OwningTensor(name + ".input_scale", DType::kF32, {1}, std::vector{*kind.input_scale}));
}

// transformers renames the modules of Gemma 3's vision tower, so only a pattern finds them.
std::vector<std::string> WithVisionTower(std::vector<std::string> modules, const char* pattern) {
  const auto in_tower = [](const std::string& name) {
    return absl::StrContains(name, "vision_tower.");
  };
  if (std::ranges::any_of(modules, in_tower)) modules.emplace_back(pattern);
  return modules;
}

Json GptqSettings(const GptqOptions& options) {
  return {{"quant_method", "gptq"},
          {"bits", options.bits},
          {"group_size", options.group_size},
          {"sym", options.symmetric},
          {"desc_act", options.act_order == ActOrder::kGroups},
          {"lm_head", false},
          {"checkpoint_format", options.symmetric ? "gptq" : "gptq_v2"},
          {"pack_dtype", "int32"},
          {"meta", {{"quantizer", Json::array({"parley:" PARLEY_VERSION})}}}};
}

Json EightBitScheme(const char* type, const char* strategy, bool dynamic) {
  return {{"num_bits", 8},
          {"type", type},
          {"symmetric", true},
          {"strategy", strategy},
          {"dynamic", dynamic}};
}

Json CompressedTensorsSettings(const Recipe& recipe, const std::vector<std::string>& ignored,
                               std::span<const Module> flattened) {
  const bool fp8 = recipe.method == Method::kFp8;
  const char* type = fp8 ? "float" : "int";
  const char* format = fp8 ? "float-quantized" : "int-quantized";
  const Json group = {
      {"targets", Json::array({"Linear"})},
      {"weights", EightBitScheme(type, "channel", false)},
      {"input_activations", recipe.static_inputs ? EightBitScheme(type, "tensor", false)
                                                 : EightBitScheme(type, "token", true)},
      {"format", format}};
  Json groups = {{"group_0", group}};
  // There, compressed-tensors' "token" takes one scale for the whole matrix, which costs INT8 much
  // and FP8 nothing. One group as wide as a row is a scale for each token.
  for (const Module& module : fp8 || recipe.static_inputs ? flattened.first(0) : flattened) {
    Json own = group;
    own["targets"] = Json::array({"re:.*" + module.name + "$"});
    own["input_activations"] = EightBitScheme(type, "group", true);
    own["input_activations"]["group_size"] = module.inputs;
    const std::string name = "group_" + std::to_string(groups.size());
    groups[name] = std::move(own);
  }
  return {
      {"quant_method", "compressed-tensors"},
      {"format", format},
      {"quantization_status", "compressed"},
      {"config_groups", groups},
      {"ignore", WithVisionTower(ignored, "re:.*vision_tower.*")},
      {"kv_cache_scheme", recipe.kv_scales ? EightBitScheme("float", "tensor", false) : Json()}};
}

}  // namespace

std::vector<Tensor> StoredTensors(const QuantizedLayer& layer, const Recipe& recipe) {
  std::vector<Tensor> tensors;
  for (const Product& product : layer.products) {
    int64_t first = 0;
    for (const Module& module : product.parts) {
      const Part part{module, first, product.quantized};
      first += module.outputs;
      switch (recipe.method) {
        case Method::kGptq:
          AddGptq(part, recipe.gptq.symmetric, tensors);
          break;
        case Method::kSmoothQuant:
          AddScaledBytes<Int8Weights>(part, DType::kI8, tensors);
          break;
        case Method::kFp8:
          AddScaledBytes<Fp8Weights>(part, DType::kFp8, tensors);
          break;
        case Method::kLlmInt8:
          AddLlmInt8(part, tensors);
          break;
      }
    }
  }
  for (const auto& [name, values] : layer.vectors) {
    tensors.push_back(OwningTensor(name, DType::kF32, {std::ssize(values)}, values));
  }
  return tensors;
}

Json StoredSettings(const Recipe& recipe, const std::vector<std::string>& float_modules,
                    std::span<const Module> flattened) {
  if (recipe.method == Method::kGptq) return GptqSettings(recipe.gptq);
  if (recipe.quantizes_inputs()) return CompressedTensorsSettings(recipe, float_modules, flattened);
  return {{"quant_method", "bitsandbytes"},
          {"load_in_8bit", true},
          {"load_in_4bit", false},
          {"llm_int8_threshold", kUsualOutlierThreshold},
          {"llm_int8_has_fp16_weight", false},
          {"llm_int8_skip_modules", WithVisionTower(float_modules, ".*vision_tower")}};
}

}  // namespace parley
