#pragma once

#include "kernels/cuda/attention_block.cuh"
#include "kernels/cuda/wgmma.cuh"

// What Hopper's two attention kernels for warpgroups share.
namespace parley::cuda {

static __device__ uint4 kZeros[kColumnBytes / sizeof(uint4)] = {};

// Asks for a tile's keys and values as they are stored.
template <typename Run>
__device__ void LoadTile(const Run& run, int tile, int page, uint8_t* to, AsyncBarrier& full) {
  const uint8_t* from = run.Source(page);
  const uint64_t policy = CachePolicy(run.read_once);
  const int live_bytes = run.LiveKeys(tile) * kLineBytes;
  if (Run::kFp8 || live_bytes >= kColumnBytes) {
    full.ArriveExpecting(Run::kStageBytes);
    BulkCopy(to, from, Run::kStageBytes, full, policy);
    return;
  }
  // The scores of unused slots are replaced, but a weight of zero would not cancel a NaN among
  // their values, so those come from a page of zeros.
  full.ArriveExpecting(Run::kKeyBytes / kColumnBytes * live_bytes + Run::kKeyBytes);
#pragma unroll 1
  for (int offset = 0; offset < Run::kStageBytes; offset += kColumnBytes) {
    BulkCopy(to + offset, from + offset, live_bytes, full, policy);
    if (offset < Run::kKeyBytes) continue;
    BulkCopy(to + offset + live_bytes, kZeros, kColumnBytes - live_bytes, full, CachePolicy(false));
  }
}

// Where the i-th 16 values of a head lie in a tile's lines.
__device__ inline uint64_t SixteenOf(uint64_t lines, int i) {
  return AdvanceLines(lines, i / 4 * kColumnBytes + i % 4 * kMmaBytes);
}

// Starts sums (+)= weights * values.
template <int kSums>
__device__ void StartValues(float (&sums)[kSums], uint32_t (&weights)[kPageTokens / 16][4],
                            const uint8_t* values, bool add) {
  const uint64_t lines = DescribeLines(values, kColumnBytes);
  for (auto& fragment : weights) Pin(fragment);
  Pin(sums);
  BeginMmas();
#pragma unroll
  for (int i = 0; i < kPageTokens / 16; ++i) {
    Mma<2 * kSums>::template Bf16<true>(sums, weights[i], AdvanceLines(lines, i * 16 * kLineBytes),
                                        add || i > 0);
  }
  CommitMmas();
}

}  // namespace parley::cuda
