#include <cmath>
#include <set>

#include "tests/model/served_model.h"
#include "worker/model/config.h"

namespace parley {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr char kQuery[] = "model.layers.1.self_attn.q_proj.weight";
constexpr char kTable[] = "model.embed_tokens.weight";

LoadedModel Load(const std::filesystem::path& folder, const LoadOptions& options = {}) {
  return ServedModel(Device::kCpu, folder, options).model();
}

std::vector<float> Logprobs(const std::filesystem::path& folder, const LoadOptions& options = {}) {
  return ServedModel(Device::kCpu, folder, options).Logprobs(Reference::Of("llama3").tokens);
}

class LoaderTest : public testing::Test {
 protected:
  ModelCopy copy_{TinyModel("llama3")};
};

TEST_F(LoaderTest, NamesAMissingTensor) {
  copy_.tensors.erase(kQuery);
  EXPECT_THAT(LoadError(copy_.Save()), HasSubstr(std::string(kQuery) + " is missing"));
}

TEST_F(LoaderTest, NamesAMisshapenTensor) {
  copy_.tensors[kQuery].shape = {32, 64};
  EXPECT_THAT(LoadError(copy_.Save()),
              AllOf(HasSubstr(kQuery), HasSubstr("[32, 64]"), HasSubstr("[64, 32]")));
}

TEST_F(LoaderTest, NamesATensorOfIntegers) {
  copy_.tensors[kQuery].type = DType::kI16;
  EXPECT_THAT(LoadError(copy_.Save()), HasSubstr(std::string(kQuery) + " is I16"));
}

TEST_F(LoaderTest, NamesATensorThatIsNotFiniteInEveryMode) {
  copy_.tensors[kQuery].As<Bf16>().back() = ToBf16(INFINITY);
  for (const char* mode : {"none", "int4", "fp8"}) {
    EXPECT_THAT(LoadError(copy_.Save(), {ValueOf(ParseQuantizationRequest(mode))}),
                AllOf(HasSubstr(kQuery), HasSubstr("not finite")));
  }
}

TEST_F(LoaderTest, NamesUnusedTensors) {
  copy_.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = copy_.tensors[kQuery];
  EXPECT_EQ(LoadError(copy_.Save()), "");
  copy_.PatchConfig(R"({"num_hidden_layers": 1})");
  EXPECT_THAT(LoadError(copy_.Save()), HasSubstr("unused: model.layers.1.input_layernorm.weight"));
}

TEST_F(LoaderTest, RefusesABiasThatTheConfigLacks) {
  copy_.tensors["model.layers.0.mlp.down_proj.bias"] = copy_.tensors["model.norm.weight"];
  EXPECT_THAT(LoadError(copy_.Save()), HasSubstr("down_proj.bias is not zero"));
}

TEST_F(LoaderTest, NamesMissingAndBrokenFiles) {
  EXPECT_THAT(LoadError(copy_.path()), HasSubstr("there are no weights"));
  copy_.Save();
  copy_.Write("generation_config.json", R"({"top_p": 7})");
  EXPECT_THAT(LoadError(copy_.path()), HasSubstr("generation_config.json: top_p is 7"));
  copy_.Write("config.json", "{");
  EXPECT_THAT(LoadError(copy_.path()), HasSubstr("config.json is not valid JSON"));
  std::filesystem::remove(copy_.path() / "config.json");
  EXPECT_THAT(LoadError(copy_.path()), HasSubstr("config.json: No such file"));
}

TEST_F(LoaderTest, ReadsAConfigWithAByteOrderMark) {
  copy_.Write("config.json", "\xEF\xBB\xBF" + ReadWhole(copy_.path() / "config.json") + "\r\n");
  EXPECT_EQ(LoadError(copy_.Save()), "");
}

TEST_F(LoaderTest, RefusesConfigsThatItCannotHonour) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model_type": "mamba"})", R"(model_type is "mamba")"},
      {R"({"architectures": ["LlamaForSequenceClassification"]})", "SequenceClassification"},
      {R"({"rope_scaling": {"rope_type": "proportional"}})", "proportional"},
      {R"({"rope_scaling": {"factor": null}})", "rope_scaling.factor is missing"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"hidden_act": "relu2"})", "relu2"},
      {R"({"layer_types": ["full_attention", "linear_attention"]})", "linear_attention"},
      {R"({"num_key_value_heads": 3})", "num_key_value_heads is 3"},
      {R"({"num_attention_heads": 0})", "num_attention_heads is 0"},
      {R"({"hidden_size": "32"})", "hidden_size"},
      {R"({"final_logit_softcapping": 30})", "final_logit_softcapping"},
      {R"({"tie_word_embeddings": false})", "lm_head.weight is missing"},
      {R"({"quantization_config": {"quant_method": "hqq"}})", "hqq"}};
  for (const auto& [patch, message] : cases) {
    const ModelCopy copy(TinyModel("llama3"));
    copy.PatchConfig(patch);
    EXPECT_THAT(LoadError(copy.Save()), HasSubstr(message));
  }
}

TEST_F(LoaderTest, Version5KeysMeanTheSame) {
  copy_.PatchConfig(R"({"rope_theta": null, "rope_scaling": null, "rope_parameters": {
      "rope_type": "llama3", "rope_theta": 500000, "factor": 8, "low_freq_factor": 1,
      "high_freq_factor": 4, "original_max_position_embeddings": 32}})");
  EXPECT_EQ(Logprobs(copy_.Save()), Logprobs(TinyModel("llama3")));
}

