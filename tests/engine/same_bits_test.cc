// On real back ends and models: a request's results are the same bits however it is run.

#include <algorithm>
#include <map>
#include <numeric>
#include <string>
#include <thread>

#include "kernels/devices.h"
#include "tests/engine/harness.h"
#include "worker/model/loader.h"

namespace parley {
namespace {

constexpr int kContext = 1536;
constexpr int kContextPages = kContext / kPageTokens;
constexpr int kReplyTokens = 70;

struct Case {
  std::string device;
  std::string model;
  std::string quantization;
};

void PrintTo(const Case& c, std::ostream* out) {
  *out << c.device << '_' << c.model << '_' << c.quantization;
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  for (const char* quantization : {"none", "int4", "fp8"}) {
    cases.push_back({"cpu", "tiny", quantization});
    cases.push_back({"cuda", "tiny", quantization});
    // Only layers of a real size have their products split on a GPU.
    cases.push_back({"cuda", "llama1b", quantization});
  }
  return cases;
}

// How one engine runs, within what the back end has allocated.
struct Setting {
  int rows = 2048;
  int pages = 8 * kContextPages;
  bool plan_ahead = true;
  TierOptions tiers = {.host_bytes = 0};
  Speculation speculation = Speculation::kOff;
  std::optional<DraftModelOptions> draft_model;
};

class SameBits : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    const Case& c = GetParam();
    if (c.device == "cuda" && !(BuiltWithCuda() && HasNvidiaGpu())) {
      GTEST_SKIP() << "needs a CUDA build and an NVIDIA GPU";
    }
    ASSERT_NO_FATAL_FAILURE(Load(c.quantization, backend_, plan_));
    MakeRequests();
  }

  void Load(const std::string& quantization, std::unique_ptr<Backend>& backend, MemoryPlan& plan) {
    const Case& c = GetParam();
    auto opened = OpenBackend({.device = *ParseDevice(c.device), .threads = 2});
    ASSERT_EQ(opened.status(), absl::OkStatus());
    backend = *std::move(opened);
    const bool tiny = c.model == "tiny";
    const absl::StatusOr<LoadedModel> model = LoadModel(
        tiny ? "tests/fixtures/models/tiny-chat" : "benchmarks/shapes/llama-1b",
        {.quantization = *ParseQuantizationRequest(quantization), .random_weights = !tiny},
        *backend);
    ASSERT_EQ(model.status(), absl::OkStatus());
    vocab_size_ = model->vocab_size;
    const absl::StatusOr<MemoryPlan> planned =
        PlanMemory(*backend, {.model_context = kContext,
                              .kv_cache_tokens = Setting().pages * kPageTokens,
                              .max_running = 96,
                              .step_tokens = Setting().rows});
    ASSERT_EQ(planned.status(), absl::OkStatus());
    plan = *planned;
  }

  // Greedy and sampled with penalties, around a page's edge and long, with and without a mask.
  void MakeRequests() {
    for (const int length : {1, 63, 64, 130, 300, 1100}) {
      GenerationRequest request = Request(Tokens(length, length, vocab_size_), kReplyTokens);
      request.top_logprobs = 3;
      request.score_from = 1;
      if (requests_.size() % 2 == 1) {
        request.sampling = {.seed = requests_.size(),
                            .temperature = 1.3f,
                            .top_p = 0.95f,
                            .min_p = 0.001f,
                            .top_k = 100,
                            .repetition_penalty = 1.2f,
                            .presence_penalty = 0.4f,
                            .frequency_penalty = 0.3f};
      }
      if (length == 300) {
        request.hidden_from.assign(length, kNeverHidden);
        std::fill_n(request.hidden_from.begin() + 10, 100, 200);
      }
      requests_.push_back(request);
    }
  }

