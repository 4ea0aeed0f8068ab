#include "kernels/cuda/attention_hopper.cuh"

// Attention for long runs of new tokens. A block stays on its multiprocessor and takes item after
// item: one warpgroup fetches, and two share each tile, with 64 queries each.
namespace parley::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kAttendingWarps = 8;
constexpr int kCopyThreads = 96;  // They fetch the queries, and widen FP8 tiles.

template <int kDim, bool kFp8>
class WideBlock {
 public:
  using Run = TileRun<kDim, kFp8>;
  using Queries = QueryPair<kDim>;

  // A tile's keys, its values, and a warpgroup's queries are each of this size.
  static constexpr int kUnit = Run::kKeyBytes;
  struct Shared {
    SharedRing<2, 2 * kUnit>::Stages queries;
    SharedRing<4, 2 * kUnit>::Stages tiles;
    SharedRing<2, kFp8 ? kUnit : 16>::Stages stored_tiles;
    SharedRing<2, 2 * kUnit>::Barriers query_barriers;
    SharedRing<4, 2 * kUnit>::Barriers tile_barriers;
    SharedRing<2, kFp8 ? kUnit : 16>::Barriers stored_barriers;
  };

  __device__ explicit WideBlock(const AttentionLaunch& launch) : launch_(launch) {}

  __device__ void Work() {
    if (threadIdx.x == 0) {
      queries_.Init(kCopyThreads, kAttendingWarps);
      tiles_.Init(kFp8 ? kCopyThreads : 1, kAttendingWarps);
      stored_tiles_.Init(1, kCopyThreads);
      AsyncBarrier::PublishInit();
    }
    __syncthreads();
    const int warp = KeepUniform(threadIdx.x / 32);
    if (warp < kAttendingWarps) {
      GrowRegisters<224>();

      ForEachItem([&](const AttentionItem& item, int head) { Attend(item, head, warp / 4); });
    } else {
      ShrinkRegisters<56>();
      if (warp > kAttendingWarps) {
        ForEachItem([&](const AttentionItem& item, int head) { Copy(item, head); });
      } else if (IsElected()) {
        ForEachItem([&](const AttentionItem& item, int head) { Fetch(item, head); });
      }
    }
  }

 private:
  // The items come longest first, so blocks take them back and forth to end together.
  template <typename Function>
  __device__ void ForEachItem(Function function) const {
    const PlanHeader& header = *launch_.plan.header;
    const int heads = launch_.args.kv.heads.kv_heads;
    const int units = header.wide_items * heads;
    const AttentionItem* items =
        launch_.plan.attention_items + header.attention_items + header.narrow_items;
#pragma unroll 1
    for (int round = 0;; ++round) {
      const int unit = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      if (unit >= units) return;
      const AttentionItem item = items[unit / heads];
      function(item, unit % heads);
    }
  }

  __device__ void Fetch(const AttentionItem& item, int head) {
    const Run run(launch_, item, head, Queries(launch_, item, head));
    int page = run.pages[run.begin];
    WaitForKernelAhead();
#pragma unroll 1
    for (int tile = run.begin; tile < run.end; ++tile) {
      const int next_page = run.pages[min(tile + 1, run.end - 1)];
      const auto load = [&](auto& ring) {
        LoadTile(run, tile, page, ring.AwaitFree(), ring.Full());
        ring.Advance();
      };
      kFp8 ? load(stored_tiles_) : load(tiles_);
      page = next_page;
    }
  }

  __device__ void Copy(const AttentionItem& item, int head) {
    constexpr int kPieces = kDim / 8;
    const int thread = threadIdx.x - (kThreads - kCopyThreads);
    const Queries queries(launch_, item, head);
    uint8_t* to = queries_.AwaitFree();
    WaitForKernelAhead();
#pragma unroll 4
    for (int query = thread / kPieces; query < kWideItemQueries; query += kCopyThreads / kPieces) {
      const TiledRows rows = {to + query / kItemQueries * kUnit, kItemQueries};
      StartCopy(rows.At(query % kItemQueries, thread % kPieces * 16),
                queries.Source(min(query, item.num_queries - 1)) + thread % kPieces * 8);
    }
    CommitCopies();
    WaitForCopies<0>();
    Hand(queries_);
    if constexpr (kFp8) {
      const Run run(launch_, item, head, queries);
#pragma unroll 1
      for (int tile = run.begin; tile < run.end; ++tile) {
        run.template Widen<kCopyThreads>(tile, stored_tiles_.AwaitFull(), tiles_.AwaitFree(),
                                         thread);
        Hand(tiles_);
        stored_tiles_.Free().Arrive();
        stored_tiles_.Advance();
      }
    }
  }

