#pragma once

#include "kernels/cuda/linear.h"
#include "kernels/cuda/linear_tiling.h"
#include "kernels/cuda/warpgroup_formats.cuh"

// What Hopper's two product kernels share: a ring of stages that two threads fill with bulk copies,
// one with weights and one with inputs, and that two warpgroups multiply.
namespace parley::cuda {

struct LinearLaunch {
  LinearArgs args;
  LinearTiling tiling;
  RowSet rows;
};

struct LinearBarriers {
  AsyncBarrier weights[kMaxLinearStages];
  AsyncBarrier inputs[kMaxLinearStages];
  AsyncBarrier free[kMaxLinearStages];
  AsyncBarrier staged;        // Sums for the epilogue have arrived.
  AsyncBarrier staging_free;  // The epilogue has read them.
  int32_t announced;
};

template <typename Format, int kRows, bool kMayPair>
class LinearRing {
 public:
  using Sums = float[kRows / 2];

  __device__ explicit LinearRing(const LinearLaunch& launch)
      : launch_(launch),
        tiling_(launch.tiling),
        weights_(launch.args.weights),
        stages_(KeepUniform(tiling_.stages)),
        block_bytes_(KeepUniform(weights_.block_bytes)),
        inputs_(KeptSharedMemory(0)),
        blocks_(KeptSharedMemory(tiling_.weights_offset)),
        barriers_(*reinterpret_cast<LinearBarriers*>(KeptSharedMemory(tiling_.barriers_offset))) {}

  // Every thread calls this, with the arrivals that the two barriers of the staged sums wait for.
  __device__ void InitBarriers(int staging_warps, int finishing_warps) const {
    if (threadIdx.x < tiling_.stages) {
      barriers_.weights[threadIdx.x].Init(1);
      barriers_.inputs[threadIdx.x].Init(1);
      barriers_.free[threadIdx.x].Init(IsPaired() ? 2 * kMultiplyWarps : kMultiplyWarps);
      if (threadIdx.x == 0) barriers_.staged.Init(staging_warps);
      if (threadIdx.x == 1) barriers_.staging_free.Init(finishing_warps);
      AsyncBarrier::PublishInit();
    }
    __syncthreads();
    MeetPair();
  }

  // Also before a block ends, since the other still signals it.
  __device__ void MeetPair() const {
    if (IsPaired()) ArriveAtCluster(), WaitForCluster();
  }

  __device__ bool IsPaired() const { return kMayPair && tiling_.paired; }
  __device__ int PartStart(int part) const { return weights_.blocks * part / tiling_.parts; }
  __device__ float* Staged(int row) const {
    return reinterpret_cast<float*>(inputs_ + tiling_.staged_offset) + row * kStagedRowFloats;
  }

  // Calls load(stage) for each block, once its stage is free.
  template <typename Load>
  __device__ void Feed(int begin, int end, RingCursor& cursor, Load load) const {
#pragma unroll 1
    for (int block = begin; block < end; ++block, cursor.Advance(stages_)) {
      barriers_.free[cursor.stage].Wait(cursor.phase ^ 1);
      load(cursor.stage);
    }
  }

  __device__ void LoadWeights(const uint8_t* block, int stage, uint64_t policy) const {
    barriers_.weights[stage].ArriveExpecting(block_bytes_);
    BulkCopy(Block(stage), block, block_bytes_, barriers_.weights[stage], policy);
  }

  // Waits for the kernel ahead. Rows past the last keep whatever the stage held; their sums are
  // never read.
  __device__ void FeedInputs(int first_row, int rows, int begin, int end,
                             RingCursor& cursor) const {
    const uint64_t policy = CachePolicy(false);
    const int bytes = rows * kLineBytes;
    const int own_bytes = IsPaired() ? bytes / 2 : bytes;
    const int offset = IsPaired() ? blockIdx.x * own_bytes : 0;
    const int column_bytes = launch_.args.input.capacity * kLineBytes;
    const uint8_t* from =
        launch_.args.input.Column(begin * kLines) + first_row * kLineBytes + offset;
    WaitForKernelAhead();
    Feed(begin, end, cursor, [&](int stage) {
      barriers_.inputs[stage].ArriveExpecting(kLines * bytes);
#pragma unroll
      for (int line = 0; line < kLines; ++line, from += column_bytes) {
        uint8_t* to = Inputs(stage) + line * kRows * kLineBytes + offset;
        if (IsPaired()) {
          BulkCopyToPair(to, from, own_bytes, barriers_.inputs[stage]);
        } else {
          BulkCopy(to, from, own_bytes, barriers_.inputs[stage], policy);
        }
      }
    });
  }

  __device__ void MultiplyPart(int tile, int part, const Format& format, RingCursor& cursor,
                               Sums& result) const {
    constexpr bool kEndsAtOnce = EndsAtOnce(Format::kFormat, kRows);
    const int lane = kEndsAtOnce ? Keep(threadIdx.x % 32) : threadIdx.x % 32;
    const auto release = [&](int stage) {
      if constexpr (kMayPair) {
        barriers_.free[stage].ArriveInBlock(lane % 2, lane <= IsPaired() && stage >= 0);
      } else if (lane == 0 && (kEndsAtOnce || stage >= 0)) {
        barriers_.free[stage].Arrive();
      }
    };
    typename Format::Sum sums[kRows / 2];
    StartSums(weights_, tile, part, sums);
    Pin(sums);
    const int blocks = KeepUniform(PartStart(part + 1) - PartStart(part));
    typename Format::Held held;
    __syncwarp();  // Lets the compiler keep the ring's addresses in uniform registers.
    int previous = -1;
    bool has_arrived = false;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const int stage = cursor.stage;
      if (!has_arrived) {
        barriers_.weights[stage].Wait(cursor.phase);
        barriers_.inputs[stage].Wait(cursor.phase);
        format.Begin(Block(stage), held);
      }
      // Asking about the next stage now hides the time that the answer takes.
      cursor.Advance(stages_);
      has_arrived =
          __all_sync(kWholeWarp, barriers_.weights[cursor.stage].HasPassed(cursor.phase) &
                                     barriers_.inputs[cursor.stage].HasPassed(cursor.phase));
      MultiplyBlock<kRows>(format, sums, Block(stage), Inputs(stage), held, [&] {
        if (!kEndsAtOnce) release(previous);
        // A branch here would make the compiler finish running products first.
        format.Begin(Block(has_arrived ? cursor.stage : stage), held);
      });
      previous = stage;
      if constexpr (kEndsAtOnce) __syncwarp(), release(previous);
    }
    if constexpr (!kEndsAtOnce) WaitForMmas<0>(), release(previous);
    Pin(sums);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) result[i] = sums[i];
  }

  const LinearLaunch& launch_;
  const LinearTiling& tiling_;
  const PackedWeights& weights_;
  const int stages_;
  const int block_bytes_;
  uint8_t* const inputs_;
  uint8_t* const blocks_;
  LinearBarriers& barriers_;

 private:
  static constexpr int kLines = LinesPerBlock(Format::kFormat);

  __device__ uint8_t* Inputs(int stage) const {
    return inputs_ + stage * kLines * kRows * kLineBytes;
  }
  __device__ uint8_t* Block(int stage) const { return blocks_ + stage * block_bytes_; }
};

}  // namespace parley::cuda
