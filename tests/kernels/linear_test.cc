#include <limits>
#include <numeric>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "tests/kernels/harness.h"

namespace parley {
namespace {

// Rows repeat after this many, so that the reference has little to do. No tile is a multiple of it.
constexpr int kDistinctRows = 37;
constexpr int kZeroRow = 5;

enum class Input { kFloat, kBf16, kRmsNorm, kLayerNorm };
constexpr Input kAllInputs[] = {Input::kFloat, Input::kBf16, Input::kRmsNorm, Input::kLayerNorm};
constexpr const char* kInputNames[] = {"FP32", "BF16", "RMS-normed", "layer-normed"};
constexpr const char* kActivationNames[] = {"SiLU", "ReLU", "GELU", "tanh GELU"};

std::shared_ptr<Weights> RandomInputs(Random& random, int width) {
  std::vector<float> values;
  for (int row = 0; row < kDistinctRows; ++row) {
    // Rows differ in size, so that one row's scale or norm cannot pass for another's.
    const float size = row == kZeroRow ? 0 : 0.5f + 0.03f * static_cast<float>(row);
    for (const float x : random.Normals(width, 0.2f, 1)) values.push_back(x * size);
  }
  return DenseFrom(width, values);
}

// Three tokens in a row share an adapter, or the base model.
int32_t AdapterOf(const TestModel& model, int32_t token) {
  return token / 3 % (model.num_adapters + 1) - 1;
}

StepPlan PlanFor(const TestModel& model, const std::vector<int32_t>& tokens) {
  StepPlan plan;
  SequenceMaker maker(model, 0);
  const auto* last = std::get_if<LinearOp>(&model.ops.back());
  for (auto first = tokens.begin(), end = first; first != tokens.end(); first = end) {
    while (end != tokens.end() && AdapterOf(model, *end) == AdapterOf(model, *first)) ++end;
    Sequence sequence = maker.Make({first, end});
    sequence.adapter = AdapterOf(model, *first);
    AddChunk(plan, sequence, sequence.left());
    if (last != nullptr && std::holds_alternative<ToLogits>(last->output)) SampleLastChunk(plan);
  }
  return plan;
}

// Many products of one kind of weight in one model, each with an output of its own.
class Products {
 public:
  Products(const WeightKind& kind, const std::shared_ptr<const Weights>& table)
      : kind_(kind), entries_(table->outputs), inputs_(table->inputs) {
    float_input_ = model_.Embed(table);
  }
  Products(const WeightKind& kind, int inputs)
      : Products(kind, [&] {
          Random random(inputs);
          return RandomInputs(random, inputs);
        }()) {}

  // For the products that are added from now on.
  void UseAdapters() { model_.num_adapters = kNumAdapters; }

  void AllowRows(int rows) {
    model_.limits.max_context = model_.limits.rows = model_.limits.chunks = rows;
    model_.num_pages = rows;
  }

  void AddResidual(Input input, int outputs, bool accumulate, bool bias) {
    const BufferId output = model_.Embed(RandomWeights(random_, kDense, entries_, outputs));
    Add(input, outputs, bias, ToResidual{output, accumulate}, output,
        accumulate ? "added to the residual" : "as the residual");
  }

  void AddActivation(Input input, int width, Activation activation, bool gated) {
    const BufferId output = model_.AddBuffer(BufferType::kBf16, width);
    Add(input, gated ? 2 * width : width, /*bias=*/activation != Activation::kSilu,
        ToActivation{output, activation, gated}, output,
        std::string(gated ? "gated " : "") + kActivationNames[static_cast<int>(activation)]);
  }

  void AddLogits(Input input, int outputs, bool bias) {
    Add(input, outputs, bias, ToLogits{}, std::nullopt, "as logits");
  }

  // At each number of rows, each product is near the reference and has the bits it first had.
  void Check(std::unique_ptr<Backend> backend, const std::vector<int>& row_counts) {
    std::vector<int32_t> entries(entries_);
    std::iota(entries.begin(), entries.end(), 0);
    std::vector<int32_t> adapters(entries_);
    for (const int32_t entry : entries) adapters[entry] = AdapterOf(model_, entry);
    Runner reference = LoadReference(model_);
    Runner runner(std::move(backend), model_);
    reference.Run(PlanFor(model_, entries));
    runner.Run(PlanFor(model_, entries));
    for (Case& c : cases_) {
      c.expected = Output(reference, c, entries_);
      c.tolerance =
          LinearTolerance(c.op, adapters, reference.Read(c.op.input, entries_), c.expected);
      c.first = Output(runner, c, entries_);
      Report(c, entries_, Near(c.first, c.expected, c.tolerance));
    }
    for (const int rows : row_counts) {
      std::vector<int32_t> tokens(rows);
      for (int row = 0; row < rows; ++row) tokens[row] = (row + rows) % entries_;
      runner.Run(PlanFor(model_, tokens));
      for (Case& c : cases_) {
        const Matrix actual = Output(runner, c, rows);
        Report(c, rows, Near(actual, c.expected.Pick(tokens), c.tolerance.Pick(tokens)));
        if (!c.wrong) Report(c, rows, SameBits(actual, c.first.Pick(tokens)));
      }
    }
  }

