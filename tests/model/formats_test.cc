#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "tests/model/served_model.h"
#include "worker/checkpoint/settings.h"

namespace parley {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

constexpr char kFormats[] = "tests/fixtures/formats";
constexpr char kQuery[] = "model.layers.0.self_attn.q_proj";

std::filesystem::path Format(const std::string& name) {
  return std::filesystem::path(kFormats) / name;
}

// The layer's weights times the vector sin(1), sin(2), ...
std::vector<double> Products(const std::filesystem::path& folder) {
  std::vector<LinearOp> linears = LoadLinears(folder);
  linears.pop_back();
  std::vector<double> products;
  for (const LinearOp& linear : linears) {
    const std::vector<float> weights = DequantizeAll(*linear.weights);
    for (size_t i = 0; i < weights.size(); ++i) {
      const size_t input = i % linear.weights->inputs;
      if (input == 0) products.push_back(0);
      products.back() += weights[i] * std::sin(static_cast<double>(input + 1));
    }
  }
  return products;
}

TEST(FormatsTest, WeightsEqualTheMakersDequantizedOnes) {
  for (const auto& folder : std::filesystem::directory_iterator(kFormats)) {
    std::vector<double> expected;
    const Settings reference = ValueOf(Settings::Read(folder.path() / "reference.json"));
    for (const Settings& product : reference["products"].List()) {
      expected.push_back(product.Number(-100, 100));
    }
    // Some makers round their dequantized weights to FP16. One wrong code moves a product by 0.02.
    EXPECT_THAT(Products(folder), testing::Pointwise(testing::DoubleNear(2e-3), expected))
        << folder;
  }
}

TEST_P(DeviceTest, EachFormatGivesTheMakersLogprobsInPrefillAndDecode) {
  for (const auto& folder : std::filesystem::directory_iterator(kFormats)) {
    const Reference reference = Reference::Read(folder.path() / "reference.json");
    ServedModel served(GetParam(), folder);
    const std::vector<float> logprobs = served.Logprobs(reference.tokens);
    const QuantizationInfo& kind = served.model().quantization;
    absl::PrintF("%-24s error %.4f  %s\n", folder.path().filename().string(),
                 reference.MeanError(logprobs), kind.Describe());
    // The references keep their activations in FP32.
    EXPECT_LT(reference.MeanError(logprobs), kind.activation_type == "bf16" ? 0.04 : 0.2) << folder;
    EXPECT_EQ(served.Logprobs(reference.tokens, 1), logprobs) << folder;
    EXPECT_LT(ValueOf(served.Check({})).kernel_error, 0.1) << folder;
  }
}

// The reference rounds Q, K, V and the attention weights to 8 bits too.
TEST_P(DeviceTest, Int8OptGivesTheOriginalsLogprobsInPrefillAndDecode) {
  const Reference reference = Reference::Of("opt-int8");
  ServedModel served(GetParam(), TinyModel("opt-int8"));
  const std::vector<float> logprobs = served.Logprobs(reference.tokens);
  absl::PrintF("Int8OPT error %.4f\n", reference.MeanError(logprobs));
  EXPECT_LT(reference.MeanError(logprobs), 0.03);
  EXPECT_EQ(served.Logprobs(reference.tokens, 1), logprobs);
}

TEST(FormatsTest, ReportsTheKindInUse) {
  const std::pair<const char*, const char*> cases[] = {
      {"gptq-2bit-v2", "int4, groups of 32, from gptq_v2"},
      {"bnb-int8", "llm-int8, int8 activations with per-token scales, from bitsandbytes"},
      {"bnb-nf4", "nf4, groups of 64, from bitsandbytes"},
      {"bnb-fp4", "fp4, groups of 64, from bitsandbytes"},
      {"ct-w8a16", "int8, from compressed-tensors"},
      {"ct-w8a8-static", "w8a8, int8 activations with static scales, from compressed-tensors"},
      {"fbgemm-fp8", "fp8, fp8 activations with per-token scales, from fbgemm_fp8"}};
  for (const auto& [format, kind] : cases) {
    EXPECT_EQ(ServedModel(Device::kCpu, Format(format)).model().quantization.Describe(), kind);
  }
  EXPECT_EQ(std::get<Fp8Weights>(LoadLinears(Format("fbgemm-fp8"))[0].weights->data).input_limit,
            1200);
}

TEST(FormatsTest, LlmInt8HasTheCheckpointsThreshold) {
  const ModelCopy copy(Format("bnb-int8"));
  copy.Save();
  const std::pair<const char*, std::optional<float>> cases[] = {
      {"2.5", 2.5f}, {"0", {}}, {"null", 6}};
  for (const auto& [setting, threshold] : cases) {
    copy.PatchConfig(
        absl::StrFormat(R"({"quantization_config": {"llm_int8_threshold": %s}})", setting));
    std::vector<LinearOp> linears = LoadLinears(copy.path());
    linears.pop_back();
    for (const LinearOp& linear : linears) {
      EXPECT_EQ(std::get<Int8Weights>(linear.weights->data).outlier_threshold, threshold);
    }
  }
  copy.PatchConfig(R"({"quantization_config": {"llm_int8_threshold": -1}})");
  EXPECT_THAT(LoadError(copy.path()), HasSubstr("llm_int8_threshold is -1"));
}

TEST_P(DeviceTest, LlmInt8WhileLoadingSetsOutliersApartExceptInExperts) {
  for (const bool random_weights : {false, true}) {
    const LoadOptions options{.quantization = QuantizationRequest::kLlmInt8,
                              .random_weights = random_weights};
    const Weights qkv = *LoadLinears(TinyModel("mixtral"), options)[0].weights;
    EXPECT_EQ(std::get<Int8Weights>(qkv.data).outlier_threshold, 6);
    const ServedModel served(GetParam(), TinyModel("mixtral"), options);
    EXPECT_EQ(served.model().quantization.mode, QuantizationInfo::Mode::kLlmInt8);
    EXPECT_EQ(served.model().quantization.activation_type, "bf16");
  }
}

TEST(FormatsTest, RefusesInputOrdersThatCannotRun) {
  ModelCopy copy(Format("gptq-act-order"));
  const std::span<int32_t> groups = copy.tensors[std::string(kQuery) + ".g_idx"].As<int32_t>();
  std::reverse(groups.begin(), groups.end());
  EXPECT_THAT(LoadError(copy.Save()), AllOf(HasSubstr(kQuery), HasSubstr("different orders")));
  groups[0] = 2;
  EXPECT_THAT(LoadError(copy.Save()), HasSubstr("q_proj.g_idx does not cut"));
}

TEST(FormatsTest, EveryTensorIsNeededOrChangesNothing) {
  for (const auto& folder : std::filesystem::directory_iterator(kFormats)) {
    ModelCopy copy(folder);
    const std::vector<double> products = Products(folder);
    for (const auto& [name, tensor] : OwnedTensors(copy.tensors)) {
      if (!name.starts_with(kQuery)) continue;
      copy.tensors.erase(name);
      if (const std::string error = LoadError(copy.Save()); error.empty()) {
        EXPECT_EQ(Products(copy.path()), products) << folder << " without " << name;
      } else {
        EXPECT_THAT(error, HasSubstr(kQuery)) << folder << " without " << name;
      }
      copy.tensors[name] = {tensor.type, {3}, std::string(3 * DTypeBytes(tensor.type), '\1')};
      EXPECT_THAT(LoadError(copy.Save()), HasSubstr(kQuery)) << folder << " with a bad " << name;
      copy.tensors[name] = tensor;
    }
  }
}

// The weights of Q where every code is 11, every scale 0.5 and every stored zero point `zero`.
std::vector<float> UniformQuery(const std::string& format, uint8_t zero) {
  ModelCopy copy(Format(format));
  const auto fill = [&](const char* suffix, uint16_t value) {
    for (uint16_t& half : copy.tensors[std::string(kQuery) + suffix].As<uint16_t>()) half = value;
  };
  fill(".qweight", 0xBBBB);
  OwnedTensor& scales = copy.tensors[std::string(kQuery) + ".scales"];
  scales = OwnedTensor::Of(DType::kF32, scales.shape,
                           std::vector<float>(scales.shape[0] * scales.shape[1], 0.5));
  fill(".qzeros", zero * 0x1111);
  std::vector<float> weights = DequantizeAll(*LoadLinears(copy.Save())[0].weights);
  weights.resize(size_t{64} * 64);
  return weights;
}

TEST(FormatsTest, EachVersionHasItsOwnZeroPoints) {
  EXPECT_THAT(UniformQuery("gptq-4bit-v1", 7), Each(1.5));
  EXPECT_THAT(UniformQuery("autogptq-4bit", 7), Each(1.5));
  EXPECT_THAT(UniformQuery("gptq-4bit-v2-symmetric", 8), Each(1.5));
  EXPECT_THAT(UniformQuery("awq", 0), Each(5.5));
}

TEST(FormatsTest, RefusesZeroPointsThatAnOldWriterDestroyed) {
  ModelCopy copy(Format("autogptq-4bit"));
  copy.tensors[std::string(kQuery) + ".qzeros"].As<uint32_t>()[0] = 0xFFFFFF24;
  EXPECT_THAT(LoadError(copy.Save()), AllOf(HasSubstr("q_proj.qzeros"), HasSubstr("destroying")));
}

TEST(FormatsTest, ReadsGptqFilesWithNoConfig) {
  ModelCopy copy(Format("autogptq-3bit"));
  std::filesystem::remove(copy.path() / "quantize_config.json");
  std::erase_if(copy.tensors, [](const auto& entry) { return entry.first.ends_with("g_idx"); });
  EXPECT_EQ(Products(copy.Save()), Products(Format("autogptq-3bit")));
}

TEST(FormatsTest, GroupsTooSmallForTheKernelsAreWidenedToBf16) {
  ModelCopy copy(Format("gptq-act-order"));
  const std::vector<LinearOp> original = LoadLinears(copy.Save());
  // The first half of each group's inputs becomes a group of its own.
  for (auto& [name, tensor] : copy.tensors) {
    if (name.ends_with(".scales") || name.ends_with(".qzeros")) {
      tensor.bytes += tensor.bytes;
      tensor.shape[0] *= 2;
    } else if (name.ends_with(".g_idx")) {
      std::vector<int> seen(tensor.shape[0] / 32);
      for (int32_t& group : tensor.As<int32_t>())
        group += seen[group]++ < 16 ? std::ssize(seen) : 0;
    }
  }
  copy.PatchConfig(R"({"quantization_config": {"group_size": 16}})");
  const std::vector<LinearOp> widened = LoadLinears(copy.Save());
  for (size_t i = 0; i < original.size(); ++i) {
    std::vector<float> expected = DequantizeAll(*original[i].weights);
    for (float& weight : expected) weight = ToFloat(ToBf16(weight));
    EXPECT_EQ(DequantizeAll(*widened.at(i).weights), expected) << "product " << i;
  }
  EXPECT_EQ(ServedModel(Device::kCpu, copy.path()).model().quantization.Describe(),
            "bf16, from gptq");
}

TEST(FormatsTest, ReadsTheFloatZerosOfTheEarliestGptqFiles) {
  ModelCopy copy(Format("autogptq-4bit"));
  const auto original = std::get<GroupedWeights>(LoadLinears(copy.Save())[0].weights->data);
  std::vector<float> offsets(64);
  for (int n = 0; n < 64; ++n) offsets[n] = original.scales[n] * original.zeros[n];
  copy.tensors.erase(std::string(kQuery) + ".qzeros");
  copy.tensors[std::string(kQuery) + ".zeros"] = OwnedTensor::Of(DType::kF32, {64, 1}, offsets);
  EXPECT_EQ(Products(copy.Save()), Products(Format("autogptq-4bit")));
}

TEST(FormatsTest, Fp8BlocksMayComeWithStaticInputScales) {
  for (const bool compressed_tensors : {false, true}) {
    ModelCopy copy(Format("fp8-block"));
    for (const auto& [name, tensor] : OwnedTensors(copy.tensors)) {
      if (!name.ends_with(".weight_scale_inv")) continue;
      const std::string module = name.substr(0, name.rfind('.'));
      copy.tensors[module + ".input_scale"] = OwnedTensor::Of<float>(DType::kF32, {1}, {0.5f});
      if (!compressed_tensors) continue;
      copy.tensors.erase(name);
      copy.tensors[module + ".weight_scale"] = tensor;
    }
    copy.PatchConfig(compressed_tensors
                         ? R"({"quantization_config": {
        "quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"a": {
        "weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [48, 32]},
        "input_activations": {"type": "float", "num_bits": 8, "dynamic": false}}}}})"
                         : R"({"quantization_config": {"activation_scheme": "static"}})");
    EXPECT_EQ(Products(copy.Save()), Products(Format("fp8-block")));
  }
}

