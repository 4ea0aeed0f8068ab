#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <tuple>

#include "kernels/backend.h"
#include "worker/parallel/wire.h"

// What rank 0 and the other ranks say to each other. A message opens with one of these enumerators,
// and the arguments of the Backend call of that name follow.
namespace parley {

// On the lane of steps, in the order of rank 0's own calls.
enum class StepCall : uint8_t {
  kLaunch,  // These four get no answer, so that they hold nothing up.
  kSetMasks,
  kWait,
  kStartTransfer,
  kUnload,
  kReserve,
  kAllocatePages,
  kFillPages,
  kSetAdapter,
  kReadBuffer,
};

// On the lane of memory. Host memory goes by its address on rank 0.
enum class MemoryCall : uint8_t {
  kUnload,  // These two get no answer.
  kFreeHost,
  kAllocateHost,
  kReadHostPage,
  kWriteHostPage,
  kInfo,
};

enum class Report : uint8_t {
  kAnswer,     // A status's code, then its message or the call's result.
  kStep,       // The DigestOf a step's results.
  kTransfers,  // A direction, and its FinishedTransfers.
};

struct RankInfo {
  int pid = 0;
  std::string device;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t page_bytes = 0;
  int64_t clipped_kv_values = 0;
};

RankInfo DescribeThisRank(const DeviceInfo& device);

// Every rank samples for itself, from the same logits. This shows that they do draw alike.
uint64_t DigestOf(std::span<const SampleResult> results);

std::string EncodeAnswer(const absl::StatusOr<std::string>& answer);
// After the Report.
absl::StatusOr<std::string> DecodeAnswer(wire::Reader& message);

// If one of these does not compile, its structure has a new field: name it in both lists.

inline auto Fields(StepPlan& plan) {
  auto& [tokens, chunks, pages, hidden, samples, penalties, copies, masks, keeps] = plan;
  return std::tie(tokens, chunks, pages, hidden, samples, penalties, copies, masks, keeps);
}

inline auto Fields(Norm& norm) {
  auto& [kind, epsilon, gain, bias] = norm;
  return std::tie(kind, epsilon, gain, bias);
}

inline auto Fields(LinearAdapter& adapter) {
  auto& [norm, rank, down, up, bias, scale] = adapter;
  return std::tie(norm, rank, down, up, bias, scale);
}

inline auto Fields(AttentionAdapter& adapter) {
  auto& [length, keys, values, gates] = adapter;
  return std::tie(length, keys, values, gates);
}

inline auto Fields(ModelAdapter& adapter) {
  auto& [products, attentions] = adapter;
  return std::tie(products, attentions);
}

inline auto Fields(RankInfo& info) {
  auto& [pid, device, total, free, weights, page, clipped] = info;
  return std::tie(pid, device, total, free, weights, page, clipped);
}

}  // namespace parley
