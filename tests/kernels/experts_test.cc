#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

#include "absl/strings/str_format.h"
#include "kernels/dequantize.h"
#include "kernels/reference/arithmetic.h"
#include "tests/kernels/harness.h"

namespace parley {
namespace {

using testing::HasSubstr;

constexpr int kTokens = 48;

// One mixture over random tokens, written to a buffer of its own.
struct ExpertsModel : TestModel {
  ExpertsModel(const WeightKind& kind, const ExpertsShape& shape, int width = 128) {
    Random random(21);
    inputs = DenseFrom(width, random.Normals(kTokens * width, 0, 3));
    const BufferId input = Embed(inputs);
    output = AddBuffer(BufferType::kFloat, width);
    ops.emplace_back(RandomExperts(random, kind, shape, input, width));
    op().output = {output, /*accumulate=*/false};
  }

  ExpertsOp& op() { return std::get<ExpertsOp>(ops.back()); }

  Matrix Run(Runner& runner, const std::vector<int32_t>& tokens) const {
    Sequence sequence = SequenceMaker(*this, 1).Make(tokens);
    StepPlan plan;
    AddChunk(plan, sequence, sequence.left());
    runner.Run(plan);
    return runner.Read(output, static_cast<int>(tokens.size()));
  }

  // Those whose choice of experts no rounding of the router's input can change.
  std::vector<int32_t> ClearlyRoutedTokens() {
    std::vector<int32_t> tokens;
    std::vector<float> x(inputs->inputs);
    std::vector<float> w(inputs->inputs);
    for (int32_t token = 0; token < kTokens; ++token) {
      Dequantize(*inputs, token, x);
      reference::Normalize(op().norm, x);
      std::vector<double> logits = {-1e9};
      for (int expert = 0; expert < op().router->outputs; ++expert) {
        Dequantize(*op().router, expert, w);
        logits.push_back(reference::Dot(x, w));
      }
      std::sort(logits.begin(), logits.end(), std::greater<>());
      // An exact tie comes from equal weights, so every back end sees it.
      const double gap = logits[op().experts_per_token - 1] - logits[op().experts_per_token];
      if (gap == 0 || gap > 0.02) tokens.push_back(token);
    }
    return tokens;
  }

