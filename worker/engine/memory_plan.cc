#include "worker/engine/memory_plan.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "common/log.h"
#include "common/status.h"
#include "kernels/numeric.h"

namespace parley {
namespace {

constexpr int64_t kMib = int64_t{1} << 20;
constexpr int64_t kGib = int64_t{1} << 30;

constexpr int kMostRunning = 1 << 12;
constexpr int kMostStepTokens = 1 << 15;
constexpr int64_t kMostKvTokens = int64_t{1} << 30;

// Logit rows beyond one for each sequence, so that scoring a prompt moves on in a full batch.
constexpr int kScoringSamples = 64;
// Masks and penalty entries that a step has room for, for each sequence on average.
constexpr int64_t kEntriesPerSequence = 4096;
constexpr int64_t kMostEntries = 1 << 21;
// A GPU's products are at their best only with a thousand rows or more. Each sequence needs a row
// of logits too, so only a large pool runs that many.
constexpr int64_t kPoolBytesPerSequence = 32 * kMib;

struct DeviceDefaults {
  int fewest_running;  // However small the pool.
  int step_tokens;
  int64_t most_kv_tokens;  // A small model has no use for all of a large memory.
};
constexpr DeviceDefaults kCpuDefaults = {64, 256, 1 << 18};
constexpr DeviceDefaults kGpuDefaults = {512, 2048, 1 << 22};

bool IsCpu(const DeviceInfo& device) { return device.type == "cpu"; }

const DeviceDefaults& DefaultsFor(const DeviceInfo& device) {
  return IsCpu(device) ? kCpuDefaults : kGpuDefaults;
}

int64_t PagesFor(int64_t tokens) { return CeilDiv<int64_t>(tokens, kPageTokens); }

// A GPU needs the margin for graphs, which are captured later.
int64_t UsableBytes(const DeviceInfo& device) {
  const int64_t margin = IsCpu(device) ? device.free_bytes / 16
                                       : std::clamp(device.total_bytes / 32, kGib / 2, 2 * kGib);
  return std::max<int64_t>(0, device.free_bytes - margin);
}

DeviceInfo WithoutSpare(DeviceInfo device, const MemoryOptions& options) {
  device.free_bytes -= options.spare_bytes + options.spare_pages * device.page_bytes;
  return device;
}

absl::Status CheckRange(std::string_view flag, std::optional<int64_t> value, int64_t most,
                        std::string_view note = "") {
  if (!value || (*value >= 1 && *value <= most)) return absl::OkStatus();
  return InvalidArgument("%s is %d; it must be from 1 to %d%s", flag, *value, most, note);
}

absl::Status Validate(const MemoryOptions& options) {
  RETURN_IF_ERROR(CheckRange("--max-context", options.max_context, options.model_context,
                             ", the model's own limit"));
  RETURN_IF_ERROR(CheckRange("--kv-cache-tokens", options.kv_cache_tokens, kMostKvTokens));
  RETURN_IF_ERROR(CheckRange("--max-running", options.max_running, kMostRunning));
  RETURN_IF_ERROR(CheckRange("--step-tokens", options.step_tokens, kMostStepTokens));
  if (!(options.memory_share > 0 && options.memory_share <= 1)) {
    return InvalidArgument("the memory share is %g; it must be above 0 and at most 1",
                           options.memory_share);
  }
  if (options.max_context && options.kv_cache_tokens &&
      PagesFor(*options.kv_cache_tokens) < PagesFor(*options.max_context)) {
    return InvalidArgument(
        "--kv-cache-tokens %d cannot hold one context of --max-context %d; raise the first or "
        "lower the second",
        *options.kv_cache_tokens, *options.max_context);
  }
  return absl::OkStatus();
}

int64_t DefaultPoolPages(const DeviceInfo& device, const MemoryOptions& options) {
  const int64_t context_pages = PagesFor(options.max_context.value_or(options.model_context));
  auto bytes = static_cast<int64_t>(UsableBytes(device) * options.memory_share);
  if (IsCpu(device)) {
    // Other programs need this memory too.
    bytes = std::min(bytes / 4, std::max(2 * kGib, context_pages * device.page_bytes));
  }
  const int64_t pages =
      std::min(bytes / device.page_bytes,
               std::max(PagesFor(DefaultsFor(device).most_kv_tokens), context_pages));
  return std::max(pages, options.max_context ? context_pages : 1);
}

absl::StatusOr<int> PoolPages(const DeviceInfo& device, const MemoryOptions& options) {
  const int64_t pages = options.kv_cache_tokens ? PagesFor(*options.kv_cache_tokens)
                                                : DefaultPoolPages(device, options);
  const int64_t pages_that_fit = UsableBytes(device) / device.page_bytes;
  if (pages <= pages_that_fit) return static_cast<int>(pages);
  std::string asked = "the smallest KV cache";
  if (options.max_context) asked = absl::StrFormat("--max-context %d", *options.max_context);
  if (options.kv_cache_tokens) {
    asked = absl::StrFormat("--kv-cache-tokens %d", *options.kv_cache_tokens);
  }
  return Error(absl::StatusCode::kResourceExhausted,
               "%s needs %d MiB, but %s has %d MiB for KV beside %d MiB of weights, which holds "
               "%d tokens%s",
               asked, CeilDiv(pages * device.page_bytes, kMib), device.name,
               UsableBytes(device) / kMib, device.weight_bytes / kMib, pages_that_fit * kPageTokens,
               options.spare_bytes > 0 ? "; --adapter-mib is set aside too" : "");
}

int ContextFor(int num_pages, const MemoryOptions& options) {
  const int64_t pool_tokens = options.kv_cache_tokens.value_or(int64_t{num_pages} * kPageTokens);
  return options.max_context.value_or(std::min<int64_t>(options.model_context, pool_tokens));
}

int DefaultRunning(const DeviceInfo& device, int num_pages) {
  const DeviceDefaults& defaults = DefaultsFor(device);
  if (IsCpu(device)) return defaults.fewest_running;
  const int64_t sequences = num_pages * device.page_bytes / kPoolBytesPerSequence;
  return std::clamp<int64_t>(sequences - sequences % defaults.fewest_running,
                             defaults.fewest_running, defaults.step_tokens);
}

StepLimits LimitsFor(const DeviceInfo& device, int num_pages, const MemoryOptions& options) {
  const DeviceDefaults& defaults = DefaultsFor(device);
  const int max_context = ContextFor(num_pages, options);
  StepLimits limits;
  limits.max_context = max_context;
  limits.rows =
      options.step_tokens.value_or(std::max(defaults.step_tokens, options.max_running.value_or(0)));
  limits.chunks =
      std::min(options.max_running.value_or(DefaultRunning(device, num_pages)), limits.rows);
  limits.samples = std::min(limits.rows, limits.chunks + kScoringSamples);
  // These are pinned twice over. Where more sequences run, they are short ones.
  const int64_t entries =
      std::min(limits.chunks * std::min<int64_t>(max_context, kEntriesPerSequence), kMostEntries);
  limits.hidden_entries = limits.penalty_entries = std::max<int64_t>(max_context, entries);
  return limits;
}

}  // namespace

absl::StatusOr<MemoryPlan> PlanMemory(Backend& backend, const MemoryOptions& options) {
  DeviceInfo device = WithoutSpare(backend.Info(), options);
  PARLEY_CHECK(options.model_context > 0 && device.page_bytes > 0);
  RETURN_IF_ERROR(Validate(options));

  // The steps' memory depends on the context, and the context on what the steps leave.
  MemoryPlan plan;
  ASSIGN_OR_RETURN(plan.num_pages, PoolPages(device, options));
  plan.limits = LimitsFor(device, plan.num_pages, options);
  RETURN_IF_ERROR(WithContext(
      backend.Reserve(plan.limits),
      absl::StrFormat("allocating for steps of %d tokens (--step-tokens)", plan.limits.rows)));

  device = WithoutSpare(backend.Info(), options);
  ASSIGN_OR_RETURN(plan.num_pages, PoolPages(device, options));
  int& context = plan.limits.max_context;
  context = std::min(context, ContextFor(plan.num_pages, options));
  RETURN_IF_ERROR(backend.AllocatePages(plan.num_pages + options.spare_pages));

  if (!options.max_context && context < options.model_context) {
    Log(Severity::kWarning,
        "the context is cut from the model's %d tokens to the %d that the KV cache holds; see "
        "--max-context and --kv-cache-tokens",
        options.model_context, context);
  }
  Log(Severity::kInfo,
      "KV cache of %d tokens (%d MiB); context %d; %d sequences and %d rows a step",
      int64_t{plan.num_pages} * kPageTokens, plan.num_pages * device.page_bytes / kMib, context,
      plan.limits.chunks, plan.limits.rows);
  return plan;
}

}  // namespace parley
