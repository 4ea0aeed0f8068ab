#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "kernels/cuda/device_plan.h"
#include "kernels/cuda/layout.h"
#include "kernels/numeric.h"

namespace parley::cuda {

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;  // Blocks along x that run together and read each other's shared memory.
  // Adds idle warps until a block has just over half of a multiprocessor's registers.
  bool hogs_registers = false;
};

// Whether so many blocks of a short kernel are all waiting well before the kernel ahead ends.
inline bool HasTimeToRehearse(const Step& step, dim3 blocks) {
  return step.overlap && !step.portable && blocks.x * blocks.y * blocks.z <= kMultiprocessors / 2;
}

// If the calls fail, so does the launch.
template <auto Kernel>
int MaxDynamicSharedBytes() {
  int device = 0;
  int bytes = 0;
  cudaFuncAttributes attributes = {};
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  cudaFuncGetAttributes(&attributes, Kernel);
  return bytes - static_cast<int>(attributes.sharedSizeBytes);
}

template <auto Kernel>
int ThreadsForOverHalfTheRegisters() {
  static const int threads = [] {
    cudaFuncAttributes attributes = {};
    cudaFuncGetAttributes(&attributes, Kernel);  // If this fails, so does the launch.
    // Each quarter of a multiprocessor gives its warps 512 registers a lane, 8 at a time.
    const int warps = 4 * (512 / RoundUp(std::max(attributes.numRegs, 40), 8));
    return (warps / 2 + 1) * 32;
  }();
  return threads;
}

// The kernel must call WaitForKernelAhead before it touches anything that a step writes.
template <auto Kernel, typename... Args>
cudaError_t Launch(const Step& step, const Grid& grid, const Args&... args) {
  static const cudaError_t configured = [] {
    // Kernels can share a multiprocessor only if they divide its cache alike.
    const cudaError_t error = cudaFuncSetAttribute(
        Kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
    if (error != cudaSuccess) return error;
    return cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                MaxDynamicSharedBytes<Kernel>());
  }();
  if (configured != cudaSuccess) return configured;

  const int threads = grid.hogs_registers
                          ? std::max(grid.threads, ThreadsForOverHalfTheRegisters<Kernel>())
                          : grid.threads;
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = step.overlap;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = grid.blocks,
                                     .blockDim = dim3(threads),
                                     .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                     .stream = step.stream,
                                     .attrs = attributes,
                                     .numAttrs = step.portable      ? 0u
                                                 : grid.cluster > 1 ? 2u
                                                                    : 1u};
  return cudaLaunchKernelEx(&config, Kernel, args...);
}

}  // namespace parley::cuda
