#include "worker/engine/tile_fitter.h"

#include <algorithm>
#include <functional>

#include "kernels/numeric.h"
#include "tests/engine/harness.h"
#include "worker/engine/scheduler.h"

namespace parley {
namespace {

// How many of 1,000 steps left sequences out, where a step takes `microseconds(rows)`.
int FittedSteps(int sequences, const std::function<int(int rows)>& microseconds) {
  TileFitter fitter;
  int fitted = 0;
  for (int step = 0; step < 1000; ++step) {
    const int rows = fitter.Fit(sequences);
    fitted += rows < sequences;
    fitter.Record(rows, absl::Microseconds(microseconds(rows)));
  }
  return fitted;
}

int BoundByProducts(int rows) { return 1000 + 3500 * CeilDiv(rows, 256) + 5 * rows; }
int BoundByWeights(int rows) { return 12000 + 5 * rows; }

TEST(TileFitter, LeavesSequencesOutOnlyWhereThatIsFaster) {
  EXPECT_GT(FittedSteps(540, BoundByProducts), 950);
  EXPECT_GT(FittedSteps(300, BoundByProducts), 950);
  EXPECT_LT(FittedSteps(300, BoundByWeights), 50);
  for (const int sequences : {1, 200, 256, 512, 700}) {
    EXPECT_EQ(FittedSteps(sequences, BoundByProducts), 0) << sequences;
  }
}

class Recorder final : public GenerationListener {
 public:
  bool OnToken(const GeneratedToken& token) override {
    tokens.push_back(token.chosen.token);
    return true;
  }
  void OnFinish(GenerationResult /*result*/) override {}

  std::vector<int32_t> tokens;
};

TEST(TileFitter, SequencesSitOutInTurnAndSayTheSame) {
  FakeBackend backend;
  const MemoryPlan plan = *PlanMemory(backend, {.model_context = 64, .kv_cache_tokens = 64 * 400});
  PrefixCache cache(plan.num_pages);
  const auto offloader = *Offloader::Create(backend, cache, plan, {.host_bytes = 0});
  TileFitter fitter;
  fitter.Record(300, absl::Milliseconds(10));
  fitter.Record(256, absl::Milliseconds(5));
  Scheduler scheduler(cache, *offloader, plan.limits, plan.limits.rows, &fitter);
  const auto request = [](int i) { return Request(Tokens(2, i), 30); };
  std::vector<std::shared_ptr<Recorder>> replies;
  for (int i = 0; i < 300; ++i) {
    replies.push_back(std::make_shared<Recorder>());
    scheduler.Add(std::make_shared<Sequence>(request(i), replies.back()));
  }

  // Two steps are in flight, as on a GPU.
  Step older;
  for (int steps = 0; !scheduler.idle(); ++steps) {
    Step newer;
    scheduler.Plan(absl::Now(), newer);
    if (newer.rows() > 0) {
      ASSERT_EQ(backend.Launch(newer.plan), absl::OkStatus());
    }
    if (older.rows() > 0) scheduler.Commit(older, *backend.Wait());
    older = std::move(newer);
    if (steps != 20) continue;
    EXPECT_EQ(older.rows(), 256);
    const auto [least, most] =
        std::ranges::minmax(replies, {}, [](const auto& reply) { return reply->tokens.size(); });
    EXPECT_LE(most->tokens.size() - least->tokens.size(), 1);
  }
  for (int i = 0; i < 300; ++i) EXPECT_EQ(replies[i]->tokens, ExpectedReply(request(i)).tokens);
}

}  // namespace
}  // namespace parley
