#include <cmath>
#include <numeric>

#include "tests/model/served_model.h"
#include "tests/quantize/support.h"
#include "worker/model/open_decoder.h"
#include "worker/quantize/comparison.h"
#include "worker/quantize/own_samples.h"
#include "worker/quantize/quantize_model.h"

namespace parley {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

constexpr char kFixtures[] = "tests/fixtures/quantized";

// Of unequal lengths, one of them longer than a page.
Samples SomeSamples(int count, int seed) {
  Samples samples(count);
  for (int i = 0; i < count; ++i) {
    for (int j = 0; j < (i == 0 ? 70 : 20 + i); ++j) {
      samples[i].push_back(static_cast<int32_t>(MixBits(seed * 10000 + i * 100 + j) % 64));
    }
  }
  return samples;
}

class Quantizer : public WorkshopTest {
 protected:
  fs::path Quantized(const fs::path& model, const Recipe& recipe) {
    const fs::path target = scratch_.path() / std::to_string(outputs_++);
    const auto out = ValueOf(OutputFolder::Open(target));
    absl::Status status = QuantizeModel(model, recipe, SomeSamples(10, 1), workshop_, *out);
    if (status.ok()) status = out->Commit();
    return ValueOf(status.ok() ? absl::StatusOr<fs::path>(target) : status);
  }

  Comparison Compared(const fs::path& model, const fs::path& original,
                      const LoadOptions& options = {}) {
    return ValueOf(CompareModels(model, options, original, SomeSamples(3, 2), workshop_));
  }

  double Loss(const fs::path& model, const Recipe& recipe) {
    LoadOptions options;
    if (recipe.kv_scales) options.fp8_kv = Fp8KvOptions{workshop_.backend};  // With no passages.
    return Compared(Quantized(model, recipe), model, options).kl_divergence;
  }

