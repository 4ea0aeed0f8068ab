#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/rows.h"

namespace parley::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kLineThreads = kLineBytes / sizeof(uint4);

// A block takes one line of every row. Rows only move down, so it can go through them in place.
__global__ void __launch_bounds__(kThreads) Gather(const GatherArgs args, const RowSet samples) {
  const int byte = blockIdx.x * kLineBytes + threadIdx.x % kLineThreads * sizeof(uint4);
  const auto at = [&](int row) -> void* {
    return args.tiled.data ? args.tiled.At(row, byte)
                           : reinterpret_cast<uint8_t*>(args.floats.Row(row)) + byte;
  };
  LetNextKernelStart();
  WaitForKernelAhead();
  for (int first = 0; first < *samples.count; first += kThreads / kLineThreads) {
    const int to = first + threadIdx.x / kLineThreads;
    const int from = to < *samples.count ? samples.places[to].row : to;
    const uint4 value = from != to ? LoadFresh<uint4>(at(from)) : uint4{};
    __syncthreads();
    if (from != to) Store(at(to), value);
  }
}

}  // namespace

cudaError_t LaunchGather(const GatherArgs& args, const Step& step) {
  const Grid grid = {.blocks = dim3(CeilDiv(args.row_bytes, kLineBytes)), .threads = kThreads};
  return Launch<Gather>(step, grid, args, step.Rows(true));
}

}  // namespace parley::cuda