  // Starts with an empty cache, whose pages hold NaN.
  void Restart(const Setting& setting) {
    engine_.reset();
    ASSERT_EQ(backend_->FillPages(0xFF), absl::OkStatus());
    MemoryPlan plan = plan_;
    plan.num_pages = setting.pages;
    plan.limits.rows = setting.rows;
    plan.limits.chunks = std::min(plan.limits.chunks, setting.rows);
    engine_ = *Engine::Start(*backend_, plan,
                             {.vocab_size = vocab_size_,
                              .plan_ahead = setting.plan_ahead,
                              .tiers = setting.tiers,
                              .speculation = setting.speculation,
                              .draft_model = setting.draft_model});
  }

  std::shared_ptr<Call> Submit(const GenerationRequest& request) {
    return Call::Submit(*engine_, request);
  }

  void RunEachAlone() {
    Restart({.plan_ahead = false});
    for (const GenerationRequest& request : requests_) {
      const auto call = Submit(request);
      ASSERT_EQ(call->Wait().result.status, absl::OkStatus());
      ASSERT_EQ(call->reply.tokens.size(), kReplyTokens);
      ASSERT_EQ(call->reply.scores.size(), request.tokens.size() - 1);
      ASSERT_LT(call->reply.logprobs.back(), 0);
      alone_.push_back(call->reply);
    }
  }

  // Submits them all at once, among `others` more requests.
  void ExpectSameTogether(int others) {
    std::vector<std::shared_ptr<Call>> calls;
    std::vector<std::shared_ptr<Call>> other_calls;
    // From the engine's own thread, so that they all arrive between the same two steps.
    const auto submit_all = [&](Call&, int) {
      for (const GenerationRequest& request : requests_) {
        for (int i = 0; i < others / static_cast<int>(requests_.size()); ++i) {
          const int n = static_cast<int>(other_calls.size());
          other_calls.push_back(Submit(Request(Tokens(5 + n % 23, n, vocab_size_), 10 + n % 40)));
        }
        calls.push_back(Submit(request));
      }
      return true;
    };
    Call::Submit(*engine_, Request({3}, 1), submit_all)->Wait();
    for (size_t i = 0; i < calls.size(); ++i) EXPECT_EQ(calls[i]->Wait().reply, alone_[i]) << i;
    for (const auto& call : other_calls) EXPECT_EQ(call->Wait().result.status, absl::OkStatus());
  }

  // Runs a request without its scores, so that it can use the cache. Returns its cached tokens.
  int ExpectSameUnscored(size_t index) {
    GenerationRequest request = requests_[index];
    request.score_from.reset();
    const auto call = Submit(request);
    EXPECT_EQ(call->Wait().reply, (Reply{alone_[index].tokens, alone_[index].logprobs})) << index;
    return call->result.cached_tokens;
  }

  // A reply that was generated gets the same logprobs when it is scored as a prompt.
  void ExpectPrefillEqualsDecode(size_t index) {
    GenerationRequest request = requests_[index];
    request.score_from = request.tokens.size();
    request.tokens = Join(request.tokens, alone_[index].tokens);
    request.max_new_tokens = 0;
    if (!request.hidden_from.empty())
      request.hidden_from.resize(request.tokens.size(), kNeverHidden);
    std::vector<float> expected(kReplyTokens);
    for (int i = 0; i < kReplyTokens; ++i) {
      expected[i] = alone_[index].logprobs[i * (1 + request.top_logprobs)];
    }
    EXPECT_EQ(Submit(request)->Wait().reply.scores, expected) << index;
  }

  // The masked request's KV goes down to `tier`, leaves the device, and comes back.
  void ExpectSameFromTier(const TierOptions& tiers, int64_t EngineLoad::* tier, int cached) {
    constexpr size_t kMasked = 4;
    Restart({.pages = kContextPages, .tiers = tiers});
    ExpectSameUnscored(kMasked);
    ASSERT_TRUE(Eventually([&] { return engine_->Load().*tier >= 5 * kPageTokens; }));
    Submit(Request(Tokens(kContext - 1, 7, vocab_size_), 1))->Wait();
    EXPECT_EQ(ExpectSameUnscored(kMasked), cached);
  }

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Backend> draft_backend_;
  int vocab_size_ = 0;
  MemoryPlan plan_;
  std::unique_ptr<Engine> engine_;
  std::vector<GenerationRequest> requests_;
  std::vector<Reply> alone_;
};

