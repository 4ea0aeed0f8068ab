#pragma once

#include "kernels/cuda/attention_queries.cuh"
#include "kernels/cuda/launch.cuh"

// One kernel serves prefill and decode. A block holds 64 queries, whether or not there are so many:
// tensor cores outrun memory by enough that a decode step loses nothing by the empty rows.
namespace parley::cuda {

inline constexpr int kColumnBytes = kPageTokens * kLineBytes;

// Two of four FP8 values, as BF16. The shift would make a number of a NaN, whose seven bits alone
// carry into the eighth. A head in the cache is all NaN or has none, so a look at some is enough.
__device__ inline uint32_t WidenFp8(uint32_t values, bool odd) {
  return AsBits(__hmul2_rn(ShiftFp8(values, odd), __float2bfloat162_rn(0x1p120f)));
}
__device__ inline bool HasFp8Nan(uint32_t values) {
  return ((values & 0x7F7F7F7F) + 0x01010101) & 0x80808080;
}

// The tiles that a block reads, and how they lie in shared memory: a ring of stages, each a tile's
// keys and values as stored, and for FP8 one more stage in BF16.
template <int kHeadDim, bool kIsFp8>
struct TileRun : PairColumns {
  static constexpr int kDim = kHeadDim;
  // A warpgroup has registers for 128 columns of values, so wider heads take two. Both score all
  // keys.
  static constexpr int kOwnDim = std::min(kDim, 128);
  static constexpr int kThreads = kDim / kOwnDim * kWarpgroupThreads;
  static constexpr bool kFp8 = kIsFp8;
  static constexpr int kKeyBytes = kPageTokens * kDim * 2;  // In BF16.
  static constexpr int kStageBytes = kFp8 ? kKeyBytes : 2 * kKeyBytes;
  static constexpr int kRingOffset = kFp8 ? 2 * kKeyBytes : 0;

  __device__ TileRun(const AttentionLaunch& launch, const AttentionItem& item, int kv_head,
                     const auto& queries)
      : kv(launch.args.kv),
        kv_head(kv_head),
        pages(launch.plan.lists + item.chunk.first_page),
        begin(queries.FirstTile()),
        end(item.end_tile),

        old_tiles(item.chunk.first_position / kPageTokens),
        keys(queries.Keys()),
        read_once(item.chunk.num_rows * kv.heads.query_heads <= kItemQueries * kv.heads.kv_heads) {}

  const KvLayer& kv;
  int kv_head;
  const int32_t* pages;
  int begin;
  int end;

  int old_tiles;  // Those that earlier steps filled.
  int keys;       // Later slots may hold anything, NaN included.
  bool read_once;

  __device__ const uint8_t* Source(int page) const { return kv.Tile(page, kv_head, false); }
  __device__ int LiveKeys(int tile) const { return keys - tile * kPageTokens; }
  __device__ static int FirstOwnColumn() {
    return kDim == kOwnDim ? 0 : KeepUniform(threadIdx.x / kWarpgroupThreads) * kOwnDim;
  }

  __device__ static uint8_t* Stage(int stage) {
    return SharedMemory() + kRingOffset + stage * kStageBytes;
  }

