#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear_epilogue.cuh"
#include "kernels/cuda/linear_ring.cuh"

// Hopper's product with one tile to a block: 128 outputs of up to kRows rows, over one part of the
// inputs. The warps that multiply then finish whole rows.
namespace parley::cuda {

inline constexpr int kLinearThreads = kMultiplyThreads + 64;

// With kListed, each layer of the grid takes an entry of LinearArgs::groups.
template <typename Format, int kRows, bool kListed>
class LinearBlock {
 public:
  __device__ explicit LinearBlock(const LinearLaunch& launch)
      : launch_(launch), tiling_(launch.tiling), weights_(launch.args.weights), ring_(launch) {}

  __device__ void Run() {
    if constexpr (!kListed) {
      PlaceInGrid();
      if (first_row_ >= tiling_.row_tiles * kRows) return;
    }
    if (kListed && IsAnnounced() && threadIdx.x == kMultiplyThreads) AwaitAnnouncement();
    ring_.InitBarriers(1, 1);
    // The shuffle tells the compiler that a warp never diverges here.
    const int warp = KeepUniform(threadIdx.x / 32);
    if constexpr (kListed) {
      PlaceInList();
      if (group_.rows == 0) return IsAnnounced() ? WaitForKernelAhead() : void();
    }
    if (ClusterSize() > 1 && kIsSmall) ArriveAtCluster();
    if (warp < kMultiplyWarps) {
      MultiplyAndFinish(warp);
    } else {
      if (warp == kMultiplyWarps && IsElected()) FeedWeights();
      if (warp == kMultiplyWarps + 1 && IsElected()) FeedInputs();
      if (ClusterSize() > 1 && kIsSmall) WaitForCluster();
      if (ClusterSize() > 1 && !kIsSmall) ArriveAtCluster(), WaitForCluster();
    }
    // The other blocks may still read this one's sums.
    if (ClusterSize() > 1 && !kIsSmall) ArriveAtCluster(), WaitForCluster();
    ring_.MeetPair();
  }

 private:
  static constexpr bool kIsSmall = kRows <= kSmallTileRows;
  static constexpr bool kIsLarge = kRows == 256;
  static constexpr int kRowsInFlight = kIsLarge ? 8 : kRows >= 32 ? 4 : kRows / kMultiplyWarps;

  using Sums = float[kRows / 2];
  using Finisher = RowFinisher<kRowsInFlight>;

  __device__ int ClusterSize() const { return kIsLarge ? 1 : tiling_.parts; }
  __device__ int Part() const { return kIsLarge ? 0 : blockIdx.x; }
  __device__ int FirstBlock() const { return ring_.PartStart(Part()); }
  __device__ int EndBlock() const { return ring_.PartStart(Part() + 1); }
  __device__ int WeightTile() const {
    return kListed ? group_.matrix * weights_.tiles + blockIdx.y : tile_;
  }
  __device__ int LiveRows() const {
    return kListed ? group_.rows : min(kRows, *launch_.rows.count - first_row_);
  }

  __device__ void PlaceInGrid() {
    const int band = tiling_.band_tiles;
    tile_ = kIsSmall           ? blockIdx.y
            : ring_.IsPaired() ? blockIdx.y / band * 2 + blockIdx.x
                               : blockIdx.y / band;
    first_row_ = kIsSmall ? 0 : (blockIdx.z * band + blockIdx.y % band) * kRows;
  }

  __device__ bool IsAnnounced() const {
    return launch_.args.groups.announced && launch_.rows.capacity == 1;
  }
  __device__ void AwaitAnnouncement() const {
    const volatile int32_t* announced = launch_.args.groups.announced + blockIdx.z;
    int32_t value = 0;
    while ((value = *announced) == 0) __nanosleep(20);
    ring_.barriers_.announced = value;
  }

  __device__ void PlaceInList() {
    if (IsAnnounced()) {
      const int matrix = ring_.barriers_.announced - kAnnouncedOffset;
      group_ = {matrix, static_cast<int>(blockIdx.z) * kFewestGroupRows, matrix >= 0};
    } else {
      group_ = LoadGroup(launch_.args.groups, blockIdx.z);
    }
    tile_ = group_.first_output_tile + blockIdx.y;
    first_row_ = group_.first_row;
  }

