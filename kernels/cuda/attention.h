#pragma once

#include <bit>

#include "kernels/cuda/device_plan.h"
#include "kernels/cuda/layout.h"
#include "kernels/numeric.h"

namespace parley::cuda {

// A query meets its keys a tile (one page) at a time. Tiles form segments at fixed positions; each
// segment has a softmax of its own, and the segments are merged from first to last. So one block
// that walks them all and many blocks that take a few each give the same bits.
//
// Segments are 2 tiles long up to tile 32. From there, each doubling of the context adds 8.
PARLEY_HOST_DEVICE inline int SegmentShift(int tile) {
#ifdef __CUDA_ARCH__
  return 28 - __clz(tile | 16);
#else
  return std::bit_width<unsigned>(tile | 16) - 4;
#endif
}

PARLEY_HOST_DEVICE inline int SegmentOf(int tile) {
  const int shift = SegmentShift(tile);
  return (shift - 1) * 8 + (tile >> shift);
}

PARLEY_HOST_DEVICE inline bool StartsSegment(int tile) {
  return (tile & ((1 << SegmentShift(tile)) - 1)) == 0;
}

// The first tile of the next segment.
PARLEY_HOST_DEVICE inline int SegmentEnd(int tile) {
  return (tile | ((1 << SegmentShift(tile)) - 1)) + 1;
}

// Where items that share queries leave their segments' results. A partial is one query's result for
// one segment; the arrays are [partial][KV head].
struct AttentionWorkspace {
  static constexpr int kPartials = 1 << 18;

  float* values = nullptr;   // padded_dim each
  float* weights = nullptr;  // The largest score and the sum.
};

// An adapter's own keys and values, each [length, kv_heads, padded_dim].
struct AttentionPrefix {
  int length = 0;
  const float* keys = nullptr;
  const float* values = nullptr;
  const float* gates = nullptr;  // [query_heads]
};

struct AttentionArgs {
  const Bf16* queries = nullptr;  // [rows, query_heads, padded_dim]
  KvLayer kv;
  float scale = 0;
  int window = 0;
  TiledRows output;  // BF16, without the heads' padding.
  ByteCopy byte_copy;
  AttentionWorkspace workspace;
  const AttentionPrefix* prefixes = nullptr;  // By RowPlace::adapter; null if none has one.
};

cudaError_t LaunchAttention(const AttentionArgs& args, const Step& step);

// The first of its kernels: two for ordinary items, then those for narrow and for wide ones.
cudaError_t LaunchHopperAttention(const AttentionArgs& args, const Step& step);
cudaError_t LaunchPortableAttention(const AttentionArgs& args, const Step& step);
cudaError_t LaunchNarrowAttention(const AttentionArgs& args, const Step& step);
cudaError_t LaunchWideAttention(const AttentionArgs& args, const Step& step);

}  // namespace parley::cuda
