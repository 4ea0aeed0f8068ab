#include "kernels/cuda/attention_block.cuh"

// Many sequences that decode from an FP8 cache: a warp takes an item, and widens each value in
// registers. A block of four warps would spend longer widening than memory takes to deliver.
namespace parley::cuda {
namespace {

// A lane gets four neighbouring columns of each 16 where a product expects two pairs, so queries
// are read and results are stored in that order too. Hopper adds a product's 16 terms at once, and
// their order changes no bit.
template <int kDim>
class NarrowTiles {
 public:
  using Stored = TileRun<kDim, true>;
  struct Run : Stored {
    static constexpr int kThreads = 32;
    static constexpr int kKeyBytes = kPageTokens * kDim;

    __device__ static int PairColumn(int i) { return i / 2 * 16 + threadIdx.x % 4 * 4 + i % 2 * 2; }
    __device__ static uint2 JoinPairs(uint2 pairs) { return pairs; }
    __device__ static int FourColumn() { return PairColumn(0); }
  };
  static constexpr int kStages = 2;
  static constexpr int kSharedBytes = kStages * Stored::kStageBytes;

  __device__ explicit NarrowTiles(const Stored& run) : run_(run) {}

  __device__ void Start() const {
#pragma unroll 1
    for (int tile = run_.begin; tile < run_.begin + kStages; ++tile) {
      if (tile >= run_.old_tiles) WaitForKernelAhead();
      Load(tile, PageOf(tile));
    }
    WaitForKernelAhead();
  }

  template <typename Use>
  __device__ void With(int tile, Use use) const {
    const int page = PageOf(tile + kStages);
    WaitForCopies<kStages - 1>();
    __syncwarp();
    use(Stage(tile));
    __syncwarp();
    Load(tile + kStages, page);
  }

  __device__ static void MultiplyKeys(float (&scores)[kPageTokens / 2],
                                      const uint32_t (&queries)[kDim / 16][4],
                                      const uint8_t* keys) {
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i) scores[i] = 0;
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t words[4];
        LoadFragments(keys + PieceOffset(half, i), words);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (i == 0) has_nan |= HasFp8Nan(words[j]);
          WarpMma(scores + (half * 4 + j) * 4, queries[i], WidenFp8(words[j], false),
                  WidenFp8(words[j], true));
        }
      }
    }
    KeepNan(has_nan, scores);
  }

  __device__ static void MultiplyValues(float (&sums)[kDim / 2],
                                        uint32_t (&weights)[kPageTokens / 16][4],
                                        const uint8_t* values, bool add) {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums[i] = add ? sums[i] : 0;
    bool has_nan = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        uint32_t words[4];
        LoadTransposedFragments(values + PieceOffset(half, i), words);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const bool odd = j % 2;
          if (i == 0) has_nan |= HasFp8Nan(words[j]);
          WarpMma(sums + (i * 2 + odd) * 4, weights[half * 2 + j / 2], WidenFp8(words[j & 2], odd),
                  WidenFp8(words[j | 1], odd));
        }
      }
    }
    KeepNan(has_nan, sums);
  }

 private:
  __device__ static uint8_t* Stage(int tile) {
    return SharedMemory() + tile % kStages * Stored::kStageBytes;
  }
  __device__ static int Swizzle(int byte) {
    return SwizzledOffset(byte / kLineBytes, byte % kLineBytes);
  }
  // Of columns 16i onwards, in this lane's key of a half of the tile.
  __device__ static int PieceOffset(int half, int i) {
    return half * 32 * kDim + (Swizzle(threadIdx.x * kDim) ^ i * 16);
  }

  template <int kCount>
  __device__ static void KeepNan(bool has_nan, float (&results)[kCount]) {
    if (!__any_sync(kWholeWarp, has_nan)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[i] = NAN;
  }

  __device__ int PageOf(int tile) const { return tile < run_.end ? run_.pages[tile] : 0; }

  // Unused slots become zeros, since a weight of zero would not cancel a NaN among their values.
  __device__ void Load(int tile, int page) const {
    if (tile < run_.end) {
      const uint8_t* from = run_.Source(page);
      const int first = threadIdx.x % 32 * 16;
      const int live_bytes = run_.LiveKeys(tile) * kDim - first;
      uint8_t* const to[2] = {Stage(tile) + Swizzle(first), Stage(tile) + Swizzle(first + 32 * 16)};
#pragma unroll
      for (int byte = 0; byte < Stored::kStageBytes; byte += 32 * 16) {
        StartCopy(to[byte / 512 % 2] + byte / 1024 * 1024, from + first + byte,
                  byte % Run::kKeyBytes < live_bytes);
      }
    }
    CommitCopies();
  }

  const Stored run_;
};

template <int kDim>
__global__ void __launch_bounds__(32)
    NarrowAttention(const __grid_constant__ AttentionLaunch launch) {
  LetNextKernelStart();
  const PlanHeader& header = *launch.plan.header;
  if (blockIdx.y >= header.narrow_items) return;
  AttendItem<NarrowTiles<kDim>, 1>(
      launch, launch.plan.attention_items[header.attention_items + blockIdx.y]);
}

template <int kDim>
cudaError_t LaunchHeadSize(const AttentionArgs& args, const Step& step) {
  const Grid grid = {.blocks = dim3(args.kv.heads.kv_heads, step.shape.narrow_items),
                     .threads = NarrowTiles<kDim>::Run::kThreads,
                     .shared_bytes = NarrowTiles<kDim>::kSharedBytes};
  return Launch<NarrowAttention<kDim>>(step, grid, AttentionLaunch{args, step.plan});
}

}  // namespace

cudaError_t LaunchNarrowAttention(const AttentionArgs& args, const Step& step) {
  return args.kv.heads.padded_dim == 64 ? LaunchHeadSize<64>(args, step)
                                        : LaunchHeadSize<128>(args, step);
}

}  // namespace parley::cuda