  template <typename Ring>
  __device__ static void Hand(Ring& ring) {
    PublishToTensorCores();
    ring.Full().Arrive();
    ring.Advance();
  }

  __device__ static void StartScores(Queries::Scores& scores, uint64_t queries,
                                     const uint8_t* keys) {
    const uint64_t lines = DescribeLines(keys);
    BeginMmas();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      Mma<kPageTokens>::Bf16(scores, SixteenOf(queries, i), SixteenOf(lines, i), i > 0);
    }
    CommitMmas();
  }

  // A tile's scores are weighed while the tile before meets its values.
  __device__ void Attend(const AttentionItem& item, int head, int warpgroup) {
    Queries queries(launch_, item, head, warpgroup * kItemQueries);
    const uint64_t query_lines = DescribeLines(queries_.AwaitFull() + warpgroup * kUnit);
    const bool signals = threadIdx.x % 32 == 0;
    typename Queries::Scores scores;
    typename Queries::Weights weights;
    typename Queries::Values values;
    float factors[2];
    Merge merges[2];

    int tile = KeepUniform(queries.FirstTile());
    const int end = KeepUniform(item.end_tile);
    const uint8_t* keys = tiles_.AwaitFull();
    StartScores(scores, query_lines, keys);
    WaitForMmas<0>();
    Pin(scores);
    queries.Weigh(tile, scores, factors);
    bool adds = false;
#pragma unroll 1
    while (++tile < end) {
      Queries::Pack(scores, weights);
      const uint8_t* last_keys = keys;
      AsyncBarrier& last_free = tiles_.Free();
      tiles_.Advance();
      keys = tiles_.AwaitFull();

      StartScores(scores, query_lines, keys);
      StartValues(values, weights, last_keys + kUnit, adds);

      adds = !StartsSegment(tile);
      if (!adds) queries.EndSegment(merges);
      WaitForMmas<1>();
      Pin(scores);
      queries.Weigh(tile, scores, factors);
      Pin(scores);
      // Outside these branches, the assembler would move the wait ahead of the weighing.
      const auto await_values = [&] {
        WaitForMmas<0>();
        Pin(values);
        if (signals) last_free.Arrive();
      };
      if (adds) {
        await_values();
        Queries::Rescale(values, factors);
      } else {
        await_values();
        queries.AddSegment(values, merges);
      }
    }
    if (signals) queries_.Free().Arrive();
    queries_.Advance();
    Queries::Pack(scores, weights);
    StartValues(values, weights, keys + kUnit, adds);
    queries.EndSegment(merges);
    WaitForMmas<0>();
    Pin(values);
    if (signals) tiles_.Free().Arrive();
    tiles_.Advance();
    queries.AddSegment(values, merges);
    queries.template StoreTotals<PairColumns>(0);
  }

  const AttentionLaunch& launch_;
  Shared& shared_ = *reinterpret_cast<Shared*>(SharedMemory());
  SharedRing<2, 2 * kUnit> queries_ = {shared_.queries, shared_.query_barriers};
  SharedRing<4, 2 * kUnit> tiles_ = {shared_.tiles, shared_.tile_barriers};
  SharedRing<2, kFp8 ? kUnit : 16> stored_tiles_ = {shared_.stored_tiles, shared_.stored_barriers};
};

template <int kDim, bool kFp8>
__global__ void __launch_bounds__(kThreads, 1)
    WideAttention(const __grid_constant__ AttentionLaunch launch) {
  LetNextKernelStart();
  WideBlock<kDim, kFp8>(launch).Work();
}

template <int kDim, bool kFp8>
cudaError_t LaunchKind(const AttentionArgs& args, const Step& step) {
  const int units = step.shape.wide_items * args.kv.heads.kv_heads;
  const Grid grid = {.blocks = dim3(std::min(units, kMultiprocessors)),
                     .threads = kThreads,
                     .shared_bytes = sizeof(typename WideBlock<kDim, kFp8>::Shared)};
  return Launch<WideAttention<kDim, kFp8>>(step, grid, AttentionLaunch{args, step.plan});
}

}  // namespace

cudaError_t LaunchWideAttention(const AttentionArgs& args, const Step& step) {
  const bool fp8 = args.kv.fp8_scales;
  if (args.kv.heads.padded_dim == 64) {
    return fp8 ? LaunchKind<64, true>(args, step) : LaunchKind<64, false>(args, step);
  }
  return fp8 ? LaunchKind<128, true>(args, step) : LaunchKind<128, false>(args, step);
}

}  // namespace parley::cuda
