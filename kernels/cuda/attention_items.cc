#include "kernels/cuda/attention_items.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/attention.h"

namespace parley::cuda {
namespace {

// Merging costs about as much as this many tiles.
constexpr int kNeverCutTiles = 5;

// Fewer would leave multiprocessors with under four warps.
constexpr int kFewestNarrowWarps = 512;

// Two blocks fit on a multiprocessor.
int BlocksForEachHead(const PaddedHeads& heads) {
  return CeilDiv(2 * kMultiprocessors, heads.kv_heads);
}

void AddItems(const SequenceChunk& chunk, int group, int queries,
              std::vector<AttentionItem>& items) {
  for (int first = 0; first < chunk.num_rows * group; first += queries) {
    const int count = std::min(queries, chunk.num_rows * group - first);
    const int last_position = chunk.first_position + (first + count - 1) / group;
    items.push_back({.chunk = chunk,
                     .first_query = first,
                     .num_queries = count,
                     .end_tile = last_position / kPageTokens + 1});
  }
}

int64_t TotalTiles(std::span<const AttentionItem> items) {
  int64_t tiles = 0;
  for (const AttentionItem& item : items) tiles += item.end_tile;
  return tiles;
}

// Wide items are never cut, so none may be much longer than a multiprocessor's share.
bool SpreadEvenly(std::span<const AttentionItem> items, const PaddedHeads& heads) {
  const int64_t share = TotalTiles(items) * heads.kv_heads / kMultiprocessors;
  return std::ranges::all_of(items, [&](const auto& item) { return item.end_tile <= 2 * share; });
}

}  // namespace

void PlanAttention(std::span<const SequenceChunk> chunks, const PaddedHeads& heads, bool portable,
                   bool fp8_kv, AttentionWork& work) {
  const int group = heads.query_heads / heads.kv_heads;
  auto& [items, merges, narrow_items, wide_items, has_few_queries] = work;
  items.clear();
  merges.clear();
  const bool has_special_kernels = !portable && heads.padded_dim <= 128;
  const auto is_long = [&](const SequenceChunk& chunk) {
    return chunk.num_rows * group > kItemQueries;
  };
  std::vector<AttentionItem> wide;
  for (const SequenceChunk& chunk : chunks) {
    if (has_special_kernels && is_long(chunk)) AddItems(chunk, group, kWideItemQueries, wide);
  }
  if (!SpreadEvenly(wide, heads)) wide.clear();
  for (const SequenceChunk& chunk : chunks) {
    if (wide.empty() || !is_long(chunk)) AddItems(chunk, group, kItemQueries, items);
  }
  const int64_t total_tiles = TotalTiles(items);
  has_few_queries = has_special_kernels && std::ranges::all_of(items, [](const auto& item) {
                      return item.num_queries <= kFewQueries;
                    });

  // An item that would outlast the rest is cut at segments into parts of about a block's share.
  const int share = static_cast<int>(CeilDiv<int64_t>(total_tiles, BlocksForEachHead(heads)));
  int partials = 0;
  for (size_t i = 0, whole_items = items.size(); i < whole_items; ++i) {
    AttentionItem item = items[i];
    const int tiles = item.end_tile;
    const int needed = (SegmentOf(tiles - 1) + 1) * item.num_queries;
    if (tiles <= std::max(kNeverCutTiles, share * 5 / 2) ||
        (partials + needed) * heads.kv_heads > AttentionWorkspace::kPartials ||
        merges.size() + item.num_queries > AttentionWork::kMaxMerges) {
      continue;
    }
    for (int query = 0; query < item.num_queries; ++query) {
      const int token = (item.first_query + query) / group;
      merges.push_back({.row = item.chunk.first_row + token,
                        .position = item.chunk.first_position + token,
                        .head = (item.first_query + query) % group,
                        .first_partial = partials + query,
                        .partial_stride = item.num_queries});
    }
    item.first_partial = partials;
    partials += needed;
    for (; item.first_tile < tiles; item.first_tile = item.end_tile) {
      item.end_tile = std::min(tiles, SegmentEnd(item.first_tile + share - 1));
      items.push_back(item);
    }
    items[i] = items.back();
    items.pop_back();
  }

  const auto is_narrow = [](const AttentionItem& item) { return item.num_queries <= kFewQueries; };
  narrow_items = has_special_kernels && fp8_kv ? std::ranges::count_if(items, is_narrow) : 0;
  if (narrow_items * heads.kv_heads < kFewestNarrowWarps) narrow_items = 0;
  std::ranges::sort(items, {}, [&](const AttentionItem& item) {
    return std::pair(work.narrow_items > 0 && is_narrow(item), item.first_tile - item.end_tile);
  });
  std::ranges::sort(wide, std::greater(), &AttentionItem::end_tile);
  wide_items = static_cast<int>(wide.size());
  items.insert(items.end(), wide.begin(), wide.end());
}

int MaxAttentionItems(const StepLimits& limits, const PaddedHeads& heads) {
  const int group = heads.query_heads / heads.kv_heads;
  return limits.rows * group / kItemQueries + limits.chunks + BlocksForEachHead(heads);
}

}  // namespace parley::cuda
