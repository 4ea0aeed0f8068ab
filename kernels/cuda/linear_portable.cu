#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear_epilogue.cuh"
#include "kernels/cuda/linear_formats.cuh"
#include "kernels/cuda/linear_tiling.h"

// The product kernel for cards without bulk copies, clusters or warpgroup products. It shares the
// packing, the widening and the epilogue with Hopper's. With few rows each part of a sum has a
// block of its own, and the last to finish adds them up; with many, one block takes the parts in
// turn.
namespace parley::cuda {
namespace {

struct PortableLaunch {
  LinearArgs args;
  RowSet rows;
  int parts;
};

template <typename Format, int kRows>
class PortableBlock {
 public:
  static constexpr int kLines = LinesPerBlock(Format::kFormat);
  static constexpr int kInputBytes = kLines * kRows * kLineBytes;
  static constexpr int kStageBytes =
      kInputBytes + CodeBytes(Format::kFormat) + (IsGrouped(Format::kFormat) ? 4 * kGroupBytes : 0);
  // The smallest cards give a block 99 KB.
  static constexpr int kStages = std::min(4, 98 * 1024 / kStageBytes);

  __device__ explicit PortableBlock(const PortableLaunch& launch)
      : launch_(launch),
        weights_(launch.args.weights),
        group_(GroupOf(launch)),
        tile_(group_.first_output_tile + blockIdx.z),
        weight_tile_(max(group_.matrix, 0) * weights_.tiles + blockIdx.z),
        first_row_(group_.first_row),
        rows_(group_.rows) {}

  __device__ void Run() const {
    if (rows_ <= 0) return;
    float sums[kRows / 2];
    Multiply(sums);

    const int blocks = gridDim.x;
    const int stride = blocks > 1 ? kTileFeatures : kStagedRowFloats;
    float* staged = blocks > 1 ? launch_.args.workspace.sums + tile_ * blocks * kRows * stride
                               : reinterpret_cast<float*>(SharedMemory());
    __syncthreads();
    ForEachSumPair(sums, [&](int row, float2 pair) {
      if (row < rows_)
        Store(staged + (blockIdx.x * kRows + row) * stride + FirstOutputOfPair(), pair);
    });
    if (!IsLastBlock(launch_.args.workspace.finished + tile_, blocks)) return;

    const RowBatch<2> batch = {first_row_ + static_cast<int>(threadIdx.x / 32), kMultiplyWarps,
                               first_row_ + rows_};
    RowFinisher<2> finisher(launch_.args.epilogue, launch_.rows.places, batch, tile_, weight_tile_,
                            group_.matrix);
    float4 operands[2];
    finisher.LoadConstants();
    finisher.LoadOperands(batch, operands);
    const float row_scales =
        Format::kSumFactor *
        RowScales(launch_.args.epilogue,
                  RowBatch<kRows / kMultiplyWarps>{batch.first, batch.stride, batch.end},
                  group_.matrix);
    finisher.FinishAll<kRows / kMultiplyWarps>(
        batch, operands, row_scales,
        [&](const RowBatch<2>& rows, float4(&y)[2]) {
          rows.ForAll([&](int i, int) { y[i] = Splat(-0.0f); });
          for (int block = 0; block < blocks; ++block) {
            rows.ForAll([&](int i, int row) {
              const float* part = staged + (block * kRows + row - first_row_) * stride;
              y[i] = y[i] + reinterpret_cast<const float4*>(part)[threadIdx.x % 32];
            });
          }
        },
        OutlierTerms<Format>(launch_.args, weight_tile_));
  }

 private:
  __device__ static RowGroup GroupOf(const PortableLaunch& launch) {
    if (launch.args.groups.list) return LoadGroup(launch.args.groups, blockIdx.y);
    const int first_row = blockIdx.y * kRows;
    return {-1, first_row, min(kRows, *launch.rows.count - first_row)};
  }

  __device__ int PartStart(int part) const { return weights_.blocks * part / launch_.parts; }
  __device__ uint8_t* Stage(int block) const {
    return SharedMemory() + block % kStages * kStageBytes;
  }