  // Weights do not depend on the kernel ahead, so memory stays busy while that one ends.
  __device__ void FeedWeights() const {
    const uint64_t policy = CachePolicy(tiling_.row_tiles == 1);
    const int bytes = ring_.block_bytes_;
    const uint8_t* block = weights_.Block(WeightTile(), FirstBlock());
    int left = EndBlock() - FirstBlock();
    int unpaced = tiling_.stages_in_flight;
    int free = ring_.stages_;

    RingCursor cursor, oldest;
    ring_.Feed(0, left, cursor, [&](int stage) {
      if (--unpaced < 0) {
        ring_.barriers_.weights[oldest.stage].Wait(oldest.phase);
        oldest.Advance(ring_.stages_);
      }
      ring_.LoadWeights(block, stage, policy);
      block += bytes;
      --left;
      if (--free == 0) PrefetchWhileFull(block, min(left, tiling_.prefetch_blocks));
      if (left > tiling_.last_blocks) return;
      // Later kernels take it that the list is complete.
      if (kListed && launch_.args.groups.announced) WaitForKernelAhead();
      LetNextKernelStart();
    });
  }

  // If the ring has filled before the inputs came, the next blocks go to L2, at memory's own pace.
  __device__ void PrefetchWhileFull(const uint8_t* block, int count) const {
    if (count > 0) ring_.barriers_.weights[ring_.stages_ - 1].Wait(0);
    for (int i = 0; i < count && !ring_.barriers_.free[0].HasPassed(0); ++i) {
      BulkPrefetchToL2(block + i * ring_.block_bytes_, ring_.block_bytes_);
      const uint32_t start = clock();
      while (static_cast<uint32_t>(clock()) - start < tiling_.prefetch_cycles) continue;
    }
  }

  __device__ void FeedInputs() const {
    const int rows = LiveRows();
    const int begin = FirstBlock();
    const int end = EndBlock();
    RingCursor cursor;
    ring_.FeedInputs(first_row_, rows, begin, end, cursor);
  }

  // In a cluster, block r % size finishes row r. The few sums of a small tile are sent to staged
  // rows of their own there. Those of a larger one are fetched, which is quicker for whole rows.
  __device__ void Stage(const Sums& sums, int rows) const {
    const int output = FirstOutputOfPair();
    const int size = ClusterSize();
    if (!kIsSmall || size == 1) {
      if (!kIsSmall) SyncFirstThreads<kMultiplyThreads>();
      ForEachSumPair(sums, [&](int row, float2 pair) { Store(ring_.Staged(row) + output, pair); });
      size > 1 ? SyncSharedMemoryOfCluster() : SyncFirstThreads<kMultiplyThreads>();
      return;
    }
    const int reciprocal = 65535 / size + 1;
    if (threadIdx.x == 0) {
      const int own_rows = (rows - Part() + size - 1) * reciprocal >> 16;
      ring_.barriers_.staged.ArriveExpecting(own_rows * size * kTileFeatures * 4);
    }
    WaitForCluster();  // Its barriers are ready.
    ForEachSumPair(sums, [&](int row, float2 pair) {
      if (row >= rows) return;
      const int first = (row * reciprocal >> 16) * size;
      SendToBlock(row - first, ring_.Staged(first + Part()) + output, pair, ring_.barriers_.staged);
    });
    ring_.barriers_.staged.Wait(0);
  }

  __device__ void LoadStaged(const Finisher::Batch& batch, Finisher::Values& y) const {
    const int column = Keep(threadIdx.x % 32 * 4);
    const auto load = [&](int part, Finisher::Values& to) {
      batch.ForAll([&](int i, int row) {
        const float* sums =
            ring_.Staged(row - first_row_ + (kIsSmall ? part - Part() : 0)) + column;
        to[i] = kIsSmall || part < 0 ? *reinterpret_cast<const float4*>(sums)
                                     : LoadFromBlock(part, sums);
      });
    };
    if (!kIsSmall && ClusterSize() == 1) return load(-1, y);
    load(0, y);
#pragma unroll 1
    for (int part = 1; part < ClusterSize(); ++part) {
      typename Finisher::Values more;
      load(part, more);
      batch.ForAll([&](int i, int) { y[i] = y[i] + more[i]; });
    }
  }