// One test, because loading a model for each part would take longer than the parts.
TEST_P(SameBits, WhateverTheBatchTheChunksAndTheCache) {
  ASSERT_NO_FATAL_FAILURE(RunEachAlone());
  {
    SCOPED_TRACE("cached");
    for (size_t i = 0; i < requests_.size(); ++i) {
      EXPECT_EQ(ExpectSameUnscored(i), requests_[i].tokens.size() - 1);
      ExpectPrefillEqualsDecode(i);
    }
  }
  {
    SCOPED_TRACE("in a busy batch");
    Restart({});
    ExpectSameTogether(120);
  }
  for (const int rows : {1, 7, 64, 200}) {
    SCOPED_TRACE(testing::Message() << "in steps of " << rows << " rows");
    Restart({.rows = rows});
    ExpectSameTogether(0);
  }
  {
    SCOPED_TRACE("preempted");
    // The prompts fit together, and their replies do not.
    Restart({.pages = 30});
    ExpectSameTogether(0);
    EXPECT_GT(engine_->Load().preemptions, 0);
  }
  for (const bool has_model : {false, true}) {
    SCOPED_TRACE(has_model ? "with a draft model" : "with lookup");
    Setting setting = {.speculation = Speculation::kAlways};
    if (has_model) {
      MemoryPlan plan;
      ASSERT_NO_FATAL_FAILURE(Load("fp8", draft_backend_, plan));
      setting.draft_model = {draft_backend_.get(), plan, vocab_size_};
    }
    Restart(setting);
    ExpectSameTogether(0);
    for (size_t i = 0; i < requests_.size(); ++i) ExpectSameUnscored(i);
    EXPECT_GT(engine_->Load().accepted_tokens, 0);
  }
  {
    SCOPED_TRACE("from host memory");
    const int64_t bytes = 4 * kContextPages * backend_->Info().page_bytes;
    ExpectSameFromTier({.host_bytes = bytes}, &EngineLoad::kv_host_tokens, 299);
  }
  {
    SCOPED_TRACE("from disk");
    ExpectSameFromTier({.host_bytes = 0, .disk_folder = testing::TempDir()},
                       &EngineLoad::kv_disk_tokens, 299);
  }
}

// Another model's kernels upset the timing of these, which brings out races within them.
TEST_P(SameBits, WhileAnotherModelSharesTheDevice) {
  MemoryPlan other_plan;
  ASSERT_NO_FATAL_FAILURE(Load("fp8", draft_backend_, other_plan));
  const auto last_logprob = [&](Backend& backend, int rows) {
    StepPlan plan = {.tokens = Tokens(rows, rows, vocab_size_),
                     .chunks = {{.num_rows = rows}},
                     .pages = std::vector<int32_t>(kContextPages),
                     .samples = {{.row = rows - 1}},
                     .keeps_buffers = false};
    std::iota(plan.pages.begin(), plan.pages.end(), 0);
    EXPECT_EQ(backend.Launch(plan), absl::OkStatus());
    return backend.Wait().value()[0].chosen.logprob;
  };
  std::map<int, float> expected;
  for (const int rows : {1, 13, 30, 60, 120, 250, 380, 1100}) {
    expected[rows] = last_logprob(*backend_, rows);
  }
  const std::jthread other([&](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested(); ++i) last_logprob(*draft_backend_, 1 + i * 37 % 150);
  });
  const int repeats = GetParam().model == "tiny" ? 2 : 100;
  for (const auto& [rows, logprob] : expected) {
    int differing = 0;
    for (int i = 0; i < repeats; ++i) differing += last_logprob(*backend_, rows) != logprob;
    EXPECT_EQ(differing, 0) << rows << " rows";
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, SameBits, testing::ValuesIn(Cases()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace parley