 private:
  struct Case {
    std::string name;
    LinearOp op;
    std::optional<BufferId> output;
    Matrix expected, tolerance, first;
    bool wrong = false;
  };

  static Matrix Output(Runner& runner, const Case& c, int rows) {
    return c.output ? runner.Read(*c.output, rows) : runner.ReadLogits(rows);
  }

  // One fault often breaks every case, and the first few say all that there is to say.
  void Report(Case& c, int rows, const testing::AssertionResult& result) {
    if (result) return;
    c.wrong = true;
    if (++failures_ <= 4) ADD_FAILURE() << c.name << ", " << rows << " rows: " << result.message();
  }

  // Every back end gets the same bits here: each is ReLU(1) times one product of two BF16 values.
  BufferId Bf16Input() {
    if (bf16_input_) return *bf16_input_;
    constexpr int kSourceWidth = 64;
    std::vector<float> weights(2 * inputs_ * kSourceWidth);
    std::vector<float> bias(2 * inputs_);
    for (int i = 0; i < inputs_; ++i) {
      bias[i] = 1;
      weights[(inputs_ + i) * kSourceWidth + random_.Below(kSourceWidth)] = random_.Normal();
    }
    const BufferId source = model_.Embed(RandomInputs(random_, kSourceWidth));
    bf16_input_ = model_.AddBuffer(BufferType::kBf16, inputs_);
    model_.ops.emplace_back(LinearOp{source, std::nullopt, DenseFrom(kSourceWidth, weights), bias,
                                     ToActivation{*bf16_input_, Activation::kRelu, true}});
    return *bf16_input_;
  }

  void Add(Input input, int outputs, bool bias, decltype(LinearOp::output) to,
           std::optional<BufferId> output, const std::string& purpose) {
    LinearOp op{.input = input == Input::kBf16 ? Bf16Input() : float_input_,
                .weights = RandomWeights(random_, kind_, outputs, inputs_, OutputScales::kCycled),
                .output = std::move(to)};
    if (input == Input::kRmsNorm) op.norm = RandomNorm(random_, Norm::Kind::kRms, inputs_);
    if (input == Input::kLayerNorm) op.norm = RandomNorm(random_, Norm::Kind::kLayer, inputs_);
    if (bias) op.bias = random_.Normals(outputs, 0, 0.5f);
    if (model_.num_adapters > 0) op.adapters = RandomAdapters(random_, op);
    model_.ops.emplace_back(op);
    cases_.push_back({absl::StrFormat("%s; %d %s inputs, %d outputs%s %s", kind_.name, inputs_,
                                      kInputNames[static_cast<int>(input)], outputs,
                                      bias ? " with bias" : "", purpose),
                      op, output});
  }