  std::shared_ptr<Weights> inputs;
  BufferId output;
};

// A row passes three roundings: of the input, of the activation and, for some, of the weights.
double RowTolerance(const WeightKind& kind) {
  return kind.family == kDense.family ? 0.012 : kind.family == kFp8.family ? 0.14 : 0.05;
}

void CheckAgainstReference(std::unique_ptr<Backend> backend, ExpertsModel& model,
                           const WeightKind& kind) {
  const std::vector<int32_t> tokens = model.ClearlyRoutedTokens();
  ASSERT_GT(tokens.size(), kTokens / 2);
  Runner reference = LoadReference(model);
  Runner runner(std::move(backend), model);
  const Matrix expected = model.Run(reference, tokens);
  const Matrix actual = model.Run(runner, tokens);
  for (int row = 0; row < expected.rows(); ++row) {
    const Matrix wanted = expected.Slice(row, 1);
    if (std::ranges::count(wanted.values, 0.0f) == wanted.width) {
      ASSERT_EQ(actual.Slice(row, 1).values, wanted.values)
          << "row " << row << " has no expert here";
    } else {
      ASSERT_LT(RelativeError(actual.Slice(row, 1), wanted), RowTolerance(kind)) << "row " << row;
    }
  }
}

TEST_P(KernelTest, ExpertsOfEveryKind) {
  for (const WeightKind& kind : kAllWeightKinds) {
    if (kind.reordered || kind.outlier_threshold) continue;
    SCOPED_TRACE(kind.name);
    ExpertsModel model(kind, {.experts = 4, .per_token = 2, .inner = 192}, 256);
    CheckAgainstReference(Open(), model, kind);
  }
}

TEST_P(KernelTest, ExpertsOfManyShapes) {
  for (const auto& [shape, width] : {std::pair{ExpertsShape{1, 1, 8}, 8},
                                     {{3, 3, 72}, 200},
                                     {{8, 1, 24}, 64},
                                     {{128, 8, 32}, 64},
                                     {{160, 6, 8}, 40},
                                     {{3, 2, 768}, 2048}}) {
    for (const bool renormalize : {false, true}) {
      const WeightKind& kind = renormalize && width > 8 ? kInt4 : kDense;
      SCOPED_TRACE(absl::StrFormat("%d of %d experts of %d x %d, %s, renormalized: %d",
                                   shape.per_token, shape.experts, shape.inner, width, kind.name,
                                   renormalize));
      ExpertsModel model(kind, shape, width);
      model.op().renormalize = renormalize;
      CheckAgainstReference(Open(), model, kind);
    }
  }
}

TEST_P(KernelTest, ExpertsTieToTheLowestIndex) {
  ExpertsModel model(kDense, {.experts = 6, .per_token = 3});
  // Experts i and i + 3 tie, and the third choice splits such a pair.
  auto router = std::make_shared<Weights>(*model.op().router);
  std::vector<Bf16>& values = std::get<DenseWeights>(router->data).values;
  // Distinct pairs lie far apart: the second has the first's weights negated, and the third none.
  for (int i = 0; i < 6 * router->inputs; ++i) {
    const float factor[] = {1, -1, 0};
    values[i] = ToBf16(ToFloat(values[i % router->inputs]) * factor[i / router->inputs % 3]);
  }
  model.op().router = router;
  CheckAgainstReference(Open(), model, kDense);
}

TEST_P(KernelTest, ExpertsThatAnotherRankHoldsAddNothing) {
  for (const WeightKind& kind : {kDense, kInt4, kStaticFp8}) {
    SCOPED_TRACE(kind.name);
    ExpertsModel model(kind, {.experts = 8, .per_token = 2});
    for (const int expert : {0, 1, 2, 4, 7})
      model.op().gate_up[expert] = model.op().down[expert] = nullptr;
    CheckAgainstReference(Open(), model, kind);
    // Some of these steps reach no expert at all.
    Runner runner = Load(model);
    std::vector<int32_t> tokens(kTokens);
    std::iota(tokens.begin(), tokens.end(), 0);
    const Matrix together = model.Run(runner, tokens);
    for (const int32_t token : tokens)
      ASSERT_EQ(model.Run(runner, {token}).values, together.Slice(token, 1).values);
  }
}

TEST_P(KernelTest, ExpertsAddToTheirOwnInput) {
  ExpertsModel model(kDense, {});
  model.output = model.op().input;
  model.op().output = {model.output};
  model.op().activation = Activation::kGeluTanh;
  CheckAgainstReference(Open(), model, kDense);
}

TEST_P(KernelTest, ExpertsGiveTheSameBitsInAnyBatch) {
  for (const WeightKind& kind : {kDense, kInt4, kBlockFp8, kFp8, kStaticFp8, kInt8}) {
    SCOPED_TRACE(kind.name);
    const ExpertsModel model(kind, {.experts = 12, .per_token = 4, .inner = 128}, 256);
    Runner runner = Load(model);
    Matrix alone;
    for (int32_t token = 0; token < kTokens; ++token) alone.Append(model.Run(runner, {token}));
    Random random(22);
    for (const int rows : {2, 7, 16, 65, 300}) {
      // With one token, all the rows go to the same experts.
      for (const int distinct : {1, kTokens}) {
        const std::vector<int32_t> tokens = random.Integers(rows, distinct);
        ASSERT_TRUE(SameBits(model.Run(runner, tokens), alone.Pick(tokens)))
            << rows << " rows of " << distinct << " tokens";
      }
    }
  }
}

TEST_P(KernelTest, ExpertsKeepNanToItsOwnRow) {
  for (const WeightKind& kind : {kDense, kInt4, kStaticFp8}) {
    SCOPED_TRACE(kind.name);
    const ExpertsModel model(kind, {});
    std::get<DenseWeights>(model.inputs->data).values[5] =
        ToBf16(std::numeric_limits<float>::quiet_NaN());
    Runner runner = Load(model);
    const Matrix mixed = model.Run(runner, {1, 0, 2});
    EXPECT_THAT(mixed.Slice(1, 1).values, testing::Each(testing::IsNan()));
    EXPECT_TRUE(SameBits(mixed.Pick({0, 2}), model.Run(runner, {1, 2})));
  }
}

TEST_P(KernelTest, RefusesExpertsThatDoNotFitTogether) {
  Random random(23);
  const auto refusal = [&](const std::function<void(ExpertsOp&)>& spoil) {
    ExpertsModel model(kFp8, {.experts = 3, .per_token = 2, .inner = 64});
    spoil(model.op());
    const std::unique_ptr<Backend> backend = Open();
    for (const BufferShape& buffer : model.buffers) backend->AddBuffer(buffer.type, buffer.width);
    return backend->Append(model.op()).ToString();
  };
  const auto with_down = [&](const WeightKind& kind, int inner) {
    return refusal([&](ExpertsOp& op) { op.down[1] = RandomWeights(random, kind, 128, inner); });
  };
  EXPECT_THAT(with_down(kFp8, 72), HasSubstr("expert 1: the number of inputs is 72"));
  EXPECT_THAT(with_down(kDense, 64), HasSubstr("expert 1: it is not quantized as"));
  EXPECT_THAT(with_down(kStaticFp8, 64), HasSubstr("expert 1: it is not quantized as"));
  EXPECT_THAT(with_down(kLlmInt8, 64), HasSubstr("cannot have an outlier threshold"));
  EXPECT_THAT(with_down(kReorderedInt4, 64), HasSubstr("desc_act"));
  EXPECT_THAT(refusal([](ExpertsOp& op) { op.experts_per_token = 4; }), HasSubstr("from 1 to 3"));
  EXPECT_THAT(refusal([](ExpertsOp& op) { op.down[2] = nullptr; }), HasSubstr("only one of its"));
  EXPECT_THAT(refusal([](ExpertsOp& op) { op.gate_up = op.down = {3, nullptr}; }),
              HasSubstr("no expert has weights"));
}

}  // namespace
}  // namespace parley
