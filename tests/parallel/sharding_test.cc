#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/status.h"
#include "kernels/operand_checks.h"
#include "tests/kernels/harness.h"
#include "tests/model/served_model.h"
#include "tests/parallel/local_ranks.h"
#include "worker/checkpoint/settings.h"
#include "worker/model/decoder.h"
#include "worker/model/scoring.h"
#include "worker/parallel/load_shard.h"
#include "worker/parallel/slices.h"
#include "worker/parallel/split.h"

namespace parley {
namespace {

using testing::HasSubstr;

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(DeviceTest);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(KernelTest);

constexpr int kContext = 128;
constexpr int kTokens = 40;

// The mean difference in a token's logprob. The order of FP32 sums moves it only by flipping a
// rounding to BF16 now and then. Rounding to 8 bits flips more, and takes each rank's own scales.
constexpr double kTolerance = 0.01;
constexpr double kEightBitTolerance = 0.2;

double MeanDifference(const std::vector<float>& a, const std::vector<float>& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::abs(a[i] - b.at(i));
  return sum / static_cast<double>(a.size());
}

// A model on one back end, or on several ranks.
class Served {
 public:
  Served(int size, const std::function<absl::Status(Backend&, RankGroup*)>& load) {
    if (size == 1) {
      single_ = Require(OpenBackend({.device = Device::kCpu, .threads = 1}));
      Require(load(*single_, nullptr));
    } else {
      ranks_.emplace(size, [load](ShardBackend& shard) { return load(shard, &shard.group()); });
      Require(ranks_->loaded());
    }
    limits_ = Require(ReserveOneSequence(backend(), kContext, kContext));
    Require(backend().FillPages(0xFF));
  }

  Served(int size, const std::filesystem::path& folder, const LoadOptions& options = {})
      : Served(size, [this, folder, options](Backend& backend, RankGroup* group) -> absl::Status {
          ASSIGN_OR_RETURN(LoadedModel model,
                           group != nullptr
                               ? LoadShard(folder, options, static_cast<ShardBackend&>(backend))
                               : LoadModel(folder, options, backend));
          if (group == nullptr || group->rank() == 0) model_ = std::move(model);
          return absl::OkStatus();
        }) {}

  Served(int size, const TestModel& model)
      : Served(size, [model](Backend& backend, RankGroup*) { return Append(model, backend); }) {
    model_.vocab_size = DecoderShape().vocab_size;
  }

  static absl::Status Append(const TestModel& model, Backend& backend) {
    for (const auto [type, width] : model.buffers) backend.AddBuffer(type, width);
    return AppendAll(model.ops, backend);
  }

  Backend& backend() { return single_ ? *single_ : ranks_->backend(); }
  const LoadedModel& model() const { return model_; }
  std::vector<RankInfo> ranks() { return Require(ranks_->backend().DescribeRanks()); }
  QualityReport Check() { return Require(CheckQuality(model_, {}, backend(), limits_, 2)); }

  std::vector<float> Logprobs(int step_rows = kContext, int32_t adapter = -1) {
    return Require(ScoreTokens(backend(), MadeUpTokens(kTokens, model_.vocab_size),
                               {.step_rows = step_rows, .adapter = adapter}))
        .logprobs;
  }

 private:
  LoadedModel model_;
  std::unique_ptr<Backend> single_;
  std::optional<LocalRanks> ranks_;
  StepLimits limits_;
};

// The CPU rounds activations to 8 bits for 4-bit weights too, in runs that a cut may shorten.
double ToleranceFor(const LoadedModel& model) {
  if (model.quantization.activation_type != "bf16") return kEightBitTolerance;
  return model.quantization.bits == 4 || !model.kv_scales.empty() ? 4 * kTolerance : kTolerance;
}

ModelConfig ReadConfig(const std::filesystem::path& folder) {
  return Require(ReadModelConfig(Require(Settings::Read(folder / "config.json"))));
}

// The same tensors as more heads, so that more ranks fit and their cuts fall inside groups.
struct NarrowedHeads : ScratchFolder {
  NarrowedHeads(const std::filesystem::path& original, int factor) {
    std::filesystem::copy(original, path());
    const auto [query_heads, kv_heads, head_dim] = ReadConfig(original).heads;
    PatchJson(path() / "config.json",
              absl::StrFormat(R"({"num_attention_heads": %1$d, "n_head": %1$d,
                                  "num_key_value_heads": %2$d, "head_dim": %3$d})",
                              query_heads * factor, kv_heads * factor, head_dim / factor));
  }
};

