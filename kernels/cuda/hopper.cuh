#pragma once

#include <cstdint>

#include "kernels/cuda/ptx.cuh"

// Hopper's instructions for bulk copies, barriers and clusters.
namespace parley::cuda {

// A barrier in shared memory that counts arrivals and copied bytes, and flips its phase when both
// are complete.
class AsyncBarrier {
 public:
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(Address()), "r"(arrivals));
  }
  __device__ static void PublishInit() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(Address()) : "memory");
  }
  // Has no branch, which would make the compiler finish running products first.
  __device__ void ArriveInBlock(int rank, bool arrives) {
    asm volatile(
        "{ .reg .b32 barrier; .reg .pred arrives; setp.ne.b32 arrives, %2, 0;\n"
        "mapa.shared::cluster.u32 barrier, %0, %1;\n"
        "@arrives mbarrier.arrive.shared::cluster.b64 _, [barrier]; }" ::"r"(Address()),
        "r"(rank), "r"(int{arrives})
        : "memory");
  }
  __device__ void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Address()),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void Wait(int phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(Address()),
        "r"(phase)
        : "memory");
  }
  __device__ bool HasPassed(int phase) const {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred passed; mbarrier.test_wait.parity.shared::cta.b64 passed, [%1], %2;\n"
        "selp.b32 %0, 1, 0, passed; }"
        : "=r"(passed)
        : "r"(Address()), "r"(phase)
        : "memory");
    return passed;
  }
  __device__ uint32_t Address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// Walks round a ring of stages, keeping the phase that its barriers are in.
struct RingCursor {
  int stage = 0;
  int phase = 0;

  __device__ void Advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// Stages of shared memory that some warps fill and others use, each walking round them on its own.
template <int kStages, int kBytes>
struct SharedRing {
  using Stages = uint8_t[kStages][kBytes];
  using Barriers = AsyncBarrier[2][kStages];

  __device__ void Init(int fillers, int users) {
    for (int i = 0; i < kStages; ++i) barriers[0][i].Init(fillers), barriers[1][i].Init(users);
  }
  __device__ AsyncBarrier& Full() { return barriers[0][cursor.stage]; }
  __device__ AsyncBarrier& Free() { return barriers[1][cursor.stage]; }
  __device__ uint8_t* AwaitFull() { return Full().Wait(cursor.phase), stages[cursor.stage]; }
  __device__ uint8_t* AwaitFree() { return Free().Wait(cursor.phase ^ 1), stages[cursor.stage]; }
  __device__ void Advance() { cursor.Advance(kStages); }

  Stages& stages;
  Barriers& barriers;
  RingCursor cursor;
};

// A warpgroup takes registers from its block's pool, or gives some back.
template <int kRegisters>
__device__ inline void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ inline void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// True in one lane of a whole warp. The compiler then knows that it is alone, and issues its bulk
// copies without a loop over lanes.
__device__ inline bool IsElected() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// Data that is read once should not push the rest out of L2.
__device__ inline uint64_t CachePolicy(bool read_once) {
  uint64_t once, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? once : normal;
}

// Addresses and size are multiples of 16. The barrier must expect the bytes.
__device__ inline void BulkCopy(void* shared, const void* global, int bytes, AsyncBarrier& barrier,
                                uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(barrier.Address()), "l"(policy)
      : "memory");
}

__device__ inline void BulkPrefetchToL2(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

// To the same place, and barrier, in both blocks of a cluster.
__device__ inline void BulkCopyToPair(void* shared, const void* global, int bytes,
                                      AsyncBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(barrier.Address()), "h"(uint16_t{3})
      : "memory");
}

// Lets tensor cores see what this thread stored to shared memory, after the next barrier.
__device__ inline void PublishToTensorCores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Whole warps call these four.
__device__ inline void SyncCluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// As SyncCluster, for what the blocks stored to their own shared memory alone. A full release would
// wait for global memory too, which takes microseconds while weights stream.
__device__ inline void SyncSharedMemoryOfCluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  __syncwarp();
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
#else
  SyncCluster();
#endif
}

// These two order no memory, apart from published barriers.
__device__ inline void ArriveAtCluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ inline void WaitForCluster() {
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// From the same place in block `rank` of the cluster.
__device__ inline float4 LoadFromBlock(int rank, const void* shared) {
  float4 v;
  asm volatile(
      "{ .reg .b32 place; mapa.shared::cluster.u32 place, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [place]; }"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(SharedAddress(shared)), "r"(rank)
      : "memory");
  return v;
}

// Stores to the same place in block `rank` of the cluster, and counts the bytes on its barrier.
__device__ inline void SendToBlock(int rank, float* shared, float2 value, AsyncBarrier& barrier) {
  asm volatile(
      "{ .reg .b32 place, barrier;\n"
      "mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [place], {%3, %4}, [barrier]; "
      "}" ::"r"(SharedAddress(shared)),
      "r"(barrier.Address()), "r"(rank), "f"(value.x), "f"(value.y)
      : "memory");
}

}  // namespace parley::cuda
