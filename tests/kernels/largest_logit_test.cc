#include <limits>
#include <numeric>

#include "tests/kernels/harness.h"

namespace parley {
namespace {

// Large enough that a GPU looks for the largest logit in a rough copy of the head first.
constexpr int kVocabulary = 99'990;
constexpr int kWidth = 1024;
constexpr int kDistinctOutputs = 997;
constexpr int kInputs = 32;

// Outputs repeat with one weight changed, by far less than 8 bits can show, or not at all. So many
// tiles nearly tie for each input, and some tie exactly.
TestModel NearTies() {
  Random random(1);
  TestModel model;
  std::vector<float> inputs = random.Normals(kInputs * kWidth, 0, 1);
  inputs[kWidth] = 300;
  inputs.back() = std::numeric_limits<float>::quiet_NaN();
  const BufferId input = model.Embed(DenseFrom(kWidth, inputs));
  const std::shared_ptr<Weights> head = RandomWeights(random, kDense, kDistinctOutputs, kWidth);
  std::vector<Bf16>& values = std::get<DenseWeights>(head->data).values;
  values.resize(size_t{kVocabulary} * kWidth);
  for (head->outputs = kDistinctOutputs; head->outputs < kVocabulary; ++head->outputs) {
    Bf16* row = &values[static_cast<size_t>(head->outputs) * kWidth];
    std::copy_n(&values[head->outputs % kDistinctOutputs * kWidth], kWidth, row);
    row[random.Below(kWidth)].bits ^= random.Below(2);
  }
  model.ops.emplace_back(
      LinearOp{input, RandomNorm(random, Norm::Kind::kRms, kWidth), head, {}, ToLogits{}});
  model.limits.samples = kInputs;
  return model;
}

TEST_P(KernelTest, GreedyTokensAreTheSameWithoutLogprobs) {
  Runner runner = Load(NearTies());
  const auto draw = [&](int first, int rows, bool needs_logprob) {
    StepPlan plan = {.tokens = std::vector<int32_t>(rows), .chunks = {{.num_rows = rows}}};
    plan.pages = {0};
    std::iota(plan.tokens.begin(), plan.tokens.end(), first);
    SampleLastChunk(plan, {.needs_logprob = needs_logprob});
    return runner.Run(plan);
  };
  const std::vector<SampleResult> expected = draw(0, kInputs, true);
  EXPECT_FALSE(expected.back().finite);
  for (const int rows : {1, 3, 8}) {
    for (int first = kInputs - rows; first >= 0; first -= rows + 2) {
      const std::vector<SampleResult> actual = draw(first, rows, false);
      for (int row = 0; row < rows; ++row) {
        EXPECT_EQ(actual[row].chosen.token, expected[first + row].chosen.token) << first + row;
        EXPECT_EQ(actual[row].finite, expected[first + row].finite) << first + row;
      }
    }
  }
}

TEST_P(KernelTest, GreedyTokensUnderMasksAreTheSameWithoutLogprobs) {
  Runner runner = Load(NearTies());
  std::vector<uint32_t> sparse(MaskWords(kVocabulary)), last_only = sparse;
  for (int token = 5; token < kVocabulary; token += 37) sparse[token / 32] |= 1u << token % 32;
  last_only.back() = 1u << (kVocabulary - 1) % 32;
  const auto draw = [&](bool needs_logprob) {
    StepPlan plan = {.tokens = {0, 1, 2, 3}, .chunks = {{.num_rows = 4}}, .pages = {0}};
    SampleLastChunk(plan, {.needs_logprob = needs_logprob});
    plan.samples[0].mask = plan.samples[1].mask = 0;
    plan.samples[3].mask = 1;
    plan.num_masks = 2;
    Require(runner.backend().Launch(plan));
    Require(runner.backend().SetMasks(std::vector<TokenMask>{sparse, last_only}));
    const std::vector<SampleResult> results = Require(runner.backend().Wait());
    std::vector<int32_t> tokens(results.size());
    for (size_t i = 0; i < results.size(); ++i) tokens[i] = results[i].chosen.token;
    return tokens;
  };
  const std::vector<int32_t> tokens = draw(false);
  EXPECT_EQ(tokens, draw(true));
  EXPECT_EQ(tokens[0] % 37, 5);
  EXPECT_EQ(tokens[3], kVocabulary - 1);
}

}  // namespace
}  // namespace parley