void ExpectLikeOneRank(const std::filesystem::path& folder, const std::string& name,
                       const LoadOptions& options = {}) {
  Served one(1, folder, options);
  const std::vector<float> expected = one.Logprobs();
  const ModelConfig config = ReadConfig(folder);
  const int most =
      std::min(config.heads.query_heads, config.experts.count > 0 ? config.experts.count : 4);
  absl::PrintF("%-24s", name);
  for (int size = 2; size <= std::min(4, most); ++size) {
    SCOPED_TRACE(absl::StrFormat("%s on %d ranks", name, size));
    Served several(size, folder, options);
    const std::vector<float> logprobs = several.Logprobs();
    absl::PrintF(" %.5f", MeanDifference(logprobs, expected));
    EXPECT_LT(MeanDifference(logprobs, expected), ToleranceFor(one.model()));
    EXPECT_EQ(several.Logprobs(7), logprobs);
    EXPECT_EQ(several.model().Fingerprint(), one.model().Fingerprint());
    if (size == 3) {
      const QualityReport report = several.Check();
      EXPECT_THAT(report.failed_stage, testing::AnyOf("", "prediction")) << report.failure;
      EXPECT_LT(report.kernel_error, 0.1);
    }
  }
  absl::PrintF("\n");
}

TEST(ShardingTest, EveryFormatMatchesOneRank) {
  for (const auto& folder : std::filesystem::directory_iterator("tests/fixtures/formats")) {
    ExpectLikeOneRank(NarrowedHeads(folder.path(), 2).path(), folder.path().filename());
  }
}

TEST(ShardingTest, EveryFamilyMatchesOneRank) {
  for (const auto& folder : std::filesystem::directory_iterator("tests/fixtures/models")) {
    const ModelConfig config = ReadConfig(folder.path());
    // Norms of heads, and factors for each of their frequencies, fix a head's size.
    const bool fixed = config.query_key_norms || config.family == "phi3";
    const int factor = fixed ? 1 : config.heads.query_heads == 1 ? 4 : 2;
    ExpectLikeOneRank(NarrowedHeads(folder.path(), factor).path(), folder.path().filename());
  }
}

TEST(ShardingTest, QuantizingWhileLoadingMatchesOneRank) {
  for (const char* mode : {"int4", "llm-int8", "fp8"}) {
    ExpectLikeOneRank(TinyModel("tiny-chat"), mode,
                      {.quantization = Require(ParseQuantizationRequest(mode))});
  }
  const Fp8KvOptions measured = {{.device = Device::kCpu, .threads = 1}};
  ExpectLikeOneRank(TinyModel("llama3"), "fp8 KV", {.fp8_kv = measured});
}

TEST(ShardingTest, AdaptersOfEveryKindMatchOneRank) {
  const std::filesystem::path folder = "tests/fixtures/adapters";
  LoadOptions options;
  for (const char* name : {"lora-patterns", "lora-biases", "dora", "prompt", "litgpt-v2"}) {
    options.adapters.push_back({name, folder / name});
  }
  Served one(1, folder / "base", options);
  for (const int size : {2, 3, 4}) {
    Served several(size, folder / "base", options);
    for (int adapter = 0; adapter < std::ssize(options.adapters); ++adapter) {
      const std::vector<float> logprobs = several.Logprobs(kContext, adapter);
      EXPECT_LT(MeanDifference(logprobs, one.Logprobs(kContext, adapter)), kTolerance)
          << options.adapters[adapter].name << " on " << size;
      EXPECT_GT(MeanDifference(logprobs, one.Logprobs()), 5 * kTolerance);
    }
  }
}

