// What the mixtures of experts, Gemma 3 and Phi-3 have beyond a dense Llama.

#include <algorithm>
#include <cmath>
#include <functional>
#include <regex>

#include "absl/strings/str_format.h"
#include "tests/model/served_model.h"
#include "worker/model/config.h"

namespace parley {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr const char* kFamilies[] = {"gemma3-nested", "phi4-mini", "mixtral", "qwen3-moe"};

std::vector<float> Logprobs(const std::filesystem::path& folder, Device device = Device::kCpu) {
  return ServedModel(device, folder).Logprobs(Reference::Of("mixtral").tokens);
}

double MeanDifference(std::vector<float> a, const std::vector<float>& b) {
  return Reference{.logprobs = std::move(a)}.MeanError(b);
}

void Rename(OwnedTensors& tensors, const std::string& pattern, const std::string& to) {
  OwnedTensors renamed;
  for (const auto& [name, tensor] : tensors)
    renamed[std::regex_replace(name, std::regex(pattern), to)] = tensor;
  tensors = renamed;
}

// Undoes the splitting of fused experts that reading a model does. There are fewer than ten.
void Fuse(OwnedTensors& tensors) {
  const std::regex pattern(R"((.*\.experts\.)(\d)\.(gate|up|down)_proj\.weight(.*))");
  OwnedTensors fused;
  for (const auto& [name, tensor] : tensors) {
    std::smatch match;
    if (!std::regex_match(name, match, pattern)) {
      fused[name] = tensor;
      continue;
    }
    const bool down = match[3] == "down";
    OwnedTensor& whole = fused[match.str(1) + (down ? "down_proj" : "gate_up_proj") + match.str(4)];
    whole = {tensor.type,
             {std::stoi(match[2]) + 1, tensor.shape[0] * (down ? 1 : 2), tensor.shape[1]},
             whole.bytes + tensor.bytes};
  }
  tensors = fused;
}

// Adds a module's quantized tensors, and leaves in `weight` the values that they stand for.
using Quantizer =
    std::function<void(const std::string& module, OwnedTensor& weight, OwnedTensors&)>;

// Scales are powers of two, so that BF16 holds every value, and differ from row to row.
void QuantizeAsGptq(const std::string& module, OwnedTensor& weight, OwnedTensors& tensors) {
  const int64_t outputs = weight.shape[0];
  const int64_t inputs = weight.shape[1];
  std::vector<uint32_t> codes(inputs / 8 * outputs);
  std::vector<uint32_t> zeros(CeilDiv<int64_t>(outputs, 8));
  std::vector<float> scales;
  for (int64_t n = 0; n < outputs; ++n) {
    const float scale = scales.emplace_back(n % 3 == 0 ? 0.125f : 0.0625f);
    const auto zero = static_cast<float>(6 + n % 5);
    zeros[n / 8] |= static_cast<uint32_t>(zero) << n % 8 * 4;
    for (int64_t k = 0; k < inputs; ++k) {
      Bf16& value = weight.As<Bf16>()[n * inputs + k];
      const float code = std::clamp(std::round(ToFloat(value) / scale) + zero, 0.0f, 15.0f);
      codes[k / 8 * outputs + n] |= static_cast<uint32_t>(code) << k % 8 * 4;
      value = ToBf16((code - zero) * scale);
    }
  }
  tensors[module + ".qweight"] = OwnedTensor::Of(DType::kI32, {inputs / 8, outputs}, codes);
  tensors[module + ".qzeros"] = OwnedTensor::Of(DType::kI32, {1, std::ssize(zeros)}, zeros);
  tensors[module + ".scales"] = OwnedTensor::Of(DType::kF32, {1, outputs}, scales);
}

// With a scale for each 8 outputs, or for each output and the input.
Quantizer AsFp8(bool blocks) {
  return [blocks](const std::string& module, OwnedTensor& weight, OwnedTensors& tensors) {
    const size_t scaled = weight.shape.back() * (blocks ? 8 : 1);
    std::vector<Fp8> codes;
    std::vector<float> scales;
    for (Bf16& value : weight.As<Bf16>()) {
      if (codes.size() % scaled == 0) scales.push_back(scales.size() % 3 == 0 ? 0x1p-7f : 0x1p-8f);
      value = ToBf16(ToFloat(codes.emplace_back(ToFp8(ToFloat(value) / scales.back()))) *
                     scales.back());
    }
    tensors[module + ".weight"] = OwnedTensor::Of(DType::kFp8, weight.shape, codes);
    tensors[module + (blocks ? ".weight_scale_inv" : ".weight_scale")] =
        OwnedTensor::Of(DType::kF32, {std::ssize(scales), 1}, scales);
    if (blocks) return;
    const float input_scale = 0.02f + 0.001f * static_cast<float>(tensors.size() % 7);
    tensors[module + ".input_scale"] = OwnedTensor::Of(DType::kF32, {}, std::vector{input_scale});
  };
}

// Between a quantized copy of the model and a float one with the same values.
double QuantizedDifference(Device device, const char* name, const Quantizer& quantize,
                           const std::string& config, const char* modules = "_proj|\\.w\\d") {
  ModelCopy twin(TinyModel(name));
  ModelCopy quantized(TinyModel(name));
  const std::regex pattern(absl::StrFormat("(.*(?:%s))(\\.weight)?", modules));
  for (auto& [tensor_name, tensor] : twin.tensors) {
    if (std::smatch match; std::regex_match(tensor_name, match, pattern)) {
      quantized.tensors.erase(tensor_name);
      quantize(match[1], tensor, quantized.tensors);
    }
  }
  if (std::string_view(name).ends_with("fused")) Fuse(quantized.tensors);
  quantized.PatchConfig(R"({"quantization_config": )" + config + "}");
  return MeanDifference(Logprobs(twin.Save(), device), Logprobs(quantized.Save(), device));
}

constexpr char kGptq[] =
    R"({"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": false, "checkpoint_format": "gptq_v2"})";
constexpr char kBlockFp8[] = R"({"quant_method": "fp8", "weight_block_size": [8, 128]})";
constexpr char kStaticFp8[] = R"({"quant_method": "fp8", "activation_scheme": "static"})";

TEST_P(DeviceTest, QuantizedCheckpointsOfEachFamilyEqualTheirFloatTwins) {
  for (const char* name : kFamilies) {
    EXPECT_LT(QuantizedDifference(GetParam(), name, QuantizeAsGptq, kGptq), 0.05) << name;
    EXPECT_LT(QuantizedDifference(GetParam(), name, AsFp8(true), kBlockFp8), 0.03) << name;
    EXPECT_LT(QuantizedDifference(GetParam(), name, AsFp8(false), kStaticFp8), 0.15) << name;
  }
  EXPECT_LT(QuantizedDifference(GetParam(), "mixtral-fused", AsFp8(true), kBlockFp8), 0.03);
  EXPECT_EQ(QuantizedDifference(GetParam(), "qwen3-moe", QuantizeAsGptq, kGptq, "mlp\\.gate"), 0)
      << "a quantized router";
}

TEST_P(DeviceTest, EachFamilyReachesThePredictionStageInEveryMode) {
  for (const char* name : kFamilies) {
    for (const char* mode : {"none", "int4", "fp8"}) {
      ServedModel served(GetParam(), TinyModel(name), {ValueOf(ParseQuantizationRequest(mode))});
      const QualityReport report = ValueOf(served.Check({}));
      EXPECT_EQ(report.failed_stage, "prediction") << name << " " << mode << ": " << report.failure;
    }
  }
}

TEST_P(DeviceTest, WrongExpertKernelsAreRefused) {
  const auto swap_experts = [](Op& op) {
    if (auto* experts = std::get_if<ExpertsOp>(&op)) std::swap(experts->down[0], experts->down[1]);
  };
  ServedModel served(GetParam(), TinyModel("qwen3-moe"), {}, {swap_experts});
  EXPECT_EQ(ValueOf(served.Check({})).failed_stage, "kernels");
}

TEST(FamiliesTest, ExpertsAreCountedAndQuantized) {
  const ModelCopy copy(TinyModel("mixtral-fused"));
  int64_t parameters = 0;
  for (const auto& [name, tensor] : copy.tensors)
    parameters += tensor.shape.size() > 1 ? std::ssize(tensor.bytes) / 2 : 0;
  int quantized = 0;
  const auto count = [&](Op& op) {
    if (const auto* experts = std::get_if<ExpertsOp>(&op)) {
      for (const auto& down : experts->down)
        quantized += std::holds_alternative<Fp8Weights>(down->data);
    }
  };
  const ServedModel served(Device::kCpu, copy.Save(), {QuantizationRequest::kFp8}, {count});
  EXPECT_EQ(served.model().parameters, parameters);
  EXPECT_EQ(quantized, 4);
}

TEST(FamiliesTest, AnExpertThatIsMissingOrMisshapenIsNamed) {
  ModelCopy separate(TinyModel("mixtral"));
  separate.tensors.erase("model.layers.1.block_sparse_moe.experts.2.w3.weight");
  EXPECT_THAT(LoadError(separate.Save()), HasSubstr("experts.2.w3.weight is missing"));

  ModelCopy fused(TinyModel("mixtral-fused"));
  Fuse(fused.tensors);
  Shape& shape = fused.tensors["model.layers.0.mlp.experts.gate_up_proj"].shape;
  shape = {4, 32, 64};
  EXPECT_THAT(LoadError(fused.Save()), HasSubstr("experts.0.gate_proj.weight is BF16 [16, 64]"));
  shape = {256, 32};
  EXPECT_THAT(LoadError(fused.Save()), HasSubstr("experts.gate_up_proj is [256, 32], but fused"));
  shape = {4, 64, 32};
  fused.PatchConfig(R"({"num_local_experts": 3})");
  EXPECT_THAT(LoadError(fused.Save()), AllOf(HasSubstr("mlp.gate.weight"), HasSubstr("[3, 32]")));
}

TEST(FamiliesTest, Gemma3IsReadUnderEitherNesting) {
  ModelCopy copy(TinyModel("gemma3-nested"));
  copy.tensors["language_model.lm_head.weight"] =
      copy.tensors["language_model.model.embed_tokens.weight"];
  const std::vector<float> expected = Logprobs(TinyModel("gemma3-nested"));
  EXPECT_EQ(Logprobs(copy.Save()), expected);
  Rename(copy.tensors, "^language_model.model", "model.language_model");
  Rename(copy.tensors, "^language_model.lm_head", "lm_head");
  Rename(copy.tensors, "^(vision_tower|multi_modal)", "model.$1");
  copy.PatchConfig(R"({"eos_token_id": null, "text_config": {"eos_token_id": [1, 6]}})");
  EXPECT_EQ(Logprobs(copy.Save()), expected);
  EXPECT_THAT(ServedModel(Device::kCpu, copy.path()).model().end_tokens,
              testing::ElementsAre(1, 6));
}

TEST(FamiliesTest, Gemma3FillsInWhatItsConfigLeavesOut) {
  const ModelConfig config = ValueOf(ReadModelConfig(ValueOf(Settings::Parse(
      R"({"model_type": "gemma3", "text_config": {"hidden_size": 2560, "intermediate_size": 10240,
          "num_hidden_layers": 34, "sliding_window": 1024,
          "rope_scaling": {"rope_type": "linear", "factor": 8.0}}})",
      "config.json"))));
  EXPECT_THAT(config.heads, testing::FieldsAre(8, 4, 256));
  EXPECT_EQ(config.vocab_size, 262208);
  EXPECT_EQ(config.max_context, 131072);
  EXPECT_TRUE(config.tied_head);
  for (int i = 0; i < 34; ++i) {
    const bool global = i % 6 == 5;
    EXPECT_EQ(config.layers[i].window, global ? 0 : 1024);
    EXPECT_EQ(config.layers[i].attention_scale, 0.0625f);
    EXPECT_FLOAT_EQ(config.layers[i].rope->frequencies[64], global ? 0.001f / 8 : 0.01f);
  }
}

