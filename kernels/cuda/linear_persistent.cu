#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear_epilogue.cuh"
#include "kernels/cuda/linear_ring.cuh"

// Hopper's product for many rows. A block stays on its multiprocessor and takes tile after tile,
// all parts of each in turn. While two warpgroups multiply one tile, other warps finish the last.
namespace parley::cuda {
namespace {

// The product of 256 rows needs more registers than a block of four warpgroups may start with.
constexpr int ThreadsFor(int rows) { return (rows > kStagedRows ? 3 : 4) * kWarpgroupThreads; }

// A tile of 256 rows has one part, and is staged in two turns.
template <typename Format, int kRows>
class PersistentBlock {
 public:
  __device__ explicit PersistentBlock(const LinearLaunch& launch)
      : launch_(launch), tiling_(launch.tiling), ring_(launch) {}

  __device__ void Run() const {
    ring_.InitBarriers(kMultiplyWarps, kFinishWarps);
    const int warp = KeepUniform(threadIdx.x / 32);
    if (warp < kMultiplyWarps) {
      if constexpr (!kIsTall) GrowRegisters<168>();
      Multiply(warp);
      ring_.MeetPair();
    } else if (warp < kMultiplyWarps + kFinishWarps) {
      if constexpr (!kIsTall) GrowRegisters<136>();
      Finish(warp - kMultiplyWarps);
      ring_.MeetPair();
    } else {
      if constexpr (!kIsTall) ShrinkRegisters<40>();
      if (warp == kMultiplyWarps + kFinishWarps && IsElected()) FeedWeights();
      if (warp == kMultiplyWarps + kFinishWarps + 1 && IsElected()) FeedInputs();
      ring_.MeetPair();
    }
  }

 private:
  static constexpr bool kIsTall = kRows > kStagedRows;
  static constexpr int kFinishWarps = kIsTall ? 2 : 4;
  // What is left to those warps of a turn that is shared.
  static constexpr int kKeptHalves = kIsTall ? 0 : 1;

  using Ring = LinearRing<Format, kRows, true>;

  struct Tile {
    int weights;
    int first_row;
    int rows;
    bool is_last;

    // The warps that multiply help to finish a turn's rows, unless they can go on to another tile.
    __device__ bool IsShared(int turn) const { return is_last || (turn + 1) * kStagedRows < rows; }
    __device__ bool Has(int turn) const { return turn * kStagedRows < min(rows, kRows); }
  };

  // A band of rows meets all the weights before the next begins.
  template <typename Function>
  __device__ void ForEachTile(Function function) const {
    const int columns = launch_.args.weights.tiles / gridDim.x;
    const int units = columns * tiling_.row_tiles;
    const int count = *launch_.rows.count;
#pragma unroll 1
    for (int unit = blockIdx.y; unit < units; unit += gridDim.y) {
      const int first = unit / (columns * tiling_.band_tiles) * tiling_.band_tiles;
      const int band = min(tiling_.band_tiles, tiling_.row_tiles - first);
      const int in_band = unit - first * columns;
      const int first_row = (first + in_band % band) * kRows;
      function(Tile{static_cast<int>(in_band / band * gridDim.x + blockIdx.x), first_row,
                    min(kRows, count - first_row), unit + gridDim.y >= units});
    }
  }

  __device__ void FeedWeights() const {
    const uint64_t policy = CachePolicy(false);
    RingCursor cursor;
    ForEachTile([&](const Tile& tile) {
      const uint8_t* block = launch_.args.weights.Block(tile.weights, 0);
      ring_.Feed(0, launch_.args.weights.blocks, cursor, [&](int stage) {
        ring_.LoadWeights(block, stage, policy);
        block += ring_.block_bytes_;
      });
    });
    LetNextKernelStart();
  }

  __device__ void FeedInputs() const {
    RingCursor cursor;

    ForEachTile([&](const Tile& tile) {
      ring_.FeedInputs(tile.first_row, tile.rows, 0, launch_.args.weights.blocks, cursor);
    });
  }

  __device__ void MultiplyTile(const Tile& tile, const Format& format, RingCursor& cursor,
                               Ring::Sums& sums) const {
    if constexpr (kIsTall) {
      ring_.MultiplyPart(tile.weights, 0, format, cursor, sums);
    } else {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) sums[i] = -0.0f;  // Adding to this changes no bit.
#pragma unroll 1
      for (int part = 0; part < tiling_.parts; ++part) {
        typename Ring::Sums part_sums;
        ring_.MultiplyPart(tile.weights, part, format, cursor, part_sums);
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) sums[i] += part_sums[i];
      }
    }
  }

  __device__ static void Signal(AsyncBarrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.Arrive();
  }

