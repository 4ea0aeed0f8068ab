#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/shortlist.h"

namespace parley::cuda {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * 32;

// A warp takes an output.
__global__ void Roughen(const PackedWeights exact, const int width, const RoughRows rough) {
  const int output = blockIdx.x * kWarps + threadIdx.x / 32;
  const auto for_each = [&](auto function) {
    for (int column = threadIdx.x % 32 * 4; column < width; column += 128) {
      function(column, UnpackBf16(LoadFresh<uint2>(exact.At(output, column * 2))));
    }
  };
  float largest = 1e-30f;
  float squares = 0;
  for_each([&](int, float4 v) {
    for (const float value : {v.x, v.y, v.z, v.w}) largest = fmaxf(largest, fabsf(value));
    squares += SumOfSquares(v);
  });
  const float scale = ReduceLanes(largest, Max()) / 127;
  float errors = 0;
  for_each([&](int column, float4 v) {
    uint32_t codes = 0;
    for (const float value : {v.w, v.z, v.y, v.x}) {
      const int code = __float2int_rn(value / scale);
      const float error = fmaf(code, scale, -value);
      errors = fmaf(error, error, errors);
      codes = codes << 8 | ((code + kRoughZero) & 0xFF);
    }
    Store(rough.codes + int64_t{output} * width + column, codes);
  });
  // Tensor cores lose at most 2^-22 of the magnitudes for each 16 inputs, in each of the two
  // products. This allows four times that.
  const float summing = width * 0x1p-23f * sqrtf(ReduceLanes(squares, Sum()));
  rough.errors[output] = 1.01f * sqrtf(ReduceLanes(errors, Sum())) + summing;
  rough.scales[output] = scale;
}

template <int kReduction, typename Combine>
__device__ float ReduceWarps(float value, Combine combine) {
  __shared__ float slots[kWarps];
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = value;
  __syncthreads();
  return ReduceLanes(slots[threadIdx.x % 32], combine);
}

// A NaN gives no bound from below, and none from above.
__device__ void BoundTile(const ShortlistArgs& args, const DevicePlan& plan, int row, int tile) {
  const int first = tile * kTileFeatures + threadIdx.x % 32 * 4;
  const bool exists = tile < args.tiles.matrices;
  const float4 errors = LoadOr(exists ? args.errors : nullptr, first, 0);
  const int mask = first < args.outputs ? plan.samples[row].mask : -1;
  const uint32_t allowed =
      mask < 0 ? ~0u : plan.masks[mask * CeilDiv(args.outputs, 32) + first / 32];
  WaitForKernelAhead();
  const float4 logits = exists ? LoadFresh<float4>(args.logits.Row(row) + first) : Splat(0);
  const float row_scale = LoadFresh<float>(args.row_scales + row);
  float squares = 0;
  for (int column = threadIdx.x * 4; column < args.width; column += kThreads * 4) {
    squares += SumOfSquares(UnpackBf16(LoadFresh<uint2>(args.input.At(row, column * 2))));
  }
  const float length = sqrtf(ReduceWarps<0>(ReduceLanes(squares, Sum()), Sum())) * row_scale;

  float2 bounds = {-INFINITY, -INFINITY};
  const auto add = [&](int output, float logit, float error) {
    if (output >= args.outputs || (allowed >> output % 32 & 1) == 0) return;
    const float margin = fmaf(length, error, fabsf(logit) * 0x1p-21f);
    bounds.x = fmaxf(bounds.x, logit - margin);
    bounds.y = fmaxf(bounds.y, isnan(logit + margin) ? INFINITY : logit + margin);
  };
  add(first, logits.x, errors.x);
  add(first + 1, logits.y, errors.y);
  add(first + 2, logits.z, errors.z);
  add(first + 3, logits.w, errors.w);
  const float ceiling = ReduceLanes(bounds.y, Max());
  if (exists && threadIdx.x % 32 == 0) args.ceilings[row * args.tiles.matrices + tile] = ceiling;
  const float floor = ReduceWarps<1>(ReduceLanes(bounds.x, Max()), Max());
  if (threadIdx.x == 0) atomicMax(args.floors + row, OrderedBits(floor));
}

// Tiles to compute go first, so that they start first.
__device__ void ListTiles(const ShortlistArgs& args, int rows) {
  __shared__ int counts[2];
  const int tiles = args.tiles.matrices;
  if (threadIdx.x < 2) counts[threadIdx.x] = 0;
  __syncthreads();
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) {
    bool may_win = false;
#pragma unroll
    for (int i = 0; i < kMaxShortlistRows; ++i) {
      const int row = min(i, rows - 1);
      may_win |= OrderedBits(LoadFresh<float>(args.ceilings + row * tiles + tile)) >=
                 LoadFresh<uint32_t>(args.floors + row);
    }
    const int place = atomicAdd(counts + may_win, 1);
    args.tiles.list[may_win ? place : tiles - 1 - place] = {tile, 0, may_win ? rows : 0, tile};
  }
  __syncthreads();
  if (threadIdx.x < rows) args.floors[threadIdx.x] = 0;
}

// A warp takes a tile of one row, and the last block to finish makes the list.
__global__ void __launch_bounds__(kThreads)
    Shortlist(const __grid_constant__ ShortlistArgs args, const DevicePlan plan) {
  LetNextKernelStart();
  const int count = plan.header->samples;
  const int row = blockIdx.y;
  const int tile = blockIdx.x * kWarps + threadIdx.x / 32;
  if (row < count) BoundTile(args, plan, row, tile);
  WaitForKernelAhead();
  if (IsLastBlock(args.finished, gridDim.x * gridDim.y)) ListTiles(args, count);
}

}  // namespace

cudaError_t LaunchRoughen(const PackedWeights& exact, int width, const RoughRows& rough,
                          cudaStream_t stream) {
  Roughen<<<exact.tiles * kTileFeatures / kWarps, kThreads, 0, stream>>>(exact, width, rough);
  return cudaGetLastError();
}

cudaError_t LaunchShortlist(const ShortlistArgs& args, const Step& step) {
  const Grid grid = {.blocks = dim3(CeilDiv(args.tiles.matrices, kWarps), step.shape.samples),
                     .threads = kThreads};
  return Launch<Shortlist>(step, grid, args, step.plan);
}

}  // namespace parley::cuda
