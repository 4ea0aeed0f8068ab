#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear_epilogue.cuh"

namespace parley::cuda {
namespace {

constexpr int kWarps = 8;

// A warp takes half of a head. The norm's two factors pass as a product's two scales would.
__global__ void __launch_bounds__(kWarps * 32)
    FinishWideHeads(const __grid_constant__ WideHeadArgs args, const RowSet rows) {
  const PaddedHeads& heads = args.epilogue.kv.heads;
  const int row = blockIdx.x;
  const int tile = blockIdx.y * kWarps + threadIdx.x / 32;
  const int head = tile / 2;
  LetNextKernelStart();
  if (row >= *rows.count || head >= heads.query_heads + 2 * heads.kv_heads) return;
  const RowBatch<1> batch = {row, 1, row + 1};
  RowFinisher<1> finisher(args.epilogue, rows.places, batch, tile, tile);
  float4 turns[1];
  finisher.LoadConstants();
  finisher.LoadOperands(batch, turns);
  WaitForKernelAhead();

  const float* values = args.input.Row(row) + threadIdx.x % 32 * 4;
  const float4 own = LoadFresh<float4>(values + tile * kTileFeatures);
  const float4 other = LoadFresh<float4>(values + (tile ^ 1) * kTileFeatures);
  const float squares = ReduceLanes(SumOfSquares(own) + SumOfSquares(other), Sum());
  const float epsilon =
      head < heads.query_heads ? args.epilogue.query_epsilon : args.epilogue.key_epsilon;
  const bool is_value = head >= heads.query_heads + heads.kv_heads;
  finisher.FinishAll<1>(batch, turns, is_value ? 1 : rsqrtf(squares / heads.head_dim + epsilon),
                        [&](const RowBatch<1>&, float4(&y)[1]) { y[0] = own; });
}

}  // namespace

cudaError_t LaunchWideHeads(const WideHeadArgs& args, const Step& step) {
  const RowSet rows = step.Rows(false);
  const Grid grid = {
      .blocks = dim3(rows.capacity, CeilDiv(args.input.stride / kTileFeatures, kWarps)),
      .threads = kWarps * 32};
  return Launch<FinishWideHeads>(step, grid, args, rows);
}

}  // namespace parley::cuda