TEST(FamiliesTest, TheAskedContextPicksLongRopeFactors) {
  const auto load = [](int max_context) {
    return ServedModel(Device::kCpu, TinyModel("phi4-mini"), {.max_context = max_context}).model();
  };
  EXPECT_EQ(load(0).max_context, 256);
  EXPECT_EQ(load(0).extended_context, 1024);
  EXPECT_EQ(load(256).Fingerprint(), load(0).Fingerprint());
  EXPECT_EQ(load(257).max_context, 1024);
  EXPECT_NE(load(257).Fingerprint(), load(0).Fingerprint());
  EXPECT_EQ(load(257).Fingerprint(), load(1024).Fingerprint());

  const ModelCopy old_name(TinyModel("phi4-mini"));
  old_name.PatchConfig(R"({"rope_scaling": {"type": "su"}})");
  EXPECT_EQ(Logprobs(old_name.Save()), Logprobs(TinyModel("phi4-mini")));
}

TEST(FamiliesTest, WhatCannotBeHonouredIsRefusedByName) {
  const std::array<const char*, 3> cases[] = {
      {"gemma3", R"({"model_type": "gemma2"})", R"(model_type is "gemma2")"},
      {"gemma3", R"({"architectures": ["Gemma3TextModel"]})", "Gemma3TextModel"},
      {"gemma3", R"({"use_bidirectional_attention": true})", "use_bidirectional_attention"},
      {"gemma3", R"({"hidden_activation": "mish"})", "hidden_activation"},
      {"gemma3", R"({"num_key_value_heads": null})", "num_key_value_heads is 4"},
      {"gemma3-nested", R"({"text_config": null})", "text_config is missing"},
      {"gemma3-nested", R"({"text_config": {"attn_logit_softcapping": 50}})",
       "text_config.attn_logit_softcapping"},
      {"phi4-mini", R"({"rope_scaling": {"long_factor": [1, 2]}})",
       "long_factor is [1,2]: it must hold 12"},
      {"phi4-mini", R"({"rope_scaling": {"long_mscale": 1.2}})", "long_mscale"},
      {"phi4-mini", R"({"partial_rotary_factor": 0.1})", "partial_rotary_factor"},
      {"mixtral", R"({"num_experts_per_tok": 5})", "num_experts_per_tok is 5"},
      {"mixtral", R"({"num_local_experts": 1000000})", "num_local_experts"},
      {"qwen3-moe", R"({"shared_expert_intermediate_size": 64})",
       "shared_expert_intermediate_size"},
      {"qwen3-moe", R"({"mlp_only_layers": [2]})", "mlp_only_layers[0] is 2"},
      {"qwen3-moe", R"({"rope_scaling": {"mrope_section": [4, 6, 6]}})", "mrope_section"},
      {"qwen3-moe", R"({"per_layer_config": {"1": {"head_dim": 64}}})", "per_layer_config"}};
  for (const auto& [name, patch, message] : cases) {
    const ModelCopy copy(TinyModel(name));
    copy.PatchConfig(patch);
    EXPECT_THAT(LoadError(copy.Save()), HasSubstr(message));
  }
}

}  // namespace
}  // namespace parley