  ScratchFolder scratch_;
  int outputs_ = 0;
};

INSTANTIATE_FOR_DEVICES(Quantizer);

// With 8 bits, a tensor that is out of place or a factor that is not undone stands out.
TEST_P(Quantizer, KeepsEveryFamilyCloseToItsOriginal) {
  ModelCopy gpt2(TinyModel("gpt2-scaled"));
  gpt2.PatchConfig(R"({"scale_attn_by_inverse_layer_idx": null})");
  std::vector<fs::path> models = {gpt2.Save()};
  for (const char* name : {"gemma3", "gemma3-nested", "llama3", "mixtral-fused", "opt", "opt-350m",
                           "phi4-mini", "qwen2", "qwen3-moe"}) {
    models.push_back(TinyModel(name));
  }
  const std::pair<Recipe, double> recipes[] = {
      {{.gptq = {.bits = 8, .group_size = 32}}, 0.005},
      {{.method = Method::kLlmInt8}, 0.005},
      {{.method = Method::kSmoothQuant, .alpha = 0.5f}, 0.01},
      {{.method = Method::kSmoothQuant, .static_inputs = true}, 0.03},
      {{.method = Method::kFp8, .static_inputs = true, .kv_scales = true}, 0.1}};
  for (const fs::path& model : models) {
    for (const auto& row : recipes) {
      EXPECT_LT(Loss(model, row.first), row.second) << model << ", recipe " << &row - recipes;
    }
  }
}

TEST_P(Quantizer, KeepsTheNamesOfAGpt2ThatOptCannotExpress) {
  EXPECT_LT(Loss(TinyModel("gpt2-scaled"), {.gptq = {.bits = 8, .group_size = 32}}), 0.005);
}

// compressed-tensors would take one scale for all the tokens of OPT's MLP.
TEST_P(Quantizer, SpellsOptsScalesByTokenAsGroupsOfWholeRows) {
  const fs::path out = Quantized(TinyModel("opt"), {.method = Method::kSmoothQuant});
  const Settings groups =
      ValueOf(Settings::Read(out / "config.json"))["quantization_config"]["config_groups"];
  EXPECT_EQ(groups["group_1"]["input_activations"]["group_size"].Integer(1, 1000), 32);
  EXPECT_EQ(groups["group_2"]["input_activations"]["group_size"].Integer(1, 1000), 64);
  const auto error_with = [&](const std::string& group) {
    PatchJson(out / "config.json",
              R"({"quantization_config": {"config_groups": {"group_2": )" + group + "}}}");
    return LoadError(out);
  };
  EXPECT_EQ(error_with("{}"), "");
  EXPECT_THAT(error_with(R"({"input_activations": {"group_size": 32}})"),
              HasSubstr("fc2 has a scale for each 32 of its 64 inputs"));
  EXPECT_THAT(error_with(R"({"targets": ["Linear"]})"), HasSubstr("strategy is \"group\""));
}

TEST_P(Quantizer, GptqBeatsRoundingOnATrainedModel) {
  const fs::path model = TinyModel("tiny-chat");
  const SampleSets samples =
      ValueOf(DrawOwnSamples(model, ValueOf(ModelText::Load(model)), {64, 1024, 512}, workshop_));
  const auto out = ValueOf(OutputFolder::Open(scratch_.path() / "out"));
  ASSERT_TRUE(
      QuantizeModel(model, {.gptq = {.group_size = 64}}, samples.calibration, workshop_, *out)
          .ok());
  const auto loss = [&](const fs::path& folder, const LoadOptions& options) {
    return ValueOf(CompareModels(folder, options, model, samples.held_out, workshop_))
        .kl_divergence;
  };
  EXPECT_LT(loss(out->draft(), {}), 0.7 * loss(model, {QuantizationRequest::kInt4}));
}

TEST_P(Quantizer, SmoothingRescuesOutlierInputs) {
  ModelCopy model(TinyModel("tiny-chat"));
  const auto scale = [](Bf16& value, float factor) { value = ToBf16(ToFloat(value) * factor); };
  for (auto& [name, tensor] : model.tensors) {
    const std::span<Bf16> values = tensor.As<Bf16>();
    if (name.ends_with("post_attention_layernorm.weight")) scale(values[0], 256);
    if (!name.ends_with("gate_proj.weight") && !name.ends_with("up_proj.weight")) continue;
    for (size_t i = 0; i < values.size(); i += tensor.shape[1]) scale(values[i], 1.0f / 256);
  }
  const double searched = Loss(model.Save(), {.method = Method::kSmoothQuant});
  const double outliers_free = Loss(TinyModel("tiny-chat"), {.method = Method::kSmoothQuant});
  EXPECT_LT(searched, 2 * outliers_free);
}

TEST_P(Quantizer, ComparisonAgreesWithServingAndFindsTheDamagedLayer) {
  const fs::path original = TinyModel("tiny-chat");
  const Comparison same = Compared(original, original);
  EXPECT_EQ(same.kl_divergence, 0);
  EXPECT_EQ(same.agreement, 1);
  ServedModel served(GetParam(), original);
  double sum = 0;
  for (const Tokens& sample : SomeSamples(3, 2)) {
    for (const float logprob : served.Logprobs(sample)) sum -= logprob;
  }
  EXPECT_NEAR(std::log(same.model.perplexity), sum / same.tokens, 0.01);

  ModelCopy damaged(original);
  std::ranges::reverse(damaged.tensors["model.layers.0.mlp.down_proj.weight"].As<Bf16>());
  const Comparison worse = Compared(damaged.Save(), original);
  EXPECT_GT(worse.kl_divergence, 0.1);
  EXPECT_LT(worse.agreement, 0.9);
  EXPECT_THAT(worse.layer_errors, testing::ElementsAre(testing::Gt(0.1), 0));
}

// These files were written by an earlier build. Every later one must read them alike.
TEST_P(Quantizer, StoredOutputsGiveTheLogprobsOfTransformers) {
  int found = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(kFixtures)) {
    const Reference reference = Reference::Read(entry.path() / "reference.json");
    LoadOptions options;
    if (entry.path().string().ends_with("-kv")) options.fp8_kv = Fp8KvOptions{workshop_.backend};
    ServedModel served(GetParam(), entry.path(), options, {}, /*max_context=*/64);
    // Rounded activations differ in their last bit, and then by a whole step.
    const bool rounds_inputs = served.model().quantization.activation_type != "bf16";
    EXPECT_LT(reference.MeanError(served.Logprobs(reference.tokens, 64)),
              rounds_inputs ? 0.1 : 0.03)
        << entry.path();
    ++found;
  }
  EXPECT_EQ(found, 9);
}

TEST(Quantizable, NamesWhatIsNot) {
  const auto refusal = [](const fs::path& model, const Recipe& recipe) {
    Decoder decoder = ValueOf(OpenDecoder(model, {}));
    return std::string(CheckQuantizable(decoder, recipe).message());
  };
  EXPECT_THAT(refusal("tests/fixtures/formats/awq", {}), HasSubstr("already quantized (awq)"));
  EXPECT_THAT(refusal(TinyModel("mixtral"), {.gptq = {.act_order = ActOrder::kGroups}}),
              HasSubstr("--act-order groups"));
  EXPECT_THAT(refusal(TinyModel("gpt2-scaled"), {.method = Method::kFp8}),
              HasSubstr("scale_attn_by_inverse_layer_idx"));
  EXPECT_EQ(refusal(TinyModel("gpt2-scaled"), {}), "");
}

}  // namespace

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(
    DeviceTest);  // It comes with the model tests' support.

}  // namespace parley
