#pragma once

#include "kernels/cuda/layout.h"
#include "kernels/cuda/row_groups.h"

namespace parley::cuda {

// A block's sums wait for the epilogue as [row][output], padded so that stores miss each other.
inline constexpr int kStagedRowFloats = kTileFeatures + 4;
inline constexpr int kMaxLinearStages = 16;

// Up to this many rows, sums are staged beside the ring, which saves a barrier.
// Larger tiles are staged over it.
inline constexpr int kSmallTileRows = 16;

// The most that a persistent block stages at once.
inline constexpr int kStagedRows = 128;

// How a product is cut up. Only `parts` affects the result, and it depends on the weights alone.
struct LinearTiling {
  int parts = 1;  // The inputs are cut into this many runs, whose sums are added in order.

  bool paired = false;  // Two blocks with neighbouring outputs share the loads of their inputs.
  int tile_rows = 0;
  int row_tiles = 0;
  int band_tiles = 0;  // Row tiles that pass over the weights together, so as to stay in L2.
  int stages = 0;
  int stages_in_flight = 0;
  // The next kernel may start once only this many blocks of weights are left to ask for. Any
  // sooner, and its first loads would compete with ours instead of filling the gap after them.
  int last_blocks = 0;
  bool hogs_registers = false;
  // How many blocks beyond the ring may go to L2 while it waits, and the cycles between them.
  int prefetch_blocks = 0;
  int prefetch_cycles = 0;

  // Offsets in shared memory, which starts with the ring's inputs.
  int weights_offset = 0;
  int staged_offset = 0;
  int barriers_offset = 0;
  int shared_bytes = 0;
};

// Whether a block of this kind needs more than half of a multiprocessor's registers.
PARLEY_HOST_DEVICE constexpr bool FillsMultiprocessor(WeightFormat format, int tile_rows) {
  return tile_rows * LinesPerBlock(format) >= 256;
}

// How many runs a product's inputs are cut into, where a row meets this many matrices.
int ChooseParts(const PackedWeights& weights, int matrices = 1);

// Whether so many rows are best left to blocks that take tile after tile, and all parts of each.
bool NeedsPersistentBlocks(const PackedWeights& weights, int rows);
LinearTiling ChoosePersistentTiling(const PackedWeights& weights, int rows);

// `accumulates` is true of every other product in a layer: those that add to the residual.
LinearTiling ChooseTiling(const PackedWeights& weights, bool accumulates, int rows);
LinearTiling ChooseTiling(const PackedWeights& weights, const RowGroups& groups, GroupCut cut);

}  // namespace parley::cuda
