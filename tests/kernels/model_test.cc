#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <limits>
#include <string>
#include <thread>

#include "kernels/devices.h"
#include "tests/kernels/harness.h"

namespace parley {
namespace {

using testing::HasSubstr;

constexpr int kLength = 140;
constexpr int kTop = 3;
constexpr SampleRequest kRequest = {
    .params = {.seed = 5, .temperature = 0.9f, .top_p = 0.9f, .top_k = 100}, .top_logprobs = kTop};

struct Outputs {
  Matrix logits;
  Matrix samples;
};

testing::AssertionResult Same(const Outputs& actual, const Outputs& expected) {
  testing::AssertionResult logits = SameBits(actual.logits, expected.logits);
  if (!logits) return logits << " in the logits";
  return SameBits(actual.samples, expected.samples) << " in the samples";
}

// Adds other work to a plan, before and after the sequence under test.
using Neighbours = std::function<void(StepPlan&)>;

// Runs the rest of a sequence in chunks of these sizes, over and over, and samples every row.
Outputs RunRest(
    Runner& runner, Sequence sequence, const std::vector<int>& sizes,
    const Neighbours& add_neighbours = [](StepPlan&) {}) {
  Outputs outputs;
  for (size_t i = 0; sequence.left() > 0; ++i) {
    const int size = std::min(sizes[i % sizes.size()], sequence.left());
    StepPlan plan;
    add_neighbours(plan);
    const int first = static_cast<int>(plan.samples.size());
    AddChunk(plan, sequence, size);
    SampleLastChunk(plan, kRequest);
    add_neighbours(plan);
    outputs.samples.Append(AsMatrix(runner.Run(plan), kTop).Slice(first, size));
    outputs.logits.Append(runner.ReadLogits(first + size).Slice(first, size));
  }
  return outputs;
}

void Prefill(Runner& runner, Sequence& sequence, int rows) {
  StepPlan plan;
  AddChunk(plan, sequence, rows);
  EXPECT_TRUE(runner.Run(plan).empty());
}

// `noise` is what one product may differ by from the reference: 0.4% from BF16, and 0.7% from 8-bit
// blocks. Once the inputs of a rounding differ at all they round apart, by up to its own noise: 1%
// for INT8 and 3.6% for FP8.
void ForEachModel(const std::function<void(const TestModel&, double noise)>& check) {
  const auto run = [&](const WeightKind& kind, bool like_opt, double noise,
                       DecoderShape shape = {}) {
    SCOPED_TRACE(std::string(kind.name) + (like_opt ? ", like OPT" : ", like Llama") +
                 (shape.fp8_kv ? ", FP8 KV" : "") + (shape.adapters ? ", adapters" : "") +
                 (shape.added_norms ? ", added norms" : "") + (shape.experts ? ", experts" : ""));
    if (like_opt) {
      shape.hidden = 128;
      shape.intermediate = 192;
      shape.heads = {2, 2, 64};
    }
    check(like_opt ? OptLike(kind, shape) : LlamaLike(kind, shape), noise);
  };
  for (const bool like_opt : {false, true}) {
    run(kDense, like_opt, 0.004);
    run(kInt4, like_opt, 0.007);
    run(like_opt ? kStaticFp8 : kFp8, like_opt, 0.036);
    run(like_opt ? kUint8 : kTable4, like_opt, 0.007);
    run(kLlmInt8, like_opt, 0.01, {.adapters = !like_opt});
    run(like_opt ? kInt8 : kBlockFp8, like_opt, 0.01);
    run(like_opt ? kFp8 : kStaticFp8, like_opt, 0.036, {.fp8_kv = true});
    run(like_opt ? kInt8 : kReorderedInt4, like_opt, 0.01, {.adapters = true});
  }
  run(kDense, false, 0.004, {.heads = {2, 1, 256}, .added_norms = true});
  // Every expert is chosen, since a near tie could go either way.
  run(kInt4, false, 0.007, {.experts = ExpertsShape{.experts = 3, .per_token = 3}});
}

TEST_P(KernelTest, ModelMatchesTheReference) {
  ForEachModel([](const TestModel& model, double noise) {
    const Sequence sequence = SequenceMaker(model, 1).MakeRandom(80);
    Runner reference = LoadReference(model);
    Runner runner = Load(model);
    // Nine products in a row triple one's noise.
    EXPECT_LT(RelativeError(RunRest(runner, sequence, {70, 1}).logits,
                            RunRest(reference, sequence, {80}).logits),
              1.5 * 3 * noise);
  });
}

TEST_P(KernelTest, SameBitsInPrefillDecodeAndAnyChunks) {
  ForEachModel([](const TestModel& model, double /*noise*/) {
    SequenceMaker maker(model, 2);
    const Sequence sequence = maker.MakeRandom(kLength);
    Runner runner = Load(model);
    const Outputs prefilled = RunRest(runner, sequence, {kLength});
    for (const std::vector<int>& sizes : {std::vector<int>{1}, {7, 2, 16, 3, 33}, {64}, {129, 8}}) {
      ASSERT_TRUE(Same(RunRest(runner, maker.Make(sequence.tokens), sizes), prefilled))
          << "chunks of " << testing::PrintToString(sizes);
    }
  });
}

TEST_P(KernelTest, SameBitsWhenOnlyTheSamplesMatter) {
  ForEachModel([](const TestModel& model, double /*noise*/) {
    Runner runner = Load(model);
    const auto logits = [&](bool keeps_buffers) {
      Require(runner.backend().FillPages(0xFF));
      SequenceMaker maker(model, 2);
      Sequence sequences[] = {maker.MakeRandom(1), maker.MakeRandom(2), maker.MakeRandom(270),
                              maker.MakeRandom(9)};
      StepPlan first = {.keeps_buffers = keeps_buffers}, second = first;
      AddChunk(first, sequences[2], 130);
      runner.Run(first);
      for (Sequence& sequence : sequences) {
        AddChunk(second, sequence, sequence.left());
        second.samples.push_back({.row = static_cast<int32_t>(second.tokens.size()) - 1});
      }
      runner.Run(second);
      return runner.ReadLogits(std::size(sequences));
    };
    EXPECT_TRUE(SameBits(logits(false), logits(true)));
  });
}

TEST_P(KernelTest, SameBitsAloneAndInABusyBatch) {
  struct Crowd {
    int decoding;
    int prefill_rows;
  };
  ForEachModel([](const TestModel& model, double /*noise*/) {
    Runner runner = Load(model);
    for (const Crowd crowd : {Crowd{2, 0}, Crowd{5, 9}, Crowd{1, 70}, Crowd{66, 0}}) {
      SequenceMaker maker(model, 3);
      Sequence sequence = maker.MakeRandom(72);
      // The base model must not notice its neighbours' adapters either.
      if (crowd.prefill_rows == 0) sequence.adapter = -1;
      Prefill(runner, sequence, 62);
      const Outputs alone = RunRest(runner, sequence, {10});
      sequence.pages = maker.Make(sequence.tokens).pages;
      sequence.computed = 0;
      Prefill(runner, sequence, 62);

      // Two crowds a step, one on each side, and three steps.
      std::vector<Sequence> others(2 * (crowd.decoding + 1));
      for (size_t i = 0; i < others.size(); ++i) {
        others[i] = maker.MakeRandom(i % (crowd.decoding + 1) == 0 ? 3 * crowd.prefill_rows : 3);
        others[i].adapter = static_cast<int32_t>(i) % (model.num_adapters + 1) - 1;
      }
      size_t next = 0;
      const auto add_crowd = [&](StepPlan& plan) {
        for (int i = 0; i <= crowd.decoding; ++i) {
          Sequence& other = others[next++ % others.size()];
          if (other.left() > 0) AddChunk(plan, other, i == 0 ? crowd.prefill_rows : 1);
          if (i > 0) SampleLastChunk(plan);
        }
      };
      ASSERT_TRUE(Same(RunRest(runner, sequence, {1, 1, 8}, add_crowd), alone))
          << "on each side, " << crowd.decoding << " decoding and " << crowd.prefill_rows
          << " rows of prefill";
    }
  });
}

TEST_P(KernelTest, AdaptersSetBetweenStepsGiveTheBitsOfAppendedOnes) {
  for (TestModel model :
       {LlamaLike(kInt4, {.adapters = true}), OptLike(kFp8, {.adapters = true})}) {
    Sequence sequence = SequenceMaker(model, 6).MakeRandom(20);
    const auto run = [&](Runner& runner, int32_t index) {
      sequence.adapter = index;
      return RunRest(runner, sequence, {17, 1});
    };
    Runner appended = Load(model);
    std::vector<ModelAdapter> adapters(kNumAdapters);
    for (Op& op : model.ops) {
      for (int i = 0; i < kNumAdapters; ++i) adapters[i].Gather(op, i);
      if (auto* linear = std::get_if<LinearOp>(&op)) linear->adapters.clear();
      if (auto* attention = std::get_if<AttentionOp>(&op)) attention->adapters.clear();
    }
    Runner late = Load(model);
    Backend& backend = late.backend();
    const int64_t bare_bytes = backend.Info().weight_bytes;
    const Outputs base = run(late, -1);

    // Each takes the place of the one before, after steps of the same shapes have run.
    Require(backend.SetAdapter(0, adapters[1]));
    for (int32_t i = 0; i < kNumAdapters; ++i) {
      Require(backend.SetAdapter(2, adapters[i]));
      EXPECT_TRUE(Same(run(late, 2), run(appended, i))) << "adapter " << i;
      EXPECT_TRUE(Same(run(late, 0), run(appended, 1))) << "beside adapter " << i;
      EXPECT_TRUE(Same(run(late, -1), base)) << "beside adapter " << i;
    }
    ModelAdapter misfit = adapters[0];
    std::swap(misfit.products[0], misfit.products[1]);
    EXPECT_TRUE(absl::IsInvalidArgument(backend.SetAdapter(0, misfit)));
    EXPECT_TRUE(Same(run(late, 0), run(appended, 1)));

    EXPECT_GT(backend.Info().weight_bytes, bare_bytes);
    for (const int32_t index : {0, 2}) Require(backend.SetAdapter(index, {}));
    EXPECT_TRUE(Same(run(late, 2), base));
    EXPECT_EQ(backend.Info().weight_bytes, bare_bytes);
  }
}

TEST_P(KernelTest, StaleNanInUnusedSlotsChangesNothing) {
  const TestModel model = LlamaLike(kDense);
  const Sequence sequence = SequenceMaker(model, 4).MakeRandom(17);
  Runner runner = Load(model);
  Require(runner.backend().FillPages(0));
  const Outputs clean = RunRest(runner, sequence, {17});
  for (const int size : {17, 1}) {
    Require(runner.backend().FillPages(0xFF));
    EXPECT_TRUE(Same(RunRest(runner, sequence, {size}), clean)) << "chunks of " << size;
  }
}

TEST_P(KernelTest, NonFiniteLogitsFailOnlyTheirOwnSequence) {
  for (const WeightKind& kind : {kDense, kInt4, kFp8, kInt8}) {
    SCOPED_TRACE(kind.name);
    // Only the cache carries the NaN on to the next token, in FP8 too.
    TestModel model = LlamaLike(kind, {.fp8_kv = kind.family == WeightKind::Family::kFp8});
    auto& embed = std::get<EmbedOp>(model.ops[0]);
    auto table = std::make_shared<Weights>(*embed.table);
    std::get<DenseWeights>(table->data).values[3] = ToBf16(std::numeric_limits<float>::quiet_NaN());
    embed.table = table;
    SequenceMaker maker(model, 5);
    Sequence broken = maker.Make({1, 0, 2});
    Sequence healthy = maker.Make({1, 3, 2});
    Runner runner = Load(model);
    const Outputs alone = RunRest(runner, healthy, {3});

    StepPlan plan;
    for (Sequence* sequence : {&broken, &healthy}) {
      AddChunk(plan, *sequence, 3);
      SampleLastChunk(plan, kRequest);
    }
    const std::vector<SampleResult> results = runner.Run(plan);
    EXPECT_FALSE(results.at(2).finite);
    EXPECT_EQ(results.at(2).chosen.token, 0);
    EXPECT_TRUE(SameBits(AsMatrix(results, kTop).Slice(3, 3), alone.samples));
  }
}

TEST_P(KernelTest, PageCopiesForkASequence) {
  const TestModel model = LlamaLike(kDense);
  SequenceMaker maker(model, 6);
  Sequence parent = maker.MakeRandom(kLength);
  Runner runner = Load(model);
  Prefill(runner, parent, 100);
  Sequence fork = maker.Make(parent.tokens);
  fork.computed = 100;
  const auto copy_once = [&, copied = false](StepPlan& plan) mutable {
    if (!copied) plan.copies = {{parent.pages[0], fork.pages[0]}, {parent.pages[1], fork.pages[1]}};
    copied = true;
  };
  const Outputs forked = RunRest(runner, fork, {1, 39}, copy_once);
  EXPECT_TRUE(Same(forked, RunRest(runner, parent, {40})));
}

TEST_P(KernelTest, Fp8KvRangesAreMeasuredOnWrittenSlotsAlone) {
  const TestModel model = LlamaLike(kDense);
  const auto ranges_of = [&](Runner runner) {
    Sequence sequence = SequenceMaker(model, 11).MakeRandom(70);
    Prefill(runner, sequence, 70);
    Matrix ranges;
    for (const int tokens : {1, 70})
      ranges.Append({8, Require(runner.backend().ReadKvRanges(sequence.pages, tokens))});
    return ranges;
  };
  EXPECT_TRUE(
      Near(ranges_of(Load(model)), ranges_of(LoadReference(model)), {8, std::vector(16, 0.07f)}));
}

void AwaitTransfers(Backend& backend, TransferDirection direction, int64_t count) {
  for (int i = 0; i < 30000 && Require(backend.FinishedTransfers(direction)) < count; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  ASSERT_EQ(Require(backend.FinishedTransfers(direction)), count);
}

TEST_P(KernelTest, PagesSurviveATripToTheHost) {
  const TestModel model = LlamaLike(kDense);
  SequenceMaker maker(model, 7);
  Sequence sequence = maker.MakeRandom(kLength);
  Runner runner = Load(model);
  Backend& backend = runner.backend();
  const int64_t page_bytes = backend.Info().page_bytes;
  const std::shared_ptr<std::byte> host = Require(backend.AllocateHost(2 * page_bytes));
  const auto transfer = [&](TransferDirection direction, const Sequence& owner) {
    for (const int i : {0, 1}) {
      const PageTransfer page{owner.pages[i], host.get() + i * page_bytes};
      Require(backend.StartTransfer(direction, {&page, 1}));
    }
  };

  // The transfers start while the step that writes their pages is in flight.
  StepPlan plan;
  AddChunk(plan, sequence, 100);
  Require(backend.Launch(plan));
  transfer(TransferDirection::kToHost, sequence);
  Require(backend.Wait());
  AwaitTransfers(backend, TransferDirection::kToHost, 2);
  const Outputs expected = RunRest(runner, sequence, {40});

  Require(backend.FillPages(0xFF));
  sequence.pages = maker.Make(sequence.tokens).pages;
  transfer(TransferDirection::kToDevice, sequence);
  AwaitTransfers(backend, TransferDirection::kToDevice, 2);
  EXPECT_TRUE(Same(RunRest(runner, sequence, {40}), expected));
}

// Three sequences generate, in an order that turns at each step.
Matrix Generate(Runner& runner, const TestModel& model, bool plan_ahead) {
  constexpr int kSteps = 8;
  constexpr int kPrompt = 60;
  SequenceMaker maker(model, 8);
  std::vector<Sequence> sequences(3);
  for (Sequence& sequence : sequences) sequence = maker.MakeRandom(kPrompt + kSteps);
  std::vector<SampleResult> results;
  const auto wait = [&] {
    for (const SampleResult& result : Require(runner.backend().Wait())) results.push_back(result);
  };
  for (int step = 0; step < kSteps; ++step) {
    StepPlan plan;
    for (int i = 0; i < 3; ++i) {
      Sequence& sequence = sequences[(i + step) % 3];
      const int sample_before = (i + 1) % 3;
      SampleRequest request{.params = {.seed = 9, .temperature = 1, .presence_penalty = 100},
                            .first_penalty = static_cast<int32_t>(plan.penalties.size())};
      if (step > 0 && plan_ahead) {
        sequence.tokens[sequence.computed] = PendingToken(sample_before);
        request.penalize_input = true;
      } else if (step > 0) {
        const int32_t token = results[(step - 1) * 3 + sample_before].chosen.token;
        sequence.tokens[sequence.computed] = token;
        plan.penalties.push_back({token, 1});
        request.num_penalties = 1;
      }
      const int rows = step == 0 ? kPrompt : 1;
      request.row = AddChunk(plan, sequence, rows) + rows - 1;
      request.position = sequence.computed;
      plan.samples.push_back(request);
    }
    Require(runner.backend().Launch(plan));
    if (step > 0 || !plan_ahead) wait();
  }
  if (plan_ahead) wait();
  return AsMatrix(results, 0);
}

TEST_P(KernelTest, PendingTokensWithTwoStepsInFlight) {
  const TestModel model = LlamaLike(kInt4);
  Runner runner = Load(model);
  const Matrix step_by_step = Generate(runner, model, /*plan_ahead=*/false);
  Require(runner.backend().FillPages(0xFF));
  EXPECT_TRUE(SameBits(Generate(runner, model, /*plan_ahead=*/true), step_by_step));
}

TEST_P(KernelTest, WeightsStayQuantizedAndATiedHeadIsStoredOnce) {
  const DecoderShape shape{1, 512, 1024, {4, 2, 128}, 4096};
  const double table_bytes = 2.0 * 4096 * 512;
  const double layer_weights = 512.0 * (1024 + 512 + 3 * 1024);
  for (const auto& [kind, bytes] : {std::pair{kDense, 2.0},
                                    {kInt4, 0.5},
                                    {kFp8, 1.0},
                                    {kInt8, 1.0},
                                    {kUint8, 1.0},
                                    {kLlmInt8, 1.0},
                                    {kTable4, 0.5}}) {
    const auto stored =
        static_cast<double>(Load(LlamaLike(kind, shape)).backend().Info().weight_bytes);
    EXPECT_NEAR(stored / (table_bytes + layer_weights * bytes), 1.05, 0.051) << kind.name;
  }
}

TEST_P(KernelTest, RefusesAPlanThatWouldReadOutOfBounds) {
  const TestModel model = LlamaLike(kDense, {.layers = 1});
  const auto refusal = [&](const std::function<void(StepPlan&)>& spoil) {
    Sequence sequence = SequenceMaker(model, 9).MakeRandom(70);
    StepPlan plan;
    AddChunk(plan, sequence, 70);
    SampleLastChunk(plan);
    spoil(plan);
    return Load(model).backend().Launch(plan).ToString();
  };
  EXPECT_THAT(refusal([](StepPlan& p) { p.tokens[3] = 300; }), HasSubstr("a token is 300"));
  EXPECT_THAT(refusal([](StepPlan& p) { p.tokens[3] = PendingToken(0); }),
              HasSubstr("token is -1"));
  EXPECT_THAT(refusal([](StepPlan& p) { p.tokens.resize(301); }), HasSubstr("rows is 301"));
  EXPECT_THAT(refusal([](StepPlan& p) { p.pages[1] = 200; }), HasSubstr("page id is 200"));
  EXPECT_THAT(refusal([](StepPlan& p) { p.pages.pop_back(); }), HasSubstr("2 page-table entries"));
  EXPECT_THAT(refusal([](StepPlan& p) { p.chunks[0].first_position = 443; }), HasSubstr("442"));
  EXPECT_THAT(refusal([](StepPlan& p) { p.chunks[0].first_hidden = 0; }), HasSubstr("70 hidden"));
  EXPECT_THAT(refusal([](StepPlan& p) { p.chunks[0].adapter = 0; }), HasSubstr("adapter is 0"));
  EXPECT_THAT(refusal([](StepPlan& p) { p.samples[69].row = 70; }), HasSubstr("row is 70"));
  EXPECT_THAT(refusal([](StepPlan& p) { p.samples[0].num_penalties = 1; }), HasSubstr("1 penalty"));
}

TEST_P(KernelTest, RefusesAProductOfTheWrongShape) {
  const auto refusal = [](const WeightKind& kind, int outputs, int inputs) {
    Random random(1);
    const std::unique_ptr<Backend> backend = Open();
    const BufferId buffer = backend->AddBuffer(BufferType::kFloat, 64);
    const auto weights = RandomWeights(random, kind, outputs, inputs);
    return backend->Append(LinearOp{buffer, {}, weights, {}, ToResidual{buffer}}).ToString();
  };
  EXPECT_THAT(refusal(kDense, 64, 60), HasSubstr("multiple of 8"));
  EXPECT_THAT(refusal(kDense, 72, 64), HasSubstr("width is 64; it must be 72"));
  EXPECT_THAT(refusal(Grouped("", 48), 64, 64), HasSubstr("group size is 48"));
  EXPECT_THAT(refusal({.name = "", .family = kFp8.family, .input_scale = 0.0f}, 64, 64),
              HasSubstr("input scale is 0"));
  WeightKind outliers = kLlmInt8;
  outliers.outlier_threshold = 0;
  EXPECT_THAT(refusal(outliers, 64, 64), HasSubstr("outlier threshold is 0"));
  outliers.input_scale = 1;
  EXPECT_THAT(refusal(outliers, 64, 64), HasSubstr("cannot go with a static input scale"));
}

TEST(CpuTest, SameBitsOnAnyNumberOfThreads) {
  for (const WeightKind& kind : {kDense, kInt4, kFp8, kUint8, kLlmInt8, kTable4}) {
    const bool extras = kind.code == kTable4.code;
    DecoderShape shape{.fp8_kv = extras, .adapters = extras};
    if (kind.family == kFp8.family) shape.experts.emplace();
    const TestModel model = LlamaLike(kind, shape);
    const auto run_on = [&](int threads) {
      Runner runner(Require(OpenBackend({.device = Device::kCpu, .threads = threads})), model);
      return RunRest(runner, SequenceMaker(model, 10).MakeRandom(kLength), {100, 1, 1, 5});
    };
    const Outputs expected = run_on(1);
    for (const int threads : {2, 3, 7}) {
      EXPECT_TRUE(Same(run_on(threads), expected)) << kind.name << ", " << threads << " threads";
    }
  }
}

}  // namespace
}  // namespace parley
