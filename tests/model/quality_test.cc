#include "absl/strings/str_format.h"
#include "tests/model/planted_faults.h"
#include "tests/model/served_model.h"

namespace parley {
namespace {

using testing::HasSubstr;

QualityReport CheckTinyChat(ServedModel served) {
  return ValueOf(served.Check(Passages(TinyModel("tiny-chat"))));
}

TEST_P(DeviceTest, ASoundNarrowModelPassesInEveryModeAndContext) {
  for (const std::string mode : {"none", "int4", "llm-int8", "fp8"}) {
    for (const int context : {8, 512}) {
      const QualityReport report = CheckTinyChat({GetParam(),
                                                  TinyModel("tiny-chat"),
                                                  {ValueOf(ParseQuantizationRequest(mode))},
                                                  {},
                                                  context});
      EXPECT_EQ(report.failure, "") << mode << " " << context;
      EXPECT_EQ(report.passages.size(), BuiltInPassages().size());
      EXPECT_EQ(report.quantization_loss.has_value(), mode != "none");
    }
  }
}

TEST_P(DeviceTest, APrefillThatSeesTheFutureIsRefused) {
  EXPECT_EQ(
      CheckTinyChat({GetParam(), TinyModel("tiny-chat"), {}, {.plan = SeeTheFuture}}).failed_stage,
      "consistency");
}

TEST_P(DeviceTest, WrongKernelsAreRefused) {
  const auto forget_keys = [](Op& op) {
    if (auto* attention = std::get_if<AttentionOp>(&op)) attention->window = 8;
  };
  for (const Tampering& fault : {Tampering{ForgetRope}, Tampering{forget_keys}}) {
    ServedModel served(GetParam(), TinyModel("llama3"), {}, fault);
    EXPECT_EQ(ValueOf(served.Check({})).failed_stage, "kernels");
  }
}

TEST_P(DeviceTest, AnOverflowIsRefusedWithItsLayer) {
  ModelCopy copy(TinyModel("tiny-chat"));
  for (Bf16& gain : copy.tensors["model.layers.1.post_attention_layernorm.weight"].As<Bf16>()) {
    gain = ToBf16(1e30f);
  }
  const QualityReport report = CheckTinyChat({GetParam(), copy.Save()});
  EXPECT_EQ(report.failed_stage, "finite");
  EXPECT_THAT(report.failure, HasSubstr("layer 1 is the first"));
}

// One huge weight that is never used leaves its group no precision for the others.
TEST_P(DeviceTest, QuantizingThatCostsTooMuchIsRefused) {
  ModelCopy copy(TinyModel("tiny-chat"));
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    copy.tensors[layer + "post_attention_layernorm.weight"].As<Bf16>()[0] = ToBf16(0);
    const std::span<Bf16> up = copy.tensors[layer + "mlp.up_proj.weight"].As<Bf16>();
    for (size_t i = 0; i < up.size(); i += 64) up[i] = ToBf16(100);
  }
  EXPECT_EQ(CheckTinyChat({GetParam(), copy.Save()}).failure, "");
  EXPECT_THAT(CheckTinyChat({GetParam(), copy.path(), {QuantizationRequest::kInt4}}).failure,
              HasSubstr("--quantization"));
}

LoadOptions WithFp8Kv(Device device, std::span<const Passage> passages,
                      QuantizationRequest mode = QuantizationRequest::kAuto) {
  LoadOptions options{.quantization = mode, .fp8_kv = Fp8KvOptions{{.device = device}}};
  for (const Passage& passage : passages) options.fp8_kv->passages.push_back(passage.tokens);
  return options;
}

// Values 4,096 times larger, which the next product undoes, would be clipped at a scale of 1.
TEST_P(DeviceTest, AnFp8CacheMeasuresItsScalesUnlessTheCheckpointHasThem) {
  ModelCopy copy(TinyModel("tiny-chat"));
  for (auto& [name, tensor] : copy.tensors) {
    for (Bf16& value : tensor.As<Bf16>()) {
      if (name.ends_with("v_proj.weight")) value = ToBf16(ToFloat(value) * 4096);
      if (name.ends_with("o_proj.weight")) value = ToBf16(ToFloat(value) / 4096);
    }
  }
  const std::vector<Passage> passages = Passages(TinyModel("tiny-chat"));
  const LoadOptions options = WithFp8Kv(GetParam(), passages);
  ServedModel measured(GetParam(), copy.Save(), options);
  EXPECT_EQ(measured.model().quantization.kv_type, "fp8");
  EXPECT_LT(ValueOf(measured.Check(passages)).quantization_loss.value(), 0.02);
  EXPECT_EQ(measured.Logprobs(passages[0].tokens, 1), measured.Logprobs(passages[0].tokens));

  StoreKvScale(copy.tensors, 1);
  EXPECT_EQ(CheckTinyChat({GetParam(), copy.Save()}).failure, "");
  EXPECT_THAT(CheckTinyChat({GetParam(), copy.path(), options}).failure,
              HasSubstr("the FP8 cache clipped"));
}

TEST_P(DeviceTest, BaselinesThatLoadingStartedGiveTheSameFigures) {
  const std::vector<Passage> passages = Passages(TinyModel("tiny-chat"));
  LoadOptions options = WithFp8Kv(GetParam(), passages, QuantizationRequest::kInt4);
  const QualityReport late = CheckTinyChat({GetParam(), TinyModel("tiny-chat"), options});
  options.checked_passage = passages[0].tokens;
  const QualityReport early = CheckTinyChat({GetParam(), TinyModel("tiny-chat"), options});
  EXPECT_GT(early.quantization_loss, 0);
  EXPECT_EQ(early.quantization_loss, late.quantization_loss);
  EXPECT_EQ(early.kernel_error, late.kernel_error);

  // A load that fails leaves no thread behind, and gives its own error.
  ModelCopy broken(TinyModel("tiny-chat"));
  broken.tensors.erase("model.layers.1.mlp.up_proj.weight");
  options.fp8_kv.reset();
  EXPECT_THAT(LoadError(broken.Save(), options), HasSubstr("layers.1.mlp.up_proj.weight"));
}

TEST(QualityTest, AUsersPassageMustBePredicted) {
  ServedModel served(Device::kCpu, TinyModel("tiny-chat"));
  std::vector<Passage> passages = Passages(TinyModel("tiny-chat"));
  passages[0].required = true;
  EXPECT_EQ(ValueOf(served.Check(passages)).failure, "");
  passages.back().required = true;
  EXPECT_THAT(ValueOf(served.Check(passages)).failure, HasSubstr("a required passage, chinese"));
}

TEST(QualityTest, ATokenizerOfAnotherModelIsRefused) {
  EXPECT_THAT(
      ErrorOf(
          ServedModel(Device::kCpu, TinyModel("llama3")).Check(Passages(TinyModel("tiny-chat")))),
      HasSubstr("the tokenizer does not fit"));
}

TEST_P(DeviceTest, FaultsPlantedInARealModelAreRefused) {
  const auto folder = RealModel(kSmolLm2);
  if (!folder) GTEST_SKIP() << kSmolLm2 << " cannot be had";
  const std::vector<Passage> passages = Passages(*folder);
  ModelCopy copy(*folder);
  PackInt4(copy);
  StoreKvScale(copy.tensors, 1 / kFp8Max);
  const auto check = [&](const LoadOptions& options = {}, const Tampering& tampering = {}) {
    return ValueOf(ServedModel(GetParam(), copy.path(), options, tampering).Check(passages));
  };
  copy.Save();

  const ScratchFolder lora;
  WriteRandomLora(lora, *folder, 4);
  const QualityReport sound = check({.adapters = {{"random", lora.path()}}});
  EXPECT_EQ(sound.failure, "");
  EXPECT_EQ(sound.adapters.at(0).failed_stage, "prediction");
  EXPECT_EQ(check({}, {.plan = SeeTheFuture}).failed_stage, "consistency");
  EXPECT_THAT(check({.fp8_kv = Fp8KvOptions()}).failure, HasSubstr("the FP8 cache clipped"));

  const OwnedTensors tensors = copy.tensors;
  for (const auto& [fault, layer, stage, blame] :
       {std::tuple(kShiftedZeros, 14, "prediction", "in layer 14, the mean"),
        std::tuple(kTransposedScales, 20, "layout", "in layer 20, the scales of the query"),
        std::tuple(kSwappedNibbles, 25, "layout",
                   "in layer 25, the MLP's packed codes look swapped"),
        std::tuple(kDroppedScales, 7, "prediction", "layer 7 makes")}) {
    copy.tensors = tensors;
    fault.Plant(copy.tensors, layer, layer + 1);
    copy.Save();
    const QualityReport report = check();
    EXPECT_EQ(report.failed_stage, stage) << fault.name;
    EXPECT_THAT(report.failure, HasSubstr(blame));
  }
}

TEST_P(DeviceTest, RealModelsPassWithWeightsAndCacheQuantizedWhileLoading) {
  for (const auto& [name, mode] : {std::pair(kSmolLm2, QuantizationRequest::kInt4),
                                   std::pair(kGpt2, QuantizationRequest::kFp8)}) {
    const auto folder = RealModel(name);
    if (!folder) GTEST_SKIP() << name << " cannot be had";
    const std::vector<Passage> passages = Passages(*folder);
    const QualityReport report = ValueOf(
        ServedModel(GetParam(), *folder, WithFp8Kv(GetParam(), passages, mode)).Check(passages));
    absl::PrintF("%s: kernel error %.4f, quantization loss %.3f, %.2f s\n", name,
                 report.kernel_error, report.quantization_loss.value_or(0), report.seconds);
    EXPECT_EQ(report.failure, "");
  }
}

}  // namespace
}  // namespace parley
