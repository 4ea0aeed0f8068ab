#include "kernels/devices.h"

#include <filesystem>
#include <system_error>

#include "common/status.h"
#include "kernels/cpu/backend.h"
#include "kernels/gpu_count.h"
#include "kernels/host.h"

#ifdef PARLEY_CUDA
#include "kernels/cuda/backend.h"
#endif
#ifdef PARLEY_NCCL
#include "kernels/cuda/nccl_collective.h"
#endif

namespace parley {
namespace {

constexpr int kMaxThreads = 1024;

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu([[maybe_unused]] const BackendOptions& options) {
#ifdef PARLEY_CUDA
  return OpenCudaBackend(options.device_index, options.portable_kernels);
#else
  return Error(absl::StatusCode::kFailedPrecondition,
               "this build of Parley has no CUDA back end (configure with -DPARLEY_CUDA=ON)");
#endif
}

}  // namespace

absl::StatusOr<Device> ParseDevice(std::string_view name) {
  if (name == "auto") return Device::kAuto;
  if (name == "cpu") return Device::kCpu;
  if (name == "cuda") return Device::kCuda;
  return InvalidArgument("the device is \"%s\"; it must be auto, cpu or cuda", name);
}

bool HasNvidiaGpu() {
  std::error_code error;
  // WSL has no device files; it mounts the driver when the host has an NVIDIA GPU.
  return CountGpuDevices() > 0 || std::filesystem::exists("/usr/lib/wsl/lib/libcuda.so.1", error);
}

bool BuiltWithCuda() {
#ifdef PARLEY_CUDA
  return true;
#else
  return false;
#endif
}

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const BackendOptions& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    return InvalidArgument("the thread count is %d; it must be 1 to %d, or 0 for one a CPU",
                           options.threads, kMaxThreads);
  }
  if (options.device == Device::kCuda) return OpenGpu(options);
  if (options.device == Device::kAuto && HasNvidiaGpu()) {
    absl::StatusOr<std::unique_ptr<Backend>> backend = OpenGpu(options);
    if (backend.ok()) return backend;
    return WithContext(backend.status(),
                       "cannot use this machine's NVIDIA GPU (--device cpu runs without it)");
  }
  return OpenCpuBackend(
      options.threads > 0 ? options.threads : UsableCpus(),
      options.portable_kernels ? cpu::PortableIsa() : *cpu::SupportedIsas().front());
}

absl::StatusOr<std::shared_ptr<Collective>> OpenGpuCollective([[maybe_unused]] Collective& hosts,
                                                              [[maybe_unused]] int device_index) {
#ifdef PARLEY_NCCL
  return OpenNcclCollective(hosts, device_index);
#else
  return Error(absl::StatusCode::kFailedPrecondition,
               "--tensor-parallel on GPUs needs NCCL, and this build of Parley found no nccl.h: "
               "install libnccl-dev and build again");
#endif
}

}  // namespace parley
