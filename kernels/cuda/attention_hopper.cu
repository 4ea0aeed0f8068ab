#include "kernels/cuda/attention_hopper.cuh"

namespace parley::cuda {
namespace {

// Bulk copies and warpgroup products.
template <typename TileRunType>
class HopperTiles {
 public:
  using Run = TileRunType;
  static constexpr int kDim = Run::kDim;
  static constexpr bool kServesFewQueries = kDim <= 128;
  static constexpr int kStages = kDim == 64 || Run::kFp8 ? 4 : 3;
  static constexpr int kSharedBytes =
      Run::kRingOffset + kStages * (Run::kStageBytes + int{sizeof(AsyncBarrier)});

  __device__ explicit HopperTiles(const Run& run) : run_(run) {}

  // Tiles that earlier steps filled need not wait for this step's keys.
  __device__ void Start() const {
    const int stage = threadIdx.x;
    const int tile = run_.begin + stage;
    const bool loads = stage < kStages && tile < run_.end;
    const int page = loads ? run_.pages[tile] : 0;
    if (loads) {
      Full(stage).Init(1);
      AsyncBarrier::PublishInit();
    }
    __syncthreads();
    if (loads && tile < run_.old_tiles) Load(tile, page, stage);
    WaitForKernelAhead();
    if (loads && tile >= run_.old_tiles) Load(tile, page, stage);
  }

  // Calls use(keys) with the next tile in BF16, its values after its keys.
  template <typename Use>
  __device__ void With(int tile, Use use) {
    const bool refills = is_last_warp_ && tile + kStages < run_.end;
    const int page = refills ? run_.pages[tile + kStages] : 0;
    Full(cursor_.stage).Wait(cursor_.phase);
    if constexpr (Run::kFp8) {
      run_.template Widen<Run::kThreads>(tile, Run::Stage(cursor_.stage), SharedMemory(),
                                         threadIdx.x);
      PublishToTensorCores();
      __syncthreads();
    }
    use(Run::kFp8 ? SharedMemory() : Run::Stage(cursor_.stage));
    __syncthreads();
    if (refills && IsElected()) Load(tile + kStages, page, cursor_.stage);
    cursor_.Advance(kStages);
  }

  __device__ static void MultiplyKeys(float (&scores)[kPageTokens / 2],
                                      const uint32_t (&queries)[kDim / 16][4],
                                      const uint8_t* keys) {
    const uint64_t lines = DescribeLines(keys);
    BeginMmas();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      Mma<kPageTokens>::Bf16(scores, queries[i], SixteenOf(lines, i), i > 0);
    }
    CommitMmas();
    WaitForMmas<0>();
    Pin(scores);
  }

  __device__ static void MultiplyValues(float (&sums)[Run::kOwnDim / 2],
                                        uint32_t (&weights)[kPageTokens / 16][4],
                                        const uint8_t* values, bool add) {
    StartValues(sums, weights, values, add);
    WaitForMmas<0>();
    Pin(sums);
  }

 private:
  __device__ static AsyncBarrier& Full(int stage) {
    return reinterpret_cast<AsyncBarrier*>(Run::Stage(kStages))[stage];
  }

  __device__ void Load(int tile, int page, int stage) const {
    LoadTile(run_, tile, page, Run::Stage(stage), Full(stage));
  }

  const Run run_;
  // It has the fewest queries.
  const bool is_last_warp_ = KeepUniform(threadIdx.x / 32) == 3;
  RingCursor cursor_;
};

}  // namespace

cudaError_t LaunchHopperAttention(const AttentionArgs& args, const Step& step) {
  return LaunchAttentionWith<HopperTiles>(args, step);
}

}  // namespace parley::cuda
