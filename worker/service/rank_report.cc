#include "worker/service/rank_report.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "worker/model/scoring.h"

namespace parley {
namespace {

constexpr double kMib = 1 << 20;

// The fastest of a few, the first of which may have to capture its graph.
absl::StatusOr<double> StepMilliseconds(Replica& replica, int rows, int attempts) {
  const std::vector<int32_t> tokens = MadeUpTokens(rows, replica.model().vocab_size);
  absl::Duration fastest = absl::InfiniteDuration();
  for (int i = 0; i < attempts; ++i) {
    const absl::Time start = absl::Now();
    RETURN_IF_ERROR(RunChunk(replica.backend(), tokens, 0, std::span(tokens).first(1)).status());
    fastest = std::min(fastest, absl::Now() - start);
  }
  return absl::ToDoubleMilliseconds(fastest);
}

}  // namespace

absl::StatusOr<std::string> ReportRanks(const RankGroup& group, Replica& replica) {
  const MemoryPlan& plan = replica.plan();
  const int prefill_rows = std::min(plan.limits.rows, plan.limits.max_context);
  ASSIGN_OR_RETURN(const double decode, StepMilliseconds(replica, 1, 4));
  ASSIGN_OR_RETURN(const double prefill, StepMilliseconds(replica, prefill_rows, 2));
  // It waits for every rank, and so for its word on the last step's tokens.
  RETURN_IF_ERROR(replica.backend().FillPages(0));

  std::string text = absl::StrFormat(
      "tensor parallel: %d ranks; their sums are in rank order, and they drew the same bits\n",
      group.size());
  for (int i = 0; i < group.size(); ++i) {
    const RankInfo& rank = replica.ranks()[i];
    absl::StrAppendFormat(&text, "  rank %d: %.1f MiB of weights and %.1f MiB of KV on %s\n", i,
                          rank.weight_bytes / kMib, rank.page_bytes * plan.num_pages / kMib,
                          rank.device);
  }
  int64_t all_bytes = 0;
  std::vector<std::string> shares;
  for (const auto& [rank, part] : replica.model().matrices) all_bytes += part.owned_bytes;
  for (const auto& [rank, part] : replica.model().matrices) {
    shares.push_back(
        absl::StrFormat("%.0f%%", 100.0 * (part.owned_bytes + part.shared_bytes) / all_bytes));
  }
  if (!shares.empty()) {
    absl::StrAppendFormat(&text, "  their parts of the stored matrices: %s\n",
                          absl::StrJoin(shares, ", "));
  }
  for (const SumTime& sum : group.sum_times()) {
    absl::StrAppendFormat(&text, "  a sum of %d x %d floats takes %.1f us\n", sum.rows, sum.width,
                          absl::ToDoubleMicroseconds(sum.time));
  }
  absl::StrAppendFormat(&text, "  a step takes %.2f ms for 1 token, and %.2f ms for %d\n", decode,
                        prefill, prefill_rows);
  return text;
}

}  // namespace parley