  // The cluster's warps take the rows in turn.
  __device__ void MultiplyAndFinish(int warp) const {
    const int rows = KeepUniform(LiveRows());
    const Format format(weights_, warp);
    const typename Finisher::Batch batch = {first_row_ + warp * ClusterSize() + Part(),
                                            ClusterSize() * kMultiplyWarps, first_row_ + rows};
    Finisher finisher(launch_.args.epilogue, launch_.rows.places, batch, tile_, WeightTile(),
                      group_.matrix);
    typename Finisher::Values operands;
    PrefetchDestination(launch_.args.epilogue, launch_.rows.places, tile_, first_row_, rows,
                        threadIdx.x);

    // The epilogue's loads start as early as the registers that the sums leave allow.
    constexpr bool kLoadsBeforeStaging = !kIsSmall && kRows <= 64;
    if constexpr (kIsSmall) finisher.LoadConstants();
    WaitForKernelAhead();
    if constexpr (kIsSmall) finisher.LoadOperands(batch, operands);
    const float row_scales =
        Format::kSumFactor *
        RowScales(launch_.args.epilogue,
                  RowBatch<kRows / kMultiplyWarps>{batch.first, batch.stride, batch.end},
                  group_.matrix);
    Sums sums;
    RingCursor cursor;
    ring_.MultiplyPart(WeightTile(), Part(), format, cursor, sums);
    if constexpr (!kIsSmall && !kLoadsBeforeStaging) Stage(sums, rows);
    if constexpr (!kIsSmall) finisher.LoadConstants(), finisher.LoadOperands(batch, operands);
    if constexpr (kIsSmall || kLoadsBeforeStaging) Stage(sums, rows);

    finisher.template FinishAll<kRows / kMultiplyWarps>(
        batch, operands, row_scales, [&](const auto& rows, auto& y) { LoadStaged(rows, y); },
        OutlierTerms<Format>(launch_.args, WeightTile()));
  }

  const LinearLaunch& launch_;
  const LinearTiling& tiling_;
  const PackedWeights& weights_;
  RowGroup group_ = {.matrix = -1};
  int tile_ = 0;
  int first_row_ = 0;
  const LinearRing<Format, kRows, kIsLarge> ring_;
};

template <typename Format, int kRows, bool kListed = false>
__global__ void __maxnreg__(FillsMultiprocessor(Format::kFormat, kRows) ? 168
                            : kRows <= kSmallTileRows                   ? 80
                                                                        : 96)
    Linear(const __grid_constant__ LinearLaunch launch) {
  LinearBlock<Format, kRows, kListed>(launch).Run();
}

template <typename Format>
cudaError_t LaunchFormat(const LinearArgs& args, const Step& step) {
  const RowSet rows = step.Rows(args.sample_rows);
  const LinearTiling tiling = ChooseTiling(args.weights, args.epilogue.accumulate, rows.capacity);
  const LinearLaunch launch = {args, tiling, rows};
  const int cluster = tiling.paired ? 2 : tiling.parts;
  const Grid grid = {
      .blocks = dim3(cluster, args.weights.tiles / (tiling.paired ? 2 : 1) * tiling.band_tiles,
                     CeilDiv(tiling.row_tiles, tiling.band_tiles)),
      .threads = kLinearThreads,
      .shared_bytes = tiling.shared_bytes,
      .cluster = cluster,
      .hogs_registers = tiling.hogs_registers};

  if constexpr (IsGrouped(Format::kFormat)) {
    if (tiling.tile_rows == 256) return Launch<Linear<Format, 256>>(step, grid, launch);
  }
  switch (tiling.tile_rows) {
    case 8:
      return Launch<Linear<Format, 8>>(step, grid, launch);
    case 16:
      return Launch<Linear<Format, 16>>(step, grid, launch);
    case 32:
      return Launch<Linear<Format, 32>>(step, grid, launch);
    case 64:
      return Launch<Linear<Format, 64>>(step, grid, launch);
    default:
      return Launch<Linear<Format, 128>>(step, grid, launch);
  }
}

}  // namespace parley::cuda