  __device__ void Load(int block, int end) const {
    if (block < end) {
      const int first = threadIdx.x * 16;
      for (int i = first; i < weights_.block_bytes; i += kMultiplyThreads * 16) {
        StartCopy(Stage(block) + kInputBytes + i, weights_.Block(weight_tile_, block) + i);
      }
      for (int line = 0; line < kLines; ++line) {
        const uint8_t* from =
            launch_.args.input.Column(block * kLines + line) + first_row_ * kLineBytes;
        for (int i = first; i < rows_ * kLineBytes; i += kMultiplyThreads * 16) {
          StartCopy(Stage(block) + line * kRows * kLineBytes + i, from + i);
        }
      }
    }
    CommitCopies();
  }

  __device__ void Multiply(float (&total)[kRows / 2]) const {
    const Format format(weights_, threadIdx.x / 32);
    const int end_part = gridDim.x > 1 ? blockIdx.x + 1 : launch_.parts;
    const int end = PartStart(end_part);
    int block = PartStart(blockIdx.x);
    for (int i = 0; i < kStages - 1; ++i) Load(block + i, end);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) total[i] = -0.0f;  // Adding to this changes no bit.
    for (int part = blockIdx.x; part < end_part; ++part) {
      typename Format::Sum sums[kRows / 2];
      StartSums(weights_, weight_tile_, part, sums);
#pragma unroll 1
      for (const int part_end = PartStart(part + 1); block < part_end; ++block) {
        WaitForCopies<kStages - 2>();
        __syncthreads();
        Load(block + kStages - 1, end);
        typename Format::Held held;
        format.Begin(Stage(block) + kInputBytes, held);
        MultiplyByWarp<kRows>(format, sums, Stage(block) + kInputBytes, Stage(block), held, [] {});
      }
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) total[i] += sums[i];
    }
  }

  const PortableLaunch& launch_;
  const PackedWeights& weights_;
  const RowGroup group_;
  const int tile_;
  const int weight_tile_;
  const int first_row_;
  const int rows_;
};

template <typename Format, int kRows>
__global__ void __launch_bounds__(kMultiplyThreads, 2)
    PortableLinear(const __grid_constant__ PortableLaunch launch) {
  PortableBlock<Format, kRows>(launch).Run();
}

template <typename Format, int kRows>
cudaError_t LaunchRows(const PortableLaunch& launch, int row_tiles, const Step& step) {
  using Block = PortableBlock<Format, kRows>;
  const bool shares_parts = row_tiles == 1 && !launch.args.groups.list;
  const Grid grid = {
      .blocks = dim3(shares_parts ? launch.parts : 1, row_tiles, launch.args.weights.tiles),
      .threads = kMultiplyThreads,
      .shared_bytes = Block::kStages * Block::kStageBytes};
  return Launch<PortableLinear<Format, kRows>>(step, grid, launch);
}

}  // namespace

cudaError_t LaunchPortableLinear(const LinearArgs& args, const Step& step) {
  constexpr int kFew = 16;
  constexpr int kMany = PartsWorkspace::kRows;
  const PortableLaunch launch = {args, step.Rows(args.sample_rows),
                                 ChooseParts(args.weights, args.groups.per_row)};
  const int rows = launch.rows.capacity;
  const GroupCut cut = args.groups.list
                           ? CutGroups(args.groups, rows, /*portable=*/true)
                           : GroupCut{rows <= kFew ? kFew : kMany, CeilDiv(rows, kMany)};
  return WithFormat(args, [&]<typename Format>() {
    if constexpr (Format::kFormat == WeightFormat::kFp8) {
      return cudaErrorNotSupported;
    } else {
      return cut.tile_rows == kFew ? LaunchRows<Format, kFew>(launch, cut.entries, step)
                                   : LaunchRows<Format, kMany>(launch, cut.entries, step);
    }
  });
}

}  // namespace parley::cuda
