#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax.cuh"

// What follows the main attention kernel: merging shared queries, and adapters' own keys.
namespace parley::cuda {
namespace {

// A thread takes two columns of one query through all of its segments.
template <int kDim>
__device__ void MergeQuery(const AttentionArgs& args, const AttentionMerge& query, bool is_real) {
  constexpr int kInFlight = 18;

  const int begin = SegmentOf(FirstVisibleTile(args, query.position));
  const int end = SegmentOf(query.position / kPageTokens) + 1;
  const int column = threadIdx.x * 2;
  Softmax total;
  float2 values = {};
  const int head = blockIdx.x * (args.kv.heads.query_heads / args.kv.heads.kv_heads) + query.head;

  const float value_scale = KvScale(args, blockIdx.x, true);
  if (is_real) WaitForKernelAhead();
  for (int first = begin; first < end; first += kInFlight) {
    float2 weights[kInFlight];
    float2 parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int partial =
          PartialIndex(args, query.first_partial + (first + i) * query.partial_stride, blockIdx.x);
      weights[i] = {kNoScore, 0};
      parts[i] = {};
      if (first + i >= end) continue;
      weights[i] = LoadFresh<float2>(args.workspace.weights + partial * 2);
      parts[i] = LoadFresh<float2>(args.workspace.values + partial * kDim + column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Merge merge(total, {weights[i].x, weights[i].y});
      values = {merge(values.x, parts[i].x), merge(values.y, parts[i].y)};
    }
  }
  const float factor = value_scale / total.sum;
  const uint32_t pair = PackBf16(values.x * factor, values.y * factor);
  StoreHead(args, query.row, head, [&](auto store) { store(is_real ? column : kDim, pair); });
}

template <int kDim>
__global__ void __launch_bounds__(kDim / 2)
    MergeSegments(const __grid_constant__ AttentionLaunch launch, const bool rehearses) {
  LetNextKernelStart();
  if (blockIdx.y >= launch.plan.header->attention_merges) return;
  const AttentionMerge query = launch.plan.attention_merges[blockIdx.y];
  AfterRehearsal(rehearses, [&](bool is_real) { MergeQuery<kDim>(launch.args, query, is_real); });
}

constexpr int kPrefixWarps = 4;

// A warp takes one head of one row, four columns to a lane.
__global__ void AttendToPrefix(const __grid_constant__ AttentionLaunch launch) {
  const AttentionArgs& args = launch.args;
  const PaddedHeads& heads = args.kv.heads;
  const int row = blockIdx.x;
  const int head = blockIdx.y * kPrefixWarps + threadIdx.x / 32;
  const int column = threadIdx.x % 32 * 4;
  LetNextKernelStart();
  WaitForKernelAhead();
  if (row >= launch.plan.header->rows || head >= heads.query_heads) return;
  const int adapter = launch.plan.places[row].adapter;
  if (adapter < 0 || args.prefixes[adapter].length == 0) return;
  const AttentionPrefix prefix = args.prefixes[adapter];

  const bool has_columns = column < heads.padded_dim;
  const Bf16* queries = args.queries + (row * heads.query_heads + head) * heads.padded_dim;
  const float4 query = has_columns ? UnpackBf16(LoadFresh<uint2>(queries + column)) : Splat(0);
  const int kv_head = head / (heads.query_heads / heads.kv_heads);
  Softmax total;
  float4 sum = Splat(0);
  for (int i = 0; i < prefix.length; ++i) {
    const int at = (i * heads.kv_heads + kv_head) * heads.padded_dim + (has_columns ? column : 0);
    const float score = ReduceLanes(SumOf(query * LoadOr(prefix.keys, at, 0)), Sum());
    const Merge merge(total, {score * args.scale * kLog2E, 1});
    const float4 v = LoadOr(prefix.values, at, 0);
    sum = {merge(sum.x, v.x), merge(sum.y, v.y), merge(sum.z, v.z), merge(sum.w, v.w)};
  }

  sum = sum * (prefix.gates[head] / total.sum);
  for (int i = 0; i < 4 && column + i < heads.head_dim; i += 2) {
    const int output = head * heads.head_dim + column + i;
    const float4 old = UnpackBf16({LoadFresh<uint32_t>(args.output.At(row, output * 2)), 0});
    const uint32_t pair = PackBf16(old.x + (i ? sum.z : sum.x), old.y + (i ? sum.w : sum.y));
    StoreHead(args, row, head, [&](auto store) { store(column + i, pair); });
  }
}

}  // namespace

cudaError_t LaunchAttention(const AttentionArgs& args, const Step& step) {
  const PaddedHeads& heads = args.kv.heads;
  const AttentionLaunch launch = {args, step.plan};
  cudaError_t error = cudaSuccess;
  if (step.shape.wide_items > 0) error = LaunchWideAttention(args, step);
  if (error == cudaSuccess && step.shape.attention_items > 0) {
    error = step.portable ? LaunchPortableAttention(args, step) : LaunchHopperAttention(args, step);
  }
  if (error == cudaSuccess && step.shape.narrow_items > 0)
    error = LaunchNarrowAttention(args, step);
  if (error == cudaSuccess && step.shape.attention_merges > 0) {
    const Grid grid = {.blocks = dim3(heads.kv_heads, step.shape.attention_merges),
                       .threads = heads.padded_dim / 2};

    const bool rehearses = HasTimeToRehearse(step, grid.blocks);
    error = heads.padded_dim == 64    ? Launch<MergeSegments<64>>(step, grid, launch, rehearses)
            : heads.padded_dim == 128 ? Launch<MergeSegments<128>>(step, grid, launch, rehearses)
                                      : Launch<MergeSegments<256>>(step, grid, launch, rehearses);
  }
  if (error != cudaSuccess || !args.prefixes) return error;
  const Grid grid = {.blocks = dim3(step.shape.rows, CeilDiv(heads.query_heads, kPrefixWarps)),
                     .threads = kPrefixWarps * 32};
  return Launch<AttendToPrefix>(step, grid, launch);
}

}  // namespace parley::cuda