TEST_F(LoaderTest, ATiedHeadMayBeStoredUnderEitherNameOrBoth) {
  const LoadedModel original = Load(TinyModel("llama3"));
  copy_.tensors["lm_head.weight"] = copy_.tensors[kTable];
  EXPECT_EQ(Load(copy_.Save()).parameters, original.parameters);
  copy_.tensors["lm_head.weight"].As<Bf16>()[0] = ToBf16(1);
  EXPECT_EQ(Load(copy_.Save()).parameters, original.parameters + 96 * 32);
  copy_.tensors["lm_head.weight"] = copy_.tensors.extract(kTable).mapped();
  EXPECT_EQ(Logprobs(copy_.Save()), Logprobs(TinyModel("llama3")));
}

TEST_F(LoaderTest, WeightsMayLieElsewhere) {
  EXPECT_EQ(Logprobs(copy_.path(), {.weights_file = TinyModel("llama3") / "model.safetensors"}),
            Logprobs(TinyModel("llama3")));
}

TEST_F(LoaderTest, GenerationConfigOutranksConfig) {
  EXPECT_THAT(Load(copy_.Save()).end_tokens, ElementsAre(2));
  EXPECT_EQ(Load(copy_.path()).default_sampling.temperature, 0);
  copy_.Write("generation_config.json", R"({"eos_token_id": [7, 9], "do_sample": true,
      "temperature": 0.5, "top_p": 0.75, "top_k": 20, "repetition_penalty": 1.25})");
  const LoadedModel model = Load(copy_.path());
  EXPECT_THAT(model.end_tokens, ElementsAre(7, 9));
  EXPECT_THAT(model.default_sampling, testing::FieldsAre(0, 0.5, 0.75, 0, 20, 1.25, 0, 0));
}

TEST_F(LoaderTest, TheFingerprintFollowsWeightsConfigAndMode) {
  std::set<std::string> seen = {Load(TinyModel("llama3")).Fingerprint()};
  const auto is_new = [&](const LoadOptions& options = {}) {
    return seen.insert(Load(copy_.Save(), options).Fingerprint()).second;
  };
  EXPECT_FALSE(is_new());
  EXPECT_TRUE(is_new({QuantizationRequest::kInt4}));
  EXPECT_TRUE(is_new({QuantizationRequest::kFp8}));
  EXPECT_TRUE(is_new({.random_weights = true}));
  copy_.tensors[kQuery].bytes[1000] ^= 1;
  EXPECT_TRUE(is_new());
  copy_.PatchConfig(R"({"rope_theta": 400000})");
  EXPECT_TRUE(is_new());
}

// Outputs of very different sizes, one of them all zero, through the stacking of Q, K and V.
TEST_F(LoaderTest, ScalesFollowTheirOutputs) {
  constexpr int kInputs = 32;
  constexpr float kSizes[] = {0.01f, 0.1f, 1, 10, 0};
  std::vector<float> expected;
  for (const std::string part : {"q", "k", "v"}) {
    for (Bf16& value :
         copy_.tensors["model.layers.0.self_attn." + part + "_proj.weight"].As<Bf16>()) {
      value = ToBf16(ToFloat(value) * kSizes[expected.size() / kInputs % 5]);
      expected.push_back(ToFloat(value));
    }
  }
  for (const QuantizationRequest mode : {QuantizationRequest::kInt4, QuantizationRequest::kFp8}) {
    const std::vector<float> ours = DequantizeAll(*LoadLinears(copy_.Save(), {mode})[0].weights);
    for (size_t i = 0; i < expected.size(); ++i) {
      // The unscaled weights have a deviation of 0.18.
      ASSERT_NEAR(ours.at(i), expected[i], 0.1 * kSizes[i / kInputs % 5]) << i;
    }
  }
}

TEST_F(LoaderTest, RandomWeightsTakeStaticScalesFromTheConfig) {
  copy_.PatchConfig(
      R"({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}})");
  EXPECT_EQ(Load(copy_.path(), {.random_weights = true}).quantization.Describe(),
            "fp8, fp8 activations with static scales, random weights");
}

TEST(QuantizationTest, Int4KeepsTheHeadAndScalesInBf16) {
  const std::vector<LinearOp> linears =
      LoadLinears(TinyModel("tiny-chat"), {QuantizationRequest::kInt4});
  EXPECT_TRUE(std::holds_alternative<DenseWeights>(linears.back().weights->data));
  const auto& qkv = std::get<GroupedWeights>(linears[0].weights->data);
  EXPECT_EQ(qkv.group_size, 64);
  EXPECT_EQ(std::get<GroupedWeights>(linears[1].weights->data).group_size, 128);
  for (const float scale : qkv.scales) EXPECT_EQ(ToFloat(ToBf16(scale)), scale);
}

TEST(BenchmarkShapesTest, AreValidConfigs) {
  for (const auto& folder : std::filesystem::directory_iterator("benchmarks/shapes")) {
    EXPECT_EQ(ErrorOf(ReadModelConfig(ValueOf(Settings::Read(folder.path() / "config.json")))), "");
  }
}

}  // namespace
}  // namespace parley