  Random random_{7};
  WeightKind kind_;
  int entries_;
  int inputs_;
  TestModel model_;
  BufferId float_input_;
  std::optional<BufferId> bf16_input_;
  std::vector<Case> cases_;
  int failures_ = 0;
};

std::vector<int> AllRowCounts() { return {1, 7, 17, 40, 129, 300}; }

// Also: scales follow their outputs, and a row of zeros gives exactly zeros.
TEST_P(KernelTest, LinearOddWidths) {
  for (const WeightKind& kind : kAllWeightKinds) {
    Products products(kind, 192);
    for (const int outputs : {64, 192, 576}) {
      products.AddResidual(Input::kBf16, outputs, /*accumulate=*/false, /*bias=*/false);
    }
    products.Check(Open(), AllRowCounts());
  }
}

TEST_P(KernelTest, LinearWidthsThatAreOnlyMultiplesOfEight) {
  for (const WeightKind& kind : kAllWeightKinds) {
    for (const int inputs : {8, 136, 328}) {
      Products products(kind, inputs);
      products.AddResidual(Input::kBf16, 8, /*accumulate=*/true, /*bias=*/false);
      products.AddResidual(Input::kLayerNorm, 200, /*accumulate=*/true, /*bias=*/true);
      products.AddActivation(Input::kRmsNorm, 72, Activation::kSilu, /*gated=*/true);
      products.AddLogits(Input::kRmsNorm, 51, /*bias=*/true);
      products.Check(Open(), {1, 17, 129});
    }
  }
}

// Each output is held to its one weight: the tolerance is a share of that weight alone.
TEST_P(KernelTest, LinearOfIdentityGivesTheDequantizedWeights) {
  for (const WeightKind& kind : kAllWeightKinds) {
    Products products(kind, Identity(192));
    products.AddResidual(Input::kFloat, 192, /*accumulate=*/false, /*bias=*/false);
    products.Check(Open(), {7});
  }
}

TEST_P(KernelTest, LinearEveryInputToEveryOutput) {
  for (const WeightKind& kind : kAllWeightKinds) {
    for (const Input input : kAllInputs) {
      Products products(kind, 320);
      products.AddResidual(input, 64, /*accumulate=*/true, /*bias=*/true);
      products.AddResidual(input, 64, /*accumulate=*/false, /*bias=*/false);
      for (const Activation activation :
           {Activation::kSilu, Activation::kRelu, Activation::kGelu, Activation::kGeluTanh}) {
        products.AddActivation(input, 64, activation, /*gated=*/false);
        products.AddActivation(input, 64, activation, /*gated=*/true);
      }
      products.AddLogits(input, 50, /*bias=*/input == Input::kLayerNorm);
      products.Check(Open(), {1, 7, 129});
    }
  }
}

// A GPU's blocks then take several tiles each, in two bands of rows, alone or in pairs.
TEST_P(KernelTest, LinearManyRowsAndOutputs) {
  for (const WeightKind& kind : {kDense, kInt4, kTable4, kStaticFp8, kInt8, kLlmInt8}) {
    Products products(kind, 512);
    products.AllowRows(2200);
    products.AddResidual(Input::kBf16, 1024, /*accumulate=*/true, /*bias=*/true);
    products.UseAdapters();
    products.AddActivation(Input::kRmsNorm, 1064, Activation::kSilu, /*gated=*/true);
    products.Check(Open(), {2200});
  }
}

// Inputs too few to be split give tiles of 256 rows, of which the last here is under half full.
TEST_P(KernelTest, LinearManyRowsAndOutputsOfFewInputs) {
  for (const WeightKind& kind : {kDense, kInt4, kStaticFp8, kLlmInt8}) {
    Products products(kind, 128);
    products.AllowRows(1700);
    products.AddResidual(Input::kRmsNorm, 4608, /*accumulate=*/true, /*bias=*/true);
    products.Check(Open(), {1640});
  }
}

// Narrow and deep: a GPU splits such a sum among its multiprocessors.
TEST_P(KernelTest, LinearManyInputs) {
  for (const WeightKind& kind : kAllWeightKinds) {
    Products products(kind, kind.group_size == 64 ? 4160 : 4096);
    products.AddResidual(Input::kBf16, 136, /*accumulate=*/true, /*bias=*/true);
    products.AddActivation(Input::kRmsNorm, 64, Activation::kSilu, /*gated=*/true);
    products.Check(Open(), AllRowCounts());
  }
}

// With 37 rows, row r has adapter r / 3 % 6 - 1; RandomAdapters says what each one is.
TEST_P(KernelTest, AdaptersOnEveryKindOfProduct) {
  for (const WeightKind& kind :
       {kDense, kInt4, kReorderedInt4, kUint8, kTable4, kFp8, kStaticFp8, kInt8, kLlmInt8}) {
    Products products(kind, 200);
    products.UseAdapters();
    products.AddResidual(Input::kBf16, 136, /*accumulate=*/true, /*bias=*/false);
    products.AddResidual(Input::kFloat, 64, /*accumulate=*/false, /*bias=*/true);
    products.AddActivation(Input::kRmsNorm, 72, Activation::kSilu, /*gated=*/true);
    products.AddActivation(Input::kLayerNorm, 64, Activation::kGelu, /*gated=*/false);
    products.AddLogits(Input::kRmsNorm, 51, /*bias=*/false);
    products.Check(Open(), AllRowCounts());
  }
}

TEST_P(KernelTest, AdaptersOnManyInputs) {
  Products products(kInt4, 4096);
  products.UseAdapters();
  products.AddResidual(Input::kRmsNorm, 136, /*accumulate=*/true, /*bias=*/true);
  products.Check(Open(), {1, 17, 129});
}

// Row r has about r * r / 36^2 outliers among its inputs: none, then a few, and at last all.
TEST_P(KernelTest, LinearLlmInt8WithAnyNumberOfOutliers) {
  for (const int inputs : {8, 328, 4096}) {
    Random random(inputs);
    std::vector<float> values = random.Normals(kDistinctRows * inputs, 0, 0.4f);
    for (int i = 0; i < std::ssize(values); ++i) {
      const int row = i / inputs;
      if (random.Below(36 * 36) < row * row) values[i] += values[i] < 0 ? -4 : 40;
    }
    Products products(kLlmInt8, DenseFrom(inputs, values));
    products.UseAdapters();
    products.AddResidual(Input::kFloat, 136, /*accumulate=*/true, /*bias=*/true);
    products.AddActivation(Input::kFloat, 72, Activation::kSilu, /*gated=*/true);
    products.AddActivation(Input::kRmsNorm, 64, Activation::kGelu, /*gated=*/false);
    products.AddLogits(Input::kLayerNorm, 51, /*bias=*/false);
    products.Check(Open(), AllRowCounts());
  }
}

// Through the identity, each output is what the product saw of one input.
TEST_P(KernelTest, LinearLlmInt8ChoosesOutliersByToken) {
  constexpr int kWidth = 8;
  Int8Weights identity{std::vector<int8_t>(kWidth * kWidth), std::vector<float>(kWidth, 0.5f)};
  for (int i = 0; i < kWidth; ++i) identity.values[i * kWidth + i] = 2;
  identity.outlier_threshold = 6;
  // The largest input under the threshold is 127 / 32, so the 8-bit steps are 1 / 32.
  constexpr float kTop = 127.0f / 32;
  const std::vector<float> inputs = {kTop, 0.01f, 0.02f, 1.01f, 0,    -2, 0.1f, 0.3f,
                                     kTop, 600,   0.02f, -6,    6.5f, -2, 0.1f, 3e4f,
                                     -7,   600,   9,     -6,    6,    8,  10,   -12};
  const Matrix expected{
      kWidth, {kTop, 0,  0.03125f, 1,     0,  -2,  0.09375f, 0.3125f, kTop, 600, 0.03125f, -6,
               6.5f, -2, 0.09375f, 29952, -7, 600, 9,        -6,      6,    8,   10,       -12}};
  TestModel model;
  const BufferId input = model.Embed(DenseFrom(kWidth, inputs));
  const auto weights = std::make_shared<Weights>(Weights{kWidth, kWidth, identity});
  model.ops.emplace_back(LinearOp{input, {}, weights, {}, ToLogits{}});
  const Matrix tolerance{kWidth, std::vector<float>(inputs.size(), 2e-4f)};
  const auto logits_of = [&](Runner runner) {
    runner.Run(PlanFor(model, {0, 1, 2}));
    return runner.ReadLogits(3);
  };
  EXPECT_TRUE(Near(logits_of(LoadReference(model)), expected, tolerance));
  EXPECT_TRUE(Near(logits_of(Load(model)), expected, tolerance));
}

TEST_P(KernelTest, EmbeddingsAndNormsInPlace) {
  Random random(3);
  for (const int width : {8, 200, 4096}) {
    TestModel model;
    model.limits.max_context = 64;
    const auto table = RandomInputs(random, width);
    const auto positions = RandomWeights(random, kDense, 66, width);
    const BufferId sum = model.Embed(table);
    model.ops.emplace_back(EmbedOp{positions, 2, sum, /*accumulate=*/true});
    const BufferId scaled = model.Embed(table);
    std::get<EmbedOp>(model.ops.back()).scale = 33.941125f;
    std::vector<BufferId> normed;
    for (const Norm::Kind kind : {Norm::Kind::kRms, Norm::Kind::kLayer}) {
      normed.push_back(model.Embed(table));
      model.ops.emplace_back(NormOp{RandomNorm(random, kind, width), normed.back()});
      normed.push_back(model.Embed(positions));
      const BufferId added = model.Embed(table);
      model.ops.emplace_back(NormOp{RandomNorm(random, kind, width), added, normed.back()});
    }
    StepPlan plan = PlanFor(model, random.Permutation(kDistinctRows));
    plan.chunks[0].first_position = 64 - kDistinctRows;
    Runner reference = LoadReference(model);
    Runner runner = Load(model);
    reference.Run(plan);
    runner.Run(plan);
    for (const BufferId exact : {sum, scaled}) {
      EXPECT_TRUE(
          SameBits(runner.Read(exact, kDistinctRows), reference.Read(exact, kDistinctRows)));
    }
    const Matrix tolerance{width, std::vector<float>(kDistinctRows * width, 2e-5f)};
    for (const BufferId buffer : normed) {
      EXPECT_TRUE(Near(runner.Read(buffer, kDistinctRows), reference.Read(buffer, kDistinctRows),
                       tolerance));
    }
  }
}

// 300 squared and 80,000 are both beyond FP16.
TEST_P(KernelTest, NothingOverflowsAsFp16Does) {
  constexpr int kWidth = 64;
  const auto filled = [](float value) { return Matrix{kWidth, std::vector<float>(kWidth, value)}; };
  const Norm unit{Norm::Kind::kRms, 1e-6f, filled(1).values};
  TestModel model;
  const BufferId large = model.Embed(DenseFrom(kWidth, filled(300).values));
  const BufferId projected = model.AddBuffer(BufferType::kFloat, kWidth);
  model.ops.emplace_back(LinearOp{large, unit, Identity(kWidth), {}, ToResidual{projected, false}});
  model.ops.emplace_back(NormOp{unit, large});

  const BufferId input = model.Embed(DenseFrom(kWidth, filled(25).values));
  const BufferId residual = model.AddBuffer(BufferType::kFloat, kWidth);
  const auto weights = DenseFrom(kWidth, std::vector<float>(kWidth * kWidth, 25));
  for (const bool accumulate : {false, true}) {
    model.ops.emplace_back(LinearOp{input, {}, weights, {}, ToResidual{residual, accumulate}});
  }
  Runner runner = Load(model);
  runner.Run(PlanFor(model, {0}));
  EXPECT_TRUE(Near(runner.Read(large, 1), filled(1), filled(1e-5f)));
  EXPECT_TRUE(Near(runner.Read(projected, 1), filled(1), filled(1e-5f)));
  EXPECT_TRUE(SameBits(runner.Read(residual, 1), filled(80000)));
}

// Rounding to 8 bits must not turn a NaN into a number, or pass it to another row.
TEST_P(KernelTest, LinearKeepsNanInItsOwnRow) {
  Random random(4);
  std::vector<float> values = random.Normals(2 * 128, 0, 1);
  values[70] = std::numeric_limits<float>::quiet_NaN();
  for (const WeightKind& kind : kAllWeightKinds) {
    TestModel model;
    const BufferId input = model.Embed(DenseFrom(128, values));
    model.ops.emplace_back(
        LinearOp{input, {}, RandomWeights(random, kind, 64, 128), {}, ToLogits{}});
    const std::vector<SampleResult> results = Load(model).Run(PlanFor(model, {0, 1}));
    EXPECT_FALSE(results.at(0).finite) << kind.name;
    EXPECT_TRUE(results.at(1).finite) << kind.name;
  }
}

// On a GPU the first product rounds the second's input.
TEST_P(KernelTest, LinearKeepsNanThroughAFixedInt8Scale) {
  Random random(4);
  std::vector<float> values = random.Normals(2 * 128, 0, 1);
  values[70] = std::numeric_limits<float>::quiet_NaN();
  TestModel model;
  const BufferId input = model.Embed(DenseFrom(128, values));
  const BufferId residual = model.Embed(RandomWeights(random, kDense, 2, 64));
  const BufferId inner = model.AddBuffer(BufferType::kBf16, 128);
  const auto add = [&](BufferId from, const WeightKind& kind, int outputs, int inputs, auto to) {
    model.ops.emplace_back(
        LinearOp{from, {}, RandomWeights(random, kind, outputs, inputs), {}, to});
  };
  add(input, kDense, 128, 128, ToActivation{inner, Activation::kRelu});
  add(inner, {.family = kInt8.family, .input_scale = 0.02f}, 64, 128, ToResidual{residual});
  add(residual, kDense, 64, 64, ToLogits{});
  const std::vector<SampleResult> results = Load(model).Run(PlanFor(model, {0, 1}));
  EXPECT_FALSE(results.at(0).finite);
  EXPECT_TRUE(results.at(1).finite);
}

TEST_P(KernelTest, LinearDoesNotReadAnFp8NanAsANumber) {
  Random random(5);
  const auto weights = RandomWeights(random, kFp8, 64, 128);
  std::get<Fp8Weights>(weights->data).values[1000] = {0x7F};
  TestModel model;
  const BufferId input = model.Embed(RandomInputs(random, 128));
  model.ops.emplace_back(LinearOp{input, {}, weights, {}, ToLogits{}});
  EXPECT_FALSE(Load(model).Run(PlanFor(model, {0})).at(0).finite);
}

}  // namespace
}  // namespace parley