  __device__ void Multiply(int warp) const {
    const Format format(launch_.args.weights, warp);
    RingCursor cursor;
    int phase = 0;

    ForEachTile([&](const Tile& tile) {
      typename Ring::Sums sums;
      MultiplyTile(tile, format, cursor, sums);
#pragma unroll
      for (int turn = 0; turn < kRows / kStagedRows; ++turn) {
        if (turn > 0 && !tile.Has(turn)) break;
        ring_.barriers_.staging_free.Wait(phase ^ 1);
        if (turn > 0) SyncFirstThreads<kMultiplyThreads>();  // These warps have read them too.
        ForEachSumPair(
            sums,
            [&](int row, float2 pair) {
              Store(ring_.Staged(row - turn * kStagedRows) + FirstOutputOfPair(), pair);
            },
            turn * kStagedRows, kStagedRows);
        Signal(ring_.barriers_.staged);
        if (tile.IsShared(turn)) {
          WaitForKernelAhead();
          FinishRows<kMultiplyWarps, 2 - kKeptHalves>(tile, turn, kKeptHalves, warp, phase);
        }
        phase ^= 1;
      }
    });
  }

  __device__ void Finish(int warp) const {
    WaitForKernelAhead();
    int phase = 0;
    ForEachTile([&](const Tile& tile) {
      for (int row = threadIdx.x - kMultiplyThreads; row < tile.rows; row += kFinishWarps * 32) {
        PrefetchDestination(launch_.args.epilogue, launch_.rows.places, tile.weights,
                            tile.first_row, tile.rows, row);
      }
#pragma unroll 1
      for (int turn = 0; tile.Has(turn); ++turn, phase ^= 1) {
#pragma unroll 1
        for (int half = 0; half < (tile.IsShared(turn) ? kKeptHalves : 2); ++half) {
          FinishRows<kFinishWarps>(tile, turn, half, warp, phase);
        }
        ring_.barriers_.staged.Wait(phase);
        Signal(ring_.barriers_.staging_free);
      }
    });
  }

  // kWarps warps share a turn's rows, from `half` on.
  template <int kWarps, int kHalves = 1>
  __device__ void FinishRows(const Tile& tile, int turn, int half, int warp, int phase) const {
    using Finisher = RowFinisher<4>;
    constexpr int kHalf = kStagedRows / 2;
    constexpr int kCount = kHalves * kHalf / kWarps;
    const LinearEpilogue& epilogue = launch_.args.epilogue;
    const int first_staged = tile.first_row + turn * kStagedRows;
    const int first = first_staged + half * kHalf;
    const Finisher::Batch batch = {first + warp, kWarps,
                                   min(first + kHalves * kHalf, tile.first_row + tile.rows)};
    Finisher finisher(epilogue, launch_.rows.places, batch, tile.weights, tile.weights);
    Finisher::Values operands;
    const int lane = Keep(threadIdx.x % 32);
    finisher.LoadConstants();
    finisher.LoadOperands(batch, operands);
    const float row_scales =
        Format::kSumFactor *
        RowScales(epilogue, RowBatch<kCount>{batch.first, kWarps, batch.end}, -1);
    ring_.barriers_.staged.Wait(phase);
    finisher.FinishAll<kCount>(
        batch, operands, row_scales,
        [&](const Finisher::Batch& rows, Finisher::Values& y) {
          rows.ForAll([&](int i, int row) {
            y[i] = reinterpret_cast<const float4*>(ring_.Staged(row - first_staged))[lane];
          });
        },
        OutlierTerms<Format>(launch_.args, tile.weights));
  }

  const LinearLaunch& launch_;
  const LinearTiling& tiling_;
  const Ring ring_;
};

template <typename Format, int kRows>
__global__ void __launch_bounds__(ThreadsFor(kRows), 1)
    PersistentLinear(const __grid_constant__ LinearLaunch launch) {
  PersistentBlock<Format, kRows>(launch).Run();
}

}  // namespace

cudaError_t LaunchPersistentLinear(const LinearArgs& args, const Step& step) {
  const RowSet rows = step.Rows(args.sample_rows);
  const LinearTiling tiling = ChoosePersistentTiling(args.weights, rows.capacity);
  const int cluster = tiling.paired ? 2 : 1;
  const int blocks = std::min(args.weights.tiles * tiling.row_tiles, kMultiprocessors);
  const Grid grid = {.blocks = dim3(cluster, blocks / cluster),
                     .threads = ThreadsFor(tiling.tile_rows),
                     .shared_bytes = tiling.shared_bytes,
                     .cluster = cluster};
  return WithFormat(args, [&]<typename Format>() {
    const LinearLaunch launch = {args, tiling, rows};
    if constexpr (!IsGrouped(Format::kFormat)) {
      if (tiling.tile_rows == 256) return Launch<PersistentLinear<Format, 256>>(step, grid, launch);
    }
    return Launch<PersistentLinear<Format, 128>>(step, grid, launch);
  });
}

}  // namespace parley::cuda