TEST(ShardingTest, AnAdapterGivesTheSameBitsHoweverLittleTheRanksRead) {
  const std::filesystem::path folder = "tests/fixtures/adapters";
  const AdapterOption reads_all = {"dora", folder / "dora"};
  for (const char* name : {"lora-biases", "prompt", "litgpt-v2", "old-litgpt-v2/adapter.pth"}) {
    Served partly(2, folder / "base", {.adapters = {{name, folder / name}}});
    Served wholly(2, folder / "base", {.adapters = {{name, folder / name}, reads_all}});
    EXPECT_EQ(partly.Logprobs(kContext, 0), wholly.Logprobs(kContext, 0)) << name;
    if (absl::StrContains(name, "litgpt")) continue;  // Q, K and V are all that is cut here.
    EXPECT_LT(partly.model().matrices.at(1).shared_bytes,
              wholly.model().matrices.at(1).shared_bytes)
        << name;
  }
}

TEST(ShardingTest, StackedMatricesAreReadInTheSamePartsAsSeparateOnes) {
  const NarrowedHeads separate(TinyModel("tiny-chat"), 2);
  ModelCopy stacked(separate.path());
  stacked.PatchConfig(R"({"model_type": "phi3", "architectures": null})");
  const auto stack = [&](const std::string& block, const char* whole,
                         std::initializer_list<const char*> parts) {
    OwnedTensor& all = stacked.tensors[block + whole + "_proj.weight"] = {DType::kBf16, {0, 64}};
    for (const char* name : parts) {
      const auto part = stacked.tensors.extract(block + name + "_proj.weight");
      all.shape[0] += part.mapped().shape[0];
      all.bytes += part.mapped().bytes;
    }
  };
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    stack(layer + "self_attn.", "qkv", {"q", "k", "v"});
    stack(layer + "mlp.", "gate_up", {"gate", "up"});
  }
  Served expected(2, separate.path());
  Served served(2, stacked.Save());
  EXPECT_EQ(served.Logprobs(), expected.Logprobs());
  const PartDigest& part = served.model().matrices.at(1);
  EXPECT_EQ(part.owned_bytes, expected.model().matrices.at(1).owned_bytes);
  EXPECT_EQ(part.shared_bytes, expected.model().matrices.at(1).shared_bytes);
}

TEST(ShardingTest, AnAdapterSetLaterGivesTheBitsOfOneAppended) {
  const TestModel with = LlamaLike(kReorderedInt4, {.adapters = true});
  TestModel without = with;
  ModelAdapter adapter;
  for (Op& op : without.ops) {
    adapter.Gather(op, 0);
    if (auto* linear = std::get_if<LinearOp>(&op)) linear->adapters.clear();
    if (auto* attention = std::get_if<AttentionOp>(&op)) attention->adapters.clear();
  }
  Served later(3, without);
  EXPECT_FALSE(later.backend().SetAdapter(-1, adapter).ok());
  Require(later.backend().SetAdapter(2, adapter));
  EXPECT_EQ(later.Logprobs(kContext, 2), Served(3, with).Logprobs(kContext, 0));
  EXPECT_LT(MeanDifference(later.Logprobs(kContext, 2), Served(1, with).Logprobs(kContext, 0)),
            kEightBitTolerance);
}

TEST(ShardingTest, HeadsThatDoNotDivideMatchOneRankAndKeepTheirBits) {
  for (const HeadShape heads : {HeadShape{8, 2, 32}, HeadShape{14, 2, 64}, HeadShape{5, 5, 24}}) {
    const TestModel model = LlamaLike(kDense, {.heads = heads, .added_norms = true});
    const std::vector<float> expected = Served(1, model).Logprobs();
    for (const int size : {3, 5}) {
      Served several(size, model);
      const std::vector<float> logprobs = several.Logprobs();
      EXPECT_LT(MeanDifference(logprobs, expected), kTolerance) << heads.query_heads;
      EXPECT_EQ(several.Logprobs(1), logprobs) << heads.query_heads;
    }
  }
}