TEST(FormatsTest, StackedProductsTakeTheLargestInputScale) {
  ModelCopy copy(Format("fp8-static"));
  copy.tensors["model.layers.0.self_attn.k_proj.input_scale"].As<float>()[0] = 0.5;
  EXPECT_EQ(std::get<Fp8Weights>(LoadLinears(copy.Save())[0].weights->data).input_scale, 0.5);
}

TEST(FormatsTest, RefusesValuesThatAreNotFinite) {
  ModelCopy fp8(Format("fp8-static"));
  fp8.tensors[std::string(kQuery) + ".weight"].As<uint8_t>()[99] = 0xFF;
  EXPECT_THAT(LoadError(fp8.Save()), HasSubstr("q_proj.weight holds a value that is not finite"));
  ModelCopy awq(Format("awq"));
  awq.tensors[std::string(kQuery) + ".scales"].As<uint16_t>()[99] = 0x7E00;
  EXPECT_THAT(LoadError(awq.Save()), HasSubstr("q_proj.scales holds a value that is not finite"));
}

TEST(FormatsTest, RefusesSettingsThatItCannotHonour) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"gptq-4bit-v2-symmetric", R"({"checkpoint_format": "gptq"})", "is checkpoint_format wrong"},
      {"gptq-4bit-v1", R"({"checkpoint_format": "marlin"})", "marlin"},
      {"gptq-4bit-v1", R"({"bits": 5})", "bits is 5"},
      {"gptq-4bit-v1", R"({"bits": 2})", "q_proj.qweight is I32 [8, 64]"},
      {"gptq-4bit-v1", R"({"rotation": "hadamard"})", "rotation"},
      {"awq", R"({"version": "gemv"})", "gemv"},
      {"awq", R"({"quant_method": "gptq"})", "q_proj.qweight"},
      {"ct-w4a16", R"({"transform_config": {"config_groups": {}}})", "transform_config"},
      {"ct-w4a16", R"({"format": "nvfp4-pack-quantized"})", "nvfp4"},
      {"ct-w4a16", R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "sparse-24"},
      {"fp8-static", R"({"activation_scheme": "dynamic"})", "input_scale"},
      {"fp8-static", "null", "q_proj.weight is F8_E4M3"}};
  for (const auto& [format, patch, message] : cases) {
    const ModelCopy copy(Format(format));
    copy.PatchConfig(absl::StrFormat(R"({"quantization_config": %s})", patch));
    EXPECT_THAT(LoadError(copy.Save()), HasSubstr(message));
  }
  EXPECT_THAT(LoadError(Format("awq"), {QuantizationRequest::kFp8}),
              HasSubstr("already quantized (awq)"));
}

}  // namespace
}  // namespace parley
