// Times the steps of one rank of several, with its collectives left out, on random weights.

#include <algorithm>
#include <cstdio>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "benchmarks/uniform_plan.h"
#include "common/status.h"
#include "kernels/devices.h"
#include "worker/model/loader.h"
#include "worker/parallel/shard_backend.h"

namespace parley {
namespace {

constexpr int kContext = 1024;
constexpr int kPrefill = 2048;
constexpr int kBatches[] = {1, 16, 64};
constexpr StepLimits kLimits = {
    .max_context = kPrefill, .rows = kPrefill, .chunks = 64, .samples = 64};

// The other ranks' parts stay zero. This rank still runs the kernels that add them.
class NoCollective final : public Collective {
 public:
  explicit NoCollective(int size) : Collective(0, size) {}

  void AllGather(const void*, void*, size_t, void*) override {}
  void AllToAll(const void*, void*, size_t, void*) override {}
  absl::Status Check() override { return absl::OkStatus(); }
  void Abort() override {}
  uint32_t Progress() const override { return 0; }
};

// The mean of steps that are launched one ahead, as the engine does.
absl::StatusOr<double> Milliseconds(Backend& backend, const StepPlan& plan, int steps) {
  absl::Time start;
  RETURN_IF_ERROR(backend.Launch(plan));
  for (int i = 0; i <= steps; ++i) {
    if (i < steps) RETURN_IF_ERROR(backend.Launch(plan));
    RETURN_IF_ERROR(backend.Wait().status());
    if (i == 0) start = absl::Now();
  }
  return absl::ToDoubleMilliseconds(absl::Now() - start) / steps;
}

absl::Status Run(const std::string& folder, const std::string& quantization, int size) {
  LoadOptions options{.random_weights = true};
  ASSIGN_OR_RETURN(options.quantization, ParseQuantizationRequest(quantization));
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> local, OpenBackend({}));
  const auto collective = std::make_shared<NoCollective>(size);
  RETURN_IF_ERROR(local->UseCollective(collective));
  ShardBackend backend(*collective, std::move(local));
  ASSIGN_OR_RETURN(const LoadedModel model, LoadModel(folder, options, backend));
  RETURN_IF_ERROR(backend.Reserve(kLimits));
  RETURN_IF_ERROR(backend.AllocatePages(kLimits.chunks * kContext / kPageTokens));
  RETURN_IF_ERROR(backend.FillPages(0x3C));

  const DeviceInfo info = backend.Info();
  absl::PrintF("rank 0 of %d; %s; %.1f GB of weights on %s\n", size, model.quantization.Describe(),
               info.weight_bytes / 1e9, info.name);
  for (const int batch : kBatches) {
    ASSIGN_OR_RETURN(
        const double time,
        Milliseconds(backend, UniformPlan(batch, kContext - 1, 1, model.vocab_size), 16));
    absl::PrintF("  decode of %2d at %d %8.2f ms\n", batch, kContext, time);
  }
  ASSIGN_OR_RETURN(const double time,
                   Milliseconds(backend, UniformPlan(1, 0, kPrefill, model.vocab_size), 2));
  absl::PrintF("  prefill of %d      %8.2f ms\n", kPrefill, time);
  return absl::OkStatus();
}

}  // namespace
}  // namespace parley

int main(int argc, char** argv) {
  int size = 0;
  const absl::Status status =
      argc == 4 && absl::SimpleAtoi(argv[3], &size) && size > 1 && size <= parley::kMaxRanks
          ? parley::Run(argv[1], argv[2], size)
          : absl::InvalidArgumentError("usage: rank_steps FOLDER none|int4|fp8 RANKS");
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  return status.ok() ? 0 : 1;
}
