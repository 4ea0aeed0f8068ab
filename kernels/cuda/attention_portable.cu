#include "kernels/cuda/attention_block.cuh"

namespace parley::cuda {
namespace {

// Each thread's own copies and each warp's own products.
template <typename TileRunType>
class PortableTiles {
 public:
  using Run = TileRunType;
  static constexpr bool kServesFewQueries = false;
  static constexpr int kDim = Run::kDim;
  // The smallest cards give a block 99 KB.
  static constexpr int kStages = kDim <= 128 ? 2 : 1;
  static constexpr int kSharedBytes = Run::kRingOffset + kStages * Run::kStageBytes;

  __device__ explicit PortableTiles(const Run& run) : run_(run) {}

  __device__ void Start() const { Load(run_.begin); }

  // Calls use(keys) with the next tile in BF16, its values after its keys.
  template <typename Use>
  __device__ void With(int tile, Use use) const {
    WaitForCopies<0>();
    __syncthreads();
    if constexpr (kStages > 1) Load(tile + 1);
    if constexpr (Run::kFp8) {
      run_.template Widen<Run::kThreads>(tile, Run::Stage(tile % kStages), SharedMemory(),
                                         threadIdx.x);
      __syncthreads();
    }
    use(Run::kFp8 ? SharedMemory() : Run::Stage(tile % kStages));
    if constexpr (kStages == 1) __syncthreads(), Load(tile + 1);
  }

  __device__ static void MultiplyKeys(float (&scores)[kPageTokens / 2],
                                      const uint32_t (&queries)[kDim / 16][4],
                                      const uint8_t* keys) {
    const uint32_t offsets[2] = {HalfLinesOffset(0), HalfLinesOffset(1)};
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i) scores[i] = 0;
    WarpMultiplyLines<kPageTokens, kDim / 64>(scores, keys, offsets, [&](int i, uint32_t(&a)[4]) {
      for (int j = 0; j < 4; ++j) a[j] = queries[i][j];
    });
  }

  __device__ static void MultiplyValues(float (&sums)[Run::kOwnDim / 2],
                                        uint32_t (&weights)[kPageTokens / 16][4],
                                        const uint8_t* values, bool add) {
#pragma unroll
    for (int i = 0; i < Run::kOwnDim / 2; ++i) sums[i] = add ? sums[i] : 0;
#pragma unroll
    for (int i = 0; i < kPageTokens / 16; ++i) {
#pragma unroll
      for (int j = 0; j < Run::kOwnDim / 16; ++j) {
        uint32_t b[4];
        LoadTransposedFragments(
            values + j / 4 * kColumnBytes + i * 16 * kLineBytes + QuarterLinesOffset(j % 4), b);
        WarpMma(sums + j * 8, weights[i], b[0], b[1]);
        WarpMma(sums + j * 8 + 4, weights[i], b[2], b[3]);
      }
    }
  }

 private:
  // Unused slots become zeros, since a weight of zero would not cancel a NaN among their values.
  __device__ void Load(int tile) const {
    if (tile >= run_.end) return;
    const uint8_t* from = run_.Source(run_.pages[tile]);
#pragma unroll 4
    for (int byte = threadIdx.x * 16; byte < Run::kStageBytes; byte += Run::kThreads * 16) {
      const int key = byte / (Run::kFp8 ? kDim : kLineBytes) % kPageTokens;
      StartCopy(Run::Stage(tile % kStages) + byte, from + byte, key < run_.LiveKeys(tile));
    }
    CommitCopies();
  }

  const Run run_;
};

}  // namespace

cudaError_t LaunchPortableAttention(const AttentionArgs& args, const Step& step) {
  return LaunchAttentionWith<PortableTiles>(args, step);
}

}  // namespace parley::cuda
