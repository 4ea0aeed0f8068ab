#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "absl/strings/str_format.h"
#include "tests/kernels/harness.h"

namespace parley {
namespace {

struct Layer {
  HeadShape heads = {4, 2, 64};
  int window = 0;
  bool rope = true;
  bool head_norms = false;
  WeightKind kind = kDense;
  std::optional<Norm::Kind> norm;
  bool fp8_kv = false;
  bool adapters = false;
  int32_t adapter = -1;  // Of the sequence.
  int unrotated_pairs = 0;
};

// One layer of attention over random tokens. Its scores are spread enough for single keys to count.
struct AttentionModel : TestModel {
  static constexpr float kScoreDeviation = 1.5f;

  explicit AttentionModel(const Layer& layer, int max_context = 512) {
    constexpr int kInputs = 128;
    Random random(11);
    const auto [query_heads, kv_heads, head_dim] = layer.heads;
    const int outputs = (query_heads + 2 * kv_heads) * head_dim;
    ToAttention to{.heads = layer.heads};
    const std::shared_ptr<Rope> rope = MakeRope(head_dim, 10000, 1.1f);
    std::fill_n(rope->frequencies.rbegin(), layer.unrotated_pairs, 0.0f);
    if (layer.rope) to.rope = rope;
    if (layer.fp8_kv) to.fp8_kv = SmallKvScales(kv_heads);
    if (layer.head_norms) {
      to.query_norm = RandomNorm(random, Norm::Kind::kRms, head_dim);
      to.key_norm = RandomNorm(random, Norm::Kind::kRms, head_dim);
    }
    qkv = {.input = Embed(DenseFrom(kInputs, random.Normals(997 * kInputs, 0, 1))),
           .weights = RandomWeights(random, layer.kind, outputs, kInputs),
           .bias = random.Normals(outputs, 0, 0.05f),
           .output = to};
    if (layer.norm) qkv.norm = RandomNorm(random, *layer.norm, kInputs);
    output = AddBuffer(BufferType::kBf16, query_heads * head_dim);
    AttentionOp attention{1.2f / std::sqrt(static_cast<float>(head_dim)), layer.window, output};
    if (layer.adapters) {
      // With FP8 KV, a product that differed at all would round apart.
      if (!layer.fp8_kv) qkv.adapters = RandomAdapters(random, qkv);
      attention.adapters = RandomAdapters(random, layer.heads);
    }
    ops = {ops[0], qkv, attention};
    limits.max_context = max_context;
    num_pages = CeilDiv(max_context, kPageTokens) + 8;
  }

  testing::AssertionResult Near(const Matrix& actual, const Matrix& expected) const {
    return AttentionNear(qkv, kScoreDeviation, actual, expected);
  }

