#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <random>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/backend.h"
#include "worker/engine/generation.h"

namespace parley {

inline constexpr int kFakeVocab = 1000;
// A row that sees this token has non-finite logits. It is never drawn.
inline constexpr int32_t kPoisonToken = kFakeVocab - 1;
inline constexpr int64_t kFakePageBytes = kPageTokens * sizeof(uint64_t);

inline namespace test {

// What a request gave.
struct Reply {
  bool operator==(const Reply&) const = default;

  std::vector<int32_t> tokens;
  std::vector<float> logprobs;  // Each token's, followed by its top_logprobs.
  std::vector<float> scores;
};

}  // namespace test

// What the fake model gives a request, worked out with no pages, steps or cache. With a top_k,
// seven tokens in eight follow a cycle of that length, so that there is something to look up.
Reply ExpectedReply(const GenerationRequest& request);

// A model whose KV is a hash of all that a position sees, kept in real pages, so that any wrong
// page, position, mask or penalty changes the results. Like a GPU, it does steps and copies late.
class FakeBackend : public Backend {
 public:
  explicit FakeBackend(DeviceInfo device = {"cuda", "the fake", "", 80LL << 30, 60LL << 30});

  // While held, Wait blocks.
  void Hold(bool held);
  void FailNextWait() { fail_ = true; }
  void RefuseHostMemory() { refuse_host_ = true; }
  int64_t rows_run() const { return rows_run_; }
  int64_t pending_rows_run() const { return pending_rows_run_; }
  int64_t host_bytes() const { return host_bytes_; }

  absl::Status Reserve(const StepLimits& limits) override;
  absl::Status AllocatePages(int num_pages) override;
  absl::Status Launch(const StepPlan& plan) override;
  absl::Status SetMasks(std::span<const TokenMask> masks) override;
  absl::StatusOr<std::vector<SampleResult>> Wait() override;
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateHost(int64_t bytes) override;
  absl::Status StartTransfer(TransferDirection direction,
                             std::span<const PageTransfer> pages) override;
  absl::StatusOr<int64_t> FinishedTransfers(TransferDirection direction) override;
  DeviceInfo Info() const override { return device_; }

  // The engine has no use for these.
  BufferId AddBuffer(BufferType, int) override { return {}; }
  absl::Status Append(const Op&) override { return Unused(); }
  absl::StatusOr<std::vector<float>> ReadBuffer(BufferId, int) override { return Unused(); }
  absl::StatusOr<std::vector<float>> ReadLogits(int) override { return Unused(); }
  absl::Status FillPages(uint8_t) override { return Unused(); }

 private:
  struct Transfer {
    int64_t after_steps;
    std::vector<PageTransfer> pages;
  };

  static absl::Status Unused() { return absl::UnimplementedError("not in the fake"); }
  void CheckLimits(const StepPlan& plan) const;
  std::vector<SampleResult> RunStep(const StepPlan& plan);
  uint64_t* Page(int32_t page) { return &kv_.at(int64_t{page} * kPageTokens); }

  DeviceInfo device_;
  StepLimits limits_;
  std::vector<uint64_t> kv_;
  std::deque<StepPlan> launched_;
  std::vector<uint32_t> masks_;
  bool lacks_masks_ = false;  // The latest step.
  std::vector<SampleResult> last_results_;
  int64_t steps_run_ = 0;
  std::array<std::deque<Transfer>, 2> transfers_;
  std::array<int64_t, 2> finished_transfers_ = {3, 5};
  std::minstd_rand random_;

  absl::Mutex mutex_;
  bool released_ = true;
  std::atomic<bool> fail_ = false;
  std::atomic<bool> refuse_host_ = false;
  std::atomic<int64_t> rows_run_ = 0;
  std::atomic<int64_t> pending_rows_run_ = 0;
  std::atomic<int64_t> host_bytes_ = 0;
};

}  // namespace parley