TEST(ShardingTest, EachRankHoldsAboutItsShare) {
  const DecoderShape shape = {.hidden = 256, .intermediate = 1536, .heads = {12, 12, 64}};
  for (const WeightKind& kind : {kDense, kInt4, kFp8, kReorderedInt4}) {
    const TestModel model = LlamaLike(kind, shape);
    const DeviceInfo whole = Served(1, model).backend().Info();
    for (const int size : {2, 3, 4}) {
      for (const RankInfo& rank : Served(size, model).ranks()) {
        // Act-order's groups of 32 lie across all heads, and each rank pads its part of each.
        EXPECT_LT(rank.weight_bytes, (kind.reordered ? 1.35 : 1.1) * whole.weight_bytes / size)
            << kind.name << " on " << size;
        EXPECT_EQ(rank.page_bytes, whole.page_bytes / size);
      }
    }
  }
}

TEST(ShardingTest, RefusesWhatCannotBeSplitAndNamesTheSizesThatWork) {
  const auto error = [](int size, const TestModel& model) {
    const LocalRanks ranks(size, [&](Backend& backend) { return Served::Append(model, backend); });
    return std::string(ranks.loaded().message());
  };
  EXPECT_THAT(error(3, LlamaLike(kDense, {.heads = {2, 1, 64}})),
              HasSubstr("only 2 query heads to share out; sizes from 1 to 2 work"));
  EXPECT_THAT(error(7, LlamaLike(kInt4, {.intermediate = 96})),
              HasSubstr("MLP of width 96, in runs of 32 to share out; sizes from 1 to 3 work"));
  EXPECT_THAT(error(6, LlamaLike(kDense, {.experts = ExpertsShape{.experts = 5}})),
              HasSubstr("only 5 experts to share out; sizes from 1 to 5 work"));
}

TEST(SlicesTest, EveryKindKeepsItsValuesExactly) {
  constexpr int kOutputs = 9;
  constexpr int kInputs = 896;
  Random random(3);
  for (const WeightKind& kind : kAllWeightKinds) {
    const auto whole = RandomWeights(random, kind, kOutputs, kInputs, OutputScales::kCycled);
    const std::vector<float> values = DequantizeAll(*whole);
    const std::vector<int32_t> outputs = {7, 0, 3};
    EXPECT_EQ(DequantizeAll(TakeOutputs(*whole, outputs)), TakeRows(values, kInputs, outputs));
    for (const Share share : {Share{0, 448}, {448, 448}, {80, 160}, {300, 100}, {880, 16}}) {
      std::vector<int32_t> inputs;
      share.AppendIndices(inputs);
      const Weights part = TakeInputs(*whole, inputs);
      Require(CheckWeights(&part));
      std::vector<int32_t> first(share.count);
      std::iota(first.begin(), first.end(), 0);
      EXPECT_EQ(TakeColumns(DequantizeAll(part), part.inputs, first, share.count),
                TakeColumns(values, kInputs, inputs, share.count))
          << kind.name << " from " << share.first;
      if (share.count == 448 && !kind.reordered) {
        EXPECT_EQ(part.inputs, 448) << kind.name;
      }
    }
  }
}

TEST(SplitTest, EveryQueryHeadIsOnOneRankWithItsOwnKvHead) {
  for (const HeadShape heads : {HeadShape{64, 8, 128}, {28, 4, 128}, {9, 3, 64}, {25, 25, 64}}) {
    for (int ranks = 1; ranks <= heads.query_heads; ++ranks) {
      int next = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const auto [queries, kv, shape] = ShareOfHeads(heads, rank, ranks);
        ASSERT_GT(queries.count, 0);
        ASSERT_EQ(queries.count % kv.count, 0);
        ASSERT_LE(kv.count, ShareOfHeads(heads, 0, ranks).kv.count);
        for (int i = 0; i < queries.count; ++i, ++next) {
          ASSERT_EQ(queries.first + i, next);
          ASSERT_EQ(kv.first + i / (queries.count / kv.count),
                    next / (heads.query_heads / heads.kv_heads));
        }
      }
      ASSERT_EQ(next, heads.query_heads);
    }
  }
}

}  // namespace
}  // namespace parley