  LinearOp qkv;
  BufferId output;
};

// Runs chunks of these sizes, over and over, until the sequence reaches `end`.
Matrix RunUpTo(Runner& runner, BufferId output, Sequence& sequence, int end,
               const std::vector<int>& sizes) {
  Matrix rows;
  for (size_t i = 0; sequence.computed < end; ++i) {
    StepPlan plan;
    const int size = std::min(sizes[i % sizes.size()], end - sequence.computed);
    AddChunk(plan, sequence, size);
    runner.Run(plan);
    rows.Append(runner.Read(output, size));
  }
  return rows;
}

// A row's number in a failure is its position.
void CheckShort(std::unique_ptr<Backend> backend, const Layer& layer, bool hide_keys = false) {
  constexpr int kLength = 150;
  const AttentionModel model(layer);
  SequenceMaker maker(model, 1);
  Sequence whole = maker.MakeRandom(kLength);
  if (hide_keys) maker.HideKeys(whole);
  Sequence pieces = maker.Make(whole.tokens);
  pieces.hidden_from = whole.hidden_from;
  whole.adapter = pieces.adapter = layer.adapter;
  Sequence for_reference = whole;

  Runner reference = LoadReference(model);
  Runner runner(std::move(backend), model);
  const Matrix expected = RunUpTo(reference, model.output, for_reference, kLength, {kLength});
  const Matrix prefilled = RunUpTo(runner, model.output, whole, kLength, {kLength});
  const Matrix chunked = RunUpTo(runner, model.output, pieces, kLength, {1, 1, 15, 46, 1, 1, 3, 7});
  ASSERT_TRUE(model.Near(prefilled, expected)) << "in one chunk";
  ASSERT_TRUE(model.Near(chunked, expected)) << "in chunks of 1, 1, 15, 46, 1, 1, 3, 7, ...";
  ASSERT_TRUE(SameBits(chunked, prefilled));
}

TEST_P(KernelTest, AttentionHeadShapes) {
  for (const int head_dim : {16, 18, 64, 80, 96, 128}) {
    for (const int ratio : {1, 3, 4, 7}) {
      if (2 * ratio * head_dim % 8 != 0) continue;
      SCOPED_TRACE(absl::StrFormat("head size %d, %d query heads a KV head", head_dim, ratio));
      CheckShort(Open(), {.heads = {2 * ratio, 2, head_dim}});
    }
  }
}

// A GPU has a kernel of its own for this.
TEST_P(KernelTest, AttentionOfManySequencesWithFp8Kv) {
  constexpr int kSequences = 70;
  for (const Layer& layer : {Layer{.heads = {32, 8, 128}, .fp8_kv = true},
                             Layer{.heads = {8, 8, 64}, .window = 70, .fp8_kv = true}}) {
    SCOPED_TRACE(absl::StrFormat("head size %d", layer.heads.head_dim));
    AttentionModel model(layer, 1024);
    model.num_pages = 200;
    model.limits.rows = 1024;
    Runner runner = Load(model);
    SequenceMaker maker(model, 1);
    StepPlan together;
    Matrix expected;
    for (int i = 0; i < kSequences; ++i) {
      // The first is long enough to be cut into items, and the second has too many rows for a warp.
      const int length = i == 0 ? 900 : i % 8 == 1 ? 190 + i : 3 + i;
      const int new_rows = i == 1 ? 30 : 1 + i % 3;
      Sequence sequence = maker.MakeRandom(length);
      if (i == 9) maker.HideKeys(sequence);
      expected.Append(RunUpTo(runner, model.output, sequence, length, {length})
                          .Slice(length - new_rows, new_rows));
      sequence.computed -= new_rows;
      AddChunk(together, sequence, new_rows);
    }
    runner.Run(together);
    EXPECT_TRUE(SameBits(runner.Read(model.output, expected.rows()), expected));
  }
}

// And one for this, whose blocks each take several items.
TEST_P(KernelTest, AttentionOfManyNewTokens) {
  for (const Layer& layer :
       {Layer{.heads = {32, 8, 128}}, Layer{.heads = {28, 4, 80}, .window = 300, .fp8_kv = true},
        Layer{.heads = {24, 24, 64}, .fp8_kv = true}, Layer{.heads = {24, 8, 18}, .window = 70}}) {
    SCOPED_TRACE(absl::StrFormat("head size %d", layer.heads.head_dim));
    AttentionModel model(layer, 2400);
    model.num_pages = 80;
    model.limits.rows = 2048;
    Runner runner = Load(model);
    SequenceMaker maker(model, 1);
    StepPlan together;
    Matrix expected;
    const int few = 64 * layer.heads.kv_heads / layer.heads.query_heads;
    for (const auto& [length, new_rows] : {std::pair(700, 691), {130, 130}, {5, 1}, {610, 400}}) {
      Sequence sequence = maker.MakeRandom(length);
      if (length == 130) maker.HideKeys(sequence);
      expected.Append(RunUpTo(runner, model.output, sequence, length, {few})
                          .Slice(length - new_rows, new_rows));
      sequence.computed -= new_rows;
      AddChunk(together, sequence, new_rows);
    }
    runner.Run(together);
    EXPECT_TRUE(SameBits(runner.Read(model.output, expected.rows()), expected));
  }
}

TEST_P(KernelTest, AttentionWithoutRope) {
  CheckShort(Open(), {.heads = {3, 3, 64}, .rope = false});
}

TEST_P(KernelTest, AttentionWithQueryAndKeyNorms) {
  for (const int head_dim : {16, 80, 128}) {
    SCOPED_TRACE(absl::StrFormat("head size %d", head_dim));
    CheckShort(Open(), {.heads = {2, 1, head_dim}, .head_norms = true});
  }
}

TEST_P(KernelTest, AttentionWithPartOfEachHeadRotated) {
  CheckShort(Open(), {.heads = {3, 1, 128}, .unrotated_pairs = 16});
}

// As in Gemma 3.
TEST_P(KernelTest, AttentionWithHeadsOf256) {
  for (const HeadShape heads : {HeadShape{4, 1, 256}, {4, 2, 256}}) {
    for (const int window : {0, 70}) {
      SCOPED_TRACE(absl::StrFormat("%d KV heads, window %d", heads.kv_heads, window));
      CheckShort(Open(), {.heads = heads, .window = window, .head_norms = true},
                 /*hide_keys=*/heads.kv_heads == 2);
    }
  }
  for (const WeightKind& kind : {kInt4, kStaticFp8}) {
    SCOPED_TRACE(kind.name);
    CheckShort(Open(),
               {.heads = {2, 1, 256}, .head_norms = true, .kind = kind, .norm = Norm::Kind::kRms});
  }
  SCOPED_TRACE("FP8 KV");
  CheckShort(Open(), {.heads = {2, 1, 256}, .window = 70, .head_norms = true, .fp8_kv = true});
}

TEST_P(KernelTest, AttentionAfterEveryKindOfProduct) {
  using OptionalNorm = std::optional<Norm::Kind>;
  for (const WeightKind& kind : kAllWeightKinds) {
    for (const OptionalNorm norm : {OptionalNorm(), {Norm::Kind::kRms}, {Norm::Kind::kLayer}}) {
      SCOPED_TRACE(absl::StrFormat("%s, %s norm", kind.name,
                                   !norm                      ? "no"
                                   : norm == Norm::Kind::kRms ? "RMS"
                                                              : "layer"));
      CheckShort(Open(), {.heads = {2, 1, 64}, .kind = kind, .norm = norm});
    }
  }
}

TEST_P(KernelTest, AttentionWindows) {
  for (const int window : {1, 5, 64, 65, 100}) {
    SCOPED_TRACE(absl::StrFormat("window %d", window));
    CheckShort(Open(), {.window = window});
  }
}

TEST_P(KernelTest, AttentionHiddenKeys) {
  for (const int window : {0, 40}) {
    SCOPED_TRACE(absl::StrFormat("window %d", window));
    CheckShort(Open(), {.window = window}, /*hide_keys=*/true);
  }
}

TEST_P(KernelTest, AdaptersOnAttention) {
  for (int32_t adapter = -1; adapter < kNumAdapters; ++adapter) {
    SCOPED_TRACE(absl::StrFormat("adapter %d", adapter));
    CheckShort(
        Open(),
        {.heads = {6, 2, 64}, .norm = Norm::Kind::kRms, .adapters = true, .adapter = adapter});
  }
}

// A prefix is neither windowed, hidden nor in FP8.
TEST_P(KernelTest, AdaptersOnEveryKindOfAttention) {
  for (const int head_dim : {16, 80, 128}) {
    SCOPED_TRACE(absl::StrFormat("head size %d", head_dim));
    CheckShort(Open(),
               {.heads = {2, 2, head_dim},
                .window = 5,
                .head_norms = head_dim == 128,
                .fp8_kv = head_dim == 80,
                .adapters = true,
                .adapter = 0},
               /*hide_keys=*/true);
  }
}

TEST_P(KernelTest, Fp8KvHeadShapes) {
  for (const int head_dim : {16, 64, 80, 128}) {
    SCOPED_TRACE(absl::StrFormat("head size %d", head_dim));
    CheckShort(Open(), {.heads = {6, 2, head_dim}, .head_norms = head_dim == 128, .fp8_kv = true});
  }
  CheckShort(Open(), {.window = 40, .rope = false, .fp8_kv = true}, /*hide_keys=*/true);
}

TEST_P(KernelTest, Fp8KvHalvesAPageAndCountsWhatItClips) {
  const AttentionModel model({.fp8_kv = true});
  const auto info_after_two_steps = [&](Runner runner) {
    Sequence sequence = SequenceMaker(model, 4).MakeRandom(101);
    RunUpTo(runner, model.output, sequence, 101, {100});
    return runner.backend().Info();
  };
  const DeviceInfo info = info_after_two_steps(Load(model));
  const int64_t expected = info_after_two_steps(LoadReference(model)).clipped_kv_values;
  EXPECT_GT(expected, 100);
  EXPECT_NEAR(info.clipped_kv_values, expected, 2);
  EXPECT_EQ(2 * info.page_bytes, Load(AttentionModel({})).backend().Info().page_bytes);
}

// The rows from each checkpoint on are compared with the reference, and decoded one by one.
void CheckLong(std::unique_ptr<Backend> backend, const Layer& layer, bool hide_keys) {
  constexpr int kLength = 4200;
  constexpr int kCheckedRows = 6;
  const AttentionModel model(layer, kLength);
  SequenceMaker maker(model, 2);
  Sequence sequence = maker.MakeRandom(kLength);
  if (hide_keys) maker.HideKeys(sequence);
  Sequence decoded = sequence;
  // With one layer, K and V do not depend on attention. So the reference can see next to nothing
  // between the checkpoints, which saves nearly all of its work.
  Sequence blind = sequence;
  blind.hidden_from.resize(kLength);
  std::iota(blind.hidden_from.begin(), blind.hidden_from.end(), 1);

  Runner reference = LoadReference(model);
  Runner runner(std::move(backend), model);
  const Matrix prefilled = RunUpTo(runner, model.output, sequence, kLength, {300, 129});
  Require(runner.backend().FillPages(0xFF));
  for (const int checkpoint : {253, 509, 1021, 2045, 3000, 4093, kLength - kCheckedRows}) {
    SCOPED_TRACE(absl::StrFormat("row 0 is position %d", checkpoint));
    const int end = checkpoint + kCheckedRows;
    RunUpTo(reference, model.output, blind, checkpoint, {300});
    RunUpTo(runner, model.output, decoded, checkpoint, {256});
    Sequence sighted = decoded;
    const Matrix expected = RunUpTo(reference, model.output, sighted, end, {kCheckedRows});
    const Matrix in_prefill = prefilled.Slice(checkpoint, kCheckedRows);
    const Matrix in_decode = RunUpTo(runner, model.output, decoded, end, {1});
    ASSERT_TRUE(model.Near(in_prefill, expected));
    ASSERT_TRUE(model.Near(in_decode, expected));
    ASSERT_TRUE(SameBits(in_decode, in_prefill));
  }
}

TEST_P(KernelTest, AttentionLongContext) {
  CheckLong(Open(), {.heads = {2, 1, 64}}, /*hide_keys=*/false);
  CheckLong(Open(), {.heads = {1, 1, 128}}, /*hide_keys=*/false);
}

TEST_P(KernelTest, AttentionLongContextWithWindowAndHiddenKeys) {
  CheckLong(Open(), {.heads = {3, 1, 16}, .window = 2100}, /*hide_keys=*/true);
}

TEST_P(KernelTest, AttentionLongContextWithHeadsOf256) {
  CheckLong(Open(), {.heads = {2, 1, 256}, .window = 1024, .head_norms = true},
            /*hide_keys=*/false);
}

TEST_P(KernelTest, Fp8KvLongContext) {
  CheckLong(Open(), {.heads = {2, 1, 64}, .fp8_kv = true}, /*hide_keys=*/false);
}

TEST_P(KernelTest, AttentionMixedBatch) {
  const AttentionModel model({.heads = {6, 2, 64}});
  SequenceMaker maker(model, 3);
  std::vector<Sequence> sequences;
  for (const int length : {200, 64, 65, 3, 130}) sequences.push_back(maker.MakeRandom(length));
  maker.HideKeys(sequences.back());
  Runner reference = LoadReference(model);
  Runner runner = Load(model);
  const std::vector<std::vector<int>> steps = {
      {130, 63, 1, 1, 90}, {1, 1, 63, 1, 1}, {1, 0, 1, 1, 1}, {68, 0, 0, 0, 38}};
  for (const std::vector<int>& sizes : steps) {
    StepPlan plan;
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (sizes[i] > 0) AddChunk(plan, sequences[i], sizes[i]);
    }
    const int rows = static_cast<int>(plan.tokens.size());
    reference.Run(plan);
    runner.Run(plan);
    EXPECT_TRUE(model.Near(runner.Read(model.output, rows), reference.Read(model.output, rows)))
        << "chunks of " << testing::PrintToString(sizes);
  }
}

}  // namespace
}  // namespace parley
