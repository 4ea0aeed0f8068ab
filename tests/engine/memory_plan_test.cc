#include "worker/engine/memory_plan.h"

#include "gmock/gmock.h"
#include "tests/engine/fake_backend.h"

namespace parley {
namespace {

using testing::HasSubstr;

constexpr int64_t kGib = int64_t{1} << 30;

// For a model whose pages take 8 MiB, as Llama 3.1 8B's do. A step's row takes 256 KiB.
absl::StatusOr<MemoryPlan> Plan(const char* type, int free_gib, MemoryOptions options = {}) {
  FakeBackend backend({type, "the device", "", 80 * kGib, free_gib * kGib, 5 * kGib, 8 << 20});
  options.model_context = 131072;
  return PlanMemory(backend, options);
}

TEST(MemoryPlan, AGpuUsesAllButAMargin) {
  const MemoryPlan plan = *Plan("cuda", 74);
  EXPECT_EQ(plan.num_pages, (74 - 2 - 0.5) * 128);
  EXPECT_EQ(plan.limits.max_context, 131072);
  EXPECT_EQ(plan.limits.chunks, 2048);
  EXPECT_EQ(plan.limits.rows, 2048);
  EXPECT_EQ(Plan("cuda", 74, {.memory_share = 0.5})->num_pages, plan.num_pages / 2);
  EXPECT_EQ(Plan("cuda", 74, {.spare_bytes = kGib, .spare_pages = 8})->num_pages,
            plan.num_pages - 128 - 8);
}

TEST(MemoryPlan, ASmallerPoolRunsFewerSequences) {
  EXPECT_EQ(Plan("cuda", 40)->limits.chunks, 1024);
  EXPECT_EQ(Plan("cuda", 10)->limits.chunks, 512);
  EXPECT_EQ(Plan("cuda", 10, {.max_running = 1000})->limits.chunks, 1000);
}

TEST(MemoryPlan, ADefaultContextIsCutToWhatFits) {
  EXPECT_EQ(Plan("cuda", 4)->limits.max_context, 1.5 * 128 * kPageTokens);
  EXPECT_EQ(Plan("cuda", 74, {.kv_cache_tokens = 1000})->limits.max_context, 1000);
}

TEST(MemoryPlan, ACpuLeavesMostMemoryAloneUnlessAskedFor) {
  EXPECT_LE(Plan("cpu", 22)->num_pages, 22 * 128 / 4);
  EXPECT_EQ(Plan("cpu", 22, {.max_context = 1000})->num_pages, 2 * 128);
  EXPECT_EQ(Plan("cpu", 22, {.max_context = 131072})->num_pages, 2048);
}

TEST(MemoryPlan, WhatCannotFitIsRefusedWithTheNumbers) {
  const auto refusal = [](int free_gib, const MemoryOptions& options) {
    return Plan("cuda", free_gib, options).status().ToString();
  };
  EXPECT_THAT(refusal(10, {.max_context = 131072}),
              HasSubstr("--max-context 131072 needs 16384 MiB, but the device has 8192 MiB"));
  EXPECT_THAT(refusal(10, {.kv_cache_tokens = 65536}), HasSubstr("which holds 61440 tokens"));
  EXPECT_THAT(refusal(1, {}), HasSubstr("the smallest KV cache needs 8 MiB"));
  EXPECT_THAT(refusal(74, {.max_context = 512, .kv_cache_tokens = 128}),
              HasSubstr("--kv-cache-tokens 128 cannot hold one context of --max-context 512"));
  EXPECT_THAT(refusal(74, {.max_context = 200000}), HasSubstr("from 1 to 131072"));
  EXPECT_THAT(refusal(74, {.step_tokens = 0}), HasSubstr("--step-tokens is 0"));
}

}  // namespace
}  // namespace parley
