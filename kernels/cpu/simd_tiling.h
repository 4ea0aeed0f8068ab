#pragma once

#include "kernels/cpu/isa.h"

namespace parley::cpu {

// Asks for weights before they are needed. One core's own prefetcher does not keep enough lines in
// flight to reach the memory's speed.
template <typename Simd>
struct Lookahead {
  // Call it for every `kBytes` that the tile reads of each of its panels.
  template <int kPanels, int kBytes>
  [[gnu::always_inline]] void Advance(size_t panel_bytes) {
#pragma GCC unroll 4
    for (int i = 0; i < kPanels; ++i) __builtin_prefetch(at + i * panel_bytes);
    at += kBytes == kLineBytes ? line_share : (line_share * kBytes + kLineBytes - 1) / kLineBytes;
  }

  const std::byte* at;
  size_t line_share;  // How far `at` moves for each line.
};

// Covers a product with tiles. A tile multiplies kRows rows by kPanels panels, with its sums in
// registers. Each panel meets all the rows while it is in the cache.
template <typename Simd, typename Tile>
struct Tiling {
  using Product = PanelProduct<typename Tile::Input>;
  using Ahead = Lookahead<Simd>;
  static constexpr int kMaxRows = Tile::kMaxRows;
  static constexpr size_t kShortPanelBytes = 8 << 10;
  static constexpr size_t kAheadBytes = 6 << 10;  // On Zen 5, 2 KiB is a few percent slower.

  // The only tile of its panels looks at the next ones if they are short, and else along its own.
  static size_t Distance(int panels, size_t panel_bytes) {
    return panel_bytes <= kShortPanelBytes ? panels * panel_bytes : kAheadBytes;
  }

  // Picks the tile that has `rows` rows and at most `panels` panels. Returns how many that is.
  template <int kRows, int kPanels = Tile::PanelsFor(kRows)>
  static int RunTile(const Product& p, int row, int rows, int panel, int panels, Ahead ahead) {
    if constexpr (kRows > 1 && kPanels == Tile::PanelsFor(kRows)) {
      if (rows < kRows) return RunTile<kRows - 1>(p, row, rows, panel, panels, ahead);
    }
    if constexpr (kPanels > 1) {
      if (panels < kPanels) return RunTile<kRows, kPanels / 2>(p, row, rows, panel, panels, ahead);
    }
    const std::byte* weights = p.panels + panel * p.panel_bytes;
    if (rows == p.rows) ahead = {weights + Distance(kPanels, p.panel_bytes), kLineBytes};
    Tile::template Run<kRows, kPanels>(p, p.inputs + row * p.input_stride, weights,
                                       p.outputs + row * p.output_stride + panel * kPanelWidth,
                                       ahead);
    return kPanels;
  }

  static void Multiply(const Product& p) {
    const int tiles = CeilDiv(p.rows, kMaxRows);
    for (int panel = 0; panel < p.num_panels;) {
      const std::byte* weights = p.panels + panel * p.panel_bytes;
      const int left = p.num_panels - panel;
      if (tiles == 1) {
        panel += RunTile<kMaxRows>(p, 0, p.rows, panel, left, {});
        continue;
      }
      // The tiles share the fetching of the next panels, so that the memory never rests.
      const int panels = left < Simd::kTilePanels ? 1 : Simd::kTilePanels;
      const size_t line_share = CeilDiv(kLineBytes, tiles);
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        // Even heights, since a last tile of a single row would run at a third of the speed.
        const int rows = CeilDiv(p.rows - row, tiles - tile);
        const std::byte* next = weights + panels * p.panel_bytes + p.panel_bytes * tile / tiles;
        RunTile<kMaxRows>(p, row, rows, panel, panels, {next, line_share});
        row += rows;
      }
      panel += panels;
    }
  }
};

}  // namespace parley::cpu