  // Writes an FP8 stage as BF16, with zeros in its unused slots. kTeam threads share the work.
  template <int kTeam>
  __device__ void Widen(int tile, const uint8_t* stage, uint8_t* to, int thread) const {
#pragma unroll(kTeam == kThreads ? 16 : 4)
    for (unsigned done = 0; done < kStageBytes; done += kTeam * 8) {
      const unsigned byte = done + thread * 8;
      if (kStageBytes % (kTeam * 8) != 0 && byte >= kStageBytes) break;
      const int key = byte / kDim % kPageTokens;
      const uint2 v =
          key < LiveKeys(tile) ? *reinterpret_cast<const uint2*>(stage + byte) : uint2{};
      const bool has_nan = HasFp8Nan(v.x);
      const uint32_t first = has_nan ? 0x7FC07FC0 : WidenFp8(v.x, false);
      const TiledRows rows = {to + byte / (kPageTokens * kDim) * kKeyBytes, kPageTokens};
      Store(rows.At(key, byte % kDim * 2),
            uint4{first, WidenFp8(v.x, true), WidenFp8(v.y, false), WidenFp8(v.y, true)});
    }
  }
};

// `Tiles` is the card's way to load tiles and multiply by them.
template <typename Tiles, int kHalves>
__device__ void AttendItem(const AttentionLaunch& launch, const AttentionItem item) {
  using Run = Tiles::Run;
  using Queries = QueryPair<Run::kOwnDim, kHalves>;
  Queries queries(launch, item, blockIdx.x);
  Tiles tiles({launch, item, static_cast<int>(blockIdx.x), queries});
  const int first_own = Run::FirstOwnColumn();
  const Bf16* sources[2] = {queries.Source(queries.Query(0)), queries.Source(queries.Query(1))};

  tiles.Start();

  // Other warps only take part in the products.
  const bool has_queries = kHalves == 2 || KeepUniform(threadIdx.x / 32) == 0;
  uint32_t fragments[Run::kDim / 16][4];
#pragma unroll
  for (int i = 0; i < Run::kDim / 4; ++i) {
    fragments[i / 4][i % 4] = i % 2 < kHalves && queries.Query(i % 2) < item.num_queries
                                  ? LoadFresh<uint32_t>(sources[i % 2] + Run::PairColumn(i / 2))
                                  : 0;
  }
  for (int tile = queries.FirstTile(); tile < item.end_tile;) {
    const int begin = tile;
    typename Queries::Values values;
#pragma unroll 1
    for (const int end = min(SegmentEnd(tile), item.end_tile); tile < end; ++tile) {
      tiles.With(tile, [&](const uint8_t* keys) {
        typename Queries::Scores scores;
        typename Queries::Weights weights = {};
        float factors[2];
        Tiles::MultiplyKeys(scores, fragments, keys);
        if (has_queries) {
          queries.Weigh(tile, scores, factors);
          Queries::Pack(scores, weights);
          if (tile > begin) Queries::Rescale(values, factors);
        }
        Tiles::MultiplyValues(values, weights, keys + Run::kKeyBytes + first_own * 2 * kPageTokens,
                              tile > begin);
      });
    }
    if (!has_queries) continue;
    if (item.first_partial >= 0) {
      queries.template StoreSegment<Run>(SegmentOf(begin), values, first_own);
    } else {
      Merge merges[2];
      queries.EndSegment(merges);
      queries.AddSegment(values, merges);
    }
  }
  if (item.first_partial < 0) queries.template StoreTotals<Run>(first_own);
}

template <typename Tiles, int kHalves>
__global__ void __launch_bounds__(Tiles::Run::kThreads,
                                  Tiles::Run::kDim == 64 ? 3 : 256 / Tiles::Run::kDim)
    Attention(const __grid_constant__ AttentionLaunch launch) {
  LetNextKernelStart();
  if (blockIdx.y < launch.plan.header->attention_items)
    AttendItem<Tiles, kHalves>(launch, launch.plan.attention_items[blockIdx.y]);
}

template <typename Tiles>
cudaError_t LaunchTiles(const AttentionArgs& args, const Step& step) {
  const Grid grid = {.blocks = dim3(args.kv.heads.kv_heads, step.shape.attention_items),
                     .threads = Tiles::Run::kThreads,
                     .shared_bytes = Tiles::kSharedBytes};
  const AttentionLaunch launch = {args, step.plan};
  if constexpr (Tiles::kServesFewQueries) {
    if (step.shape.has_few_queries) return Launch<Attention<Tiles, 1>>(step, grid, launch);
  }
  return Launch<Attention<Tiles, 2>>(step, grid, launch);
}

template <template <typename> typename Tiles>
cudaError_t LaunchAttentionWith(const AttentionArgs& args, const Step& step) {
  const auto launch = [&]<int kDim>() {
    return args.kv.fp8_scales ? LaunchTiles<Tiles<TileRun<kDim, true>>>(args, step)
                              : LaunchTiles<Tiles<TileRun<kDim, false>>>(args, step);
  };
  if (args.kv.heads.padded_dim == 64) return launch.template operator()<64>();
  if (args.kv.heads.padded_dim == 128) return launch.template operator()<128>();
  return launch.template operator()<256>();
}

}  // namespace parley::cuda
