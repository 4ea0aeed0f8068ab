#include "kernels/cuda/linear_tiling.h"

#include <algorithm>
#include <bit>

#include "kernels/numeric.h"

namespace parley::cuda {
namespace {

constexpr int kMaxParts = 8;  // The largest portable cluster.
// Clusters cannot use every multiprocessor. This many blocks fit whatever the clusters' size.
constexpr int kSpreadBlocks = 96;
// FP8 tensor cores keep about 14 bits of a sum, so each part covers at most 5,120 inputs.
constexpr int kMaxFp8PartBlocks = 40;
constexpr int kBandRows = 2048;
constexpr int kFewestPersistentTiles = 60;
constexpr int kBarrierBytes = (3 * kMaxLinearStages + 3) * 8;

// Shares of a multiprocessor's 228 KB of shared memory, less 1 KB a block.
constexpr int kWholeBytes = 227 * 1024;
constexpr int kOverHalfBytes = 115 * 1024;
constexpr int kUnderHalfBytes = 111 * 1024;

// About what memory delivers while one load is under way. Asking for more only lengthens the queues
// that every other load, of this kernel and its neighbours, must wait in.
constexpr int kBytesInFlight = 4'000'000;
constexpr int kBytesACycle = 1600;
constexpr int kPrefetchBlocks = 4;
// What a block loads while the next kernel is being started.
constexpr int kLastBytes = 50'000;

int TilesOf128(const PackedWeights& weights, int rows) {
  return rows > 128 ? weights.tiles * CeilDiv(rows, 128) : 0;
}

// Widening a block of codes takes as long for few rows as for many, so it serves 256 where it can.
bool IsWide(const PackedWeights& weights, int rows) {
  return IsGrouped(weights.format) && ChooseParts(weights) == 1 &&
         TilesOf128(weights, rows) >= kMultiprocessors * 3 / 2;
}

void CutRows(int rows, int tile_rows, LinearTiling& tiling) {
  tiling.tile_rows = tile_rows;
  tiling.row_tiles = CeilDiv(rows, tile_rows);
  tiling.band_tiles = CeilDiv(tiling.row_tiles, CeilDiv(rows, kBandRows));
}

// Staged sums lie beside the ring if they must not wait for it to empty, or else over it.
void LayOutSharedMemory(const PackedWeights& weights, int budget, LinearTiling& tiling,
                        bool persistent = false) {
  const int cluster = persistent ? 1 : tiling.parts;
  const bool is_beside = persistent || tiling.tile_rows <= kSmallTileRows;
  const int input_bytes = tiling.tile_rows * kLineBytes * LinesPerBlock(weights.format);
  const int staged_bytes =
      RoundUp(persistent ? kStagedRows : tiling.tile_rows, is_beside ? cluster : 1) *
      kStagedRowFloats * 4;
  const int ring_budget = budget - (is_beside ? staged_bytes : 0) - kBarrierBytes;
  tiling.stages = std::max(2, std::min({ring_budget / (input_bytes + weights.block_bytes),
                                        kMaxLinearStages, CeilDiv(weights.blocks, cluster)}));
  tiling.weights_offset = tiling.stages * input_bytes;
  const int ring_bytes = tiling.weights_offset + tiling.stages * weights.block_bytes;
  tiling.staged_offset = is_beside ? ring_bytes : 0;
  tiling.barriers_offset = std::max(ring_bytes, tiling.staged_offset + staged_bytes);
  tiling.shared_bytes = tiling.barriers_offset + kBarrierBytes;
}

void ChooseRing(const PackedWeights& weights, bool accumulates, int blocks, LinearTiling& tiling) {
  const bool is_small = tiling.tile_rows <= kSmallTileRows;
  tiling.last_blocks = kLastBytes / weights.block_bytes;
  if (FillsMultiprocessor(weights.format, tiling.tile_rows)) {
    LayOutSharedMemory(weights, kWholeBytes, tiling);
    tiling.stages_in_flight = tiling.stages;
    return;
  }

  // A block takes about half of a multiprocessor, and the next kernel fills the other half with its
  // weights meanwhile. Left alone, the card would also put two blocks of one kernel together while
  // other multiprocessors idle. So a narrow product takes just over half of the shared memory or,
  // in turn with that, of the registers: it then fits beside its neighbours but not beside itself.
  // A square one follows attention, which is short of shared memory too.
  const bool spreads = blocks <= (tiling.parts > 2 ? kSpreadBlocks : kMultiprocessors);
  const bool is_square = !IsGrouped(weights.format) && weights.blocks == weights.tiles;
  if (spreads && ((accumulates && !is_square) || !is_small)) {
    LayOutSharedMemory(weights, kOverHalfBytes, tiling);
    tiling.shared_bytes = kOverHalfBytes;
  } else {
    LayOutSharedMemory(weights, kUnderHalfBytes, tiling);
    tiling.hogs_registers = spreads;
  }
  const int loads =
      CeilDiv(kBytesInFlight, std::min(blocks, 2 * kMultiprocessors) * weights.block_bytes);
  tiling.stages_in_flight =
      tiling.row_tiles > 1 ? tiling.stages : std::clamp(loads, 2, tiling.stages);
}

}  // namespace

// Narrow layers are cut until one row of input keeps most of the card loading weights.
int ChooseParts(const PackedWeights& weights, int matrices) {
  const int tiles = weights.tiles * matrices;
  int parts = std::min(CeilDiv(kSpreadBlocks, tiles), weights.blocks / 2);
  if (tiles * parts > kMultiprocessors) --parts;
  // Widening is bound by latency unless two blocks share a multiprocessor.
  if (IsGrouped(weights.format) && tiles <= kMultiprocessors && weights.blocks >= 16)
    parts = std::max(parts, 2);
  if (weights.format == WeightFormat::kFp8) {
    parts = std::max(parts, CeilDiv(weights.blocks, kMaxFp8PartBlocks));
  }
  return std::clamp(parts, 1, kMaxParts);
}

bool NeedsPersistentBlocks(const PackedWeights& weights, int rows) {
  return TilesOf128(weights, rows) >= kFewestPersistentTiles && !IsWide(weights, rows);
}

LinearTiling ChoosePersistentTiling(const PackedWeights& weights, int rows) {
  LinearTiling tiling = {.parts = ChooseParts(weights), .paired = weights.tiles % 2 == 0};
  // Tiles of 256 rows read less shared memory for each product, but fill the card less evenly.
  const auto rounds = [&](int tile_rows) {
    return CeilDiv(weights.tiles * CeilDiv(rows, tile_rows), kMultiprocessors);
  };
  const bool is_tall =
      tiling.parts == 1 && !IsGrouped(weights.format) && rounds(256) * 9 <= rounds(128) * 5;
  CutRows(rows, is_tall ? 256 : 128, tiling);
  LayOutSharedMemory(weights, kWholeBytes, tiling, /*persistent=*/true);
  return tiling;
}

LinearTiling ChooseTiling(const PackedWeights& weights, bool accumulates, int rows) {
  const bool is_wide = IsWide(weights, rows);
  LinearTiling tiling = {.parts = ChooseParts(weights),
                         .paired = is_wide && weights.tiles % 2 == 0};
  CutRows(rows, is_wide ? 256 : std::clamp<int>(std::bit_ceil<unsigned>(rows), 8, 128), tiling);
  const int blocks = weights.tiles * tiling.row_tiles * tiling.parts;
  ChooseRing(weights, accumulates, blocks, tiling);
  if (tiling.tile_rows <= kSmallTileRows) tiling.last_blocks *= 2;
  // These follow a norm, or a whole product's epilogue, and so wait longest with a full ring.
  if (!accumulates && tiling.row_tiles == 1 && blocks <= 2 * kMultiprocessors) {
    tiling.prefetch_blocks = kPrefetchBlocks;
    tiling.prefetch_cycles = blocks * weights.block_bytes / kBytesACycle;
  }
  return tiling;
}

LinearTiling ChooseTiling(const PackedWeights& weights, const RowGroups& groups, GroupCut cut) {
  LinearTiling tiling = {.parts = ChooseParts(weights, groups.per_row),
                         .tile_rows = cut.tile_rows,
                         .row_tiles = CeilDiv(cut.entries, groups.matrices)};
  // The second of two listed products stands where one that accumulates would.
  ChooseRing(weights, groups.is_ready, weights.tiles * cut.entries * tiling.parts, tiling);
  // The next product must fetch its entry before its weights, so it starts sooner.
  if (groups.announced) tiling.last_blocks *= 3;
  // Of a list of single tiles, few are used. A short product that has the card to itself would
  // spend longer waiting for each round of loads than in the queues.
  const bool is_short =
      weights.blocks <= tiling.stages && weights.tiles * cut.entries <= kMultiprocessors;
  if (weights.tiles == 1 || is_short) tiling.stages_in_flight = tiling.stages;
  return tiling;
}

}  // namespace parley::cuda
