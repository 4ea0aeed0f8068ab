#include "cli/devices.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "kernels/gpu_count.h"
#include "kernels/host.h"

namespace parley {
namespace {

constexpr char kVisibleDevices[] = "CUDA_VISIBLE_DEVICES";

// The GPUs, as CUDA_VISIBLE_DEVICES names them. This program does not link CUDA.
std::vector<std::string> VisibleGpus() {
  std::vector<std::string> gpus(CountGpuDevices());
  for (size_t i = 0; i < gpus.size(); ++i) gpus[i] = std::to_string(i);
  const char* listed = std::getenv(kVisibleDevices);
  if (gpus.empty() || listed == nullptr) return gpus;
  gpus = absl::StrSplit(listed, ',', absl::SkipEmpty());
  gpus.erase(std::find(gpus.begin(), gpus.end(), "-1"), gpus.end());  // It hides what follows.
  return gpus;
}

}  // namespace

absl::StatusOr<std::vector<std::map<std::string, std::string>>> DivideDevices(
    const WorkerFlags& worker, int replicas) {
  std::vector<std::map<std::string, std::string>> environments(replicas);
  const int64_t ranks = int64_t{replicas} * worker.tensor_parallel;
  if (ranks == 1) return environments;
  const std::vector<std::string> gpus =
      worker.device == "cpu" ? std::vector<std::string>() : VisibleGpus();
  const int gpus_each = worker.ranks_share_gpu ? 1 : worker.tensor_parallel;
  if (!gpus.empty() && gpus.size() < gpus_each) {
    return InvalidArgument("--tensor-parallel is %d, but the number of GPUs is %d",
                           worker.tensor_parallel, gpus.size());
  }
  if (replicas == 1) return environments;
  if (!gpus.empty() && gpus.size() / gpus_each < replicas && worker.kv_cache_tokens == 0) {
    return InvalidArgument(
        "--replicas is %d, but the number of GPUs is %d%s; replicas can share a GPU only if "
        "--kv-cache-tokens keeps the first from taking all of its memory",
        replicas, gpus.size(),
        gpus_each > 1 ? absl::StrFormat(", and each needs %d", gpus_each) : "");
  }
  for (int i = 0; i < replicas; ++i) {
    if (!gpus.empty()) {
      const auto first = gpus.begin() + i % (std::ssize(gpus) / gpus_each) * gpus_each;
      environments[i][kVisibleDevices] = absl::StrJoin(first, first + gpus_each, ",");
      if (worker.kv_host_mib < 0) {
        environments[i]["PARLEY_KV_HOST_MIB"] = std::to_string(DefaultKvHostMib(ranks));
      }
    } else if (worker.threads == 0) {
      environments[i]["PARLEY_THREADS"] =
          std::to_string(std::max<int64_t>(1, UsableCpus() / ranks));
    }
  }
  return environments;
}

}  // namespace parley
