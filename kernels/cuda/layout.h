#pragma once

#include <cstdint>

#include "kernels/step_plan.h"

// How activations, weights and KV lie in device memory. All three are stored as the tensor cores
// read them from shared memory, so that a tile arrives in one plain bulk copy.
namespace parley::cuda {

// An H100's, taken for every card: it decides how sums are cut, and so their bits.
inline constexpr int kMultiprocessors = 132;

// Tensor cores read lines of 128 bytes, whose 16-byte pieces are shuffled by the line's number so
// that eight lines never share a bank.
inline constexpr int kLineBytes = 128;

PARLEY_HOST_DEVICE inline int SwizzledOffset(int line, int byte) {
  return line * kLineBytes + (byte ^ (line & 7) << 4);
}

// Rows cut into columns one line wide: [column][row][line].
struct TiledRows {
  uint8_t* data = nullptr;
  int capacity = 0;  // Rows in each column; a multiple of 8.

  PARLEY_HOST_DEVICE uint8_t* Column(int column) const {
    return data + static_cast<int64_t>(column) * capacity * kLineBytes;
  }
  PARLEY_HOST_DEVICE uint8_t* At(int row, int byte) const {
    return Column(byte >> 7) + SwizzledOffset(row, byte & (kLineBytes - 1));
  }
};

struct FloatRows {
  float* data = nullptr;
  int stride = 0;

  PARLEY_HOST_DEVICE float* Row(int row) const { return data + static_cast<int64_t>(row) * stride; }
};

// How a product's inputs become bytes.
struct ByteRounding {
  float fixed_scale = 0;  // 0 for each row's own.
  float limit = 0;        // On the magnitude that a row's own scale is made for.
  int zero = 0;
  float inverse = fixed_scale != 0 ? 1 / fixed_scale : 0;
};

struct InputRounding {
  ByteRounding first;
  const ByteRounding* stack = nullptr;  // For each matrix of a stack.

  // `matrix` is -1 where there is no stack.
  PARLEY_HOST_DEVICE ByteRounding For(int matrix) const {
    return matrix >= 0 && stack ? stack[matrix] : first;
  }
};

// Where a kernel also writes its BF16 results in 8 bits, for a product whose input scale is fixed.
struct ByteCopy {
  TiledRows rows;  // Null for nowhere.
  InputRounding rounding;
  // Null for FP8. Integers would lose a NaN, so it goes straight to what the product adds to.
  FloatRows int8_results;
};

// LLM.int8's outliers. A row holds their count, and then, in the order of their columns, each one's
// BF16 value above its column.
struct OutlierLists {
  uint32_t* entries = nullptr;  // Null for none.
  int stride = 0;

  PARLEY_HOST_DEVICE uint32_t* Row(int row) const {
    return entries + static_cast<int64_t>(row) * stride;
  }
};

// Weights are padded with zeros to tiles of this many outputs, and widths to as many inputs.
inline constexpr int kTileFeatures = 128;

// The first three multiply as they are. The others are codes with a scale for each group, which are
// widened to BF16 in registers.
enum class WeightFormat { kBf16, kFp8, kInt8, kUint4, kTable4, kUint8, kFp8Codes };

PARLEY_HOST_DEVICE constexpr bool IsGrouped(WeightFormat format) {
  return format >= WeightFormat::kUint4;
}

// A tile's weights are a run of blocks. A plain block is one line for each output. A grouped block
// covers 128 inputs: the codes in the order of the threads' fragments, then for each group 128 BF16
// scales and 128 zeros.
inline constexpr int kGroupScaleBytes = kTileFeatures * 2;
inline constexpr int kGroupBytes = kGroupScaleBytes + kTileFeatures;

// A block without its groups.
PARLEY_HOST_DEVICE constexpr int CodeBytes(WeightFormat format) {
  const bool has_four_bits = format == WeightFormat::kUint4 || format == WeightFormat::kTable4;
  return kTileFeatures * (has_four_bits ? 64 : kLineBytes);
}

// How many lines of each input row one block covers.
PARLEY_HOST_DEVICE constexpr int LinesPerBlock(WeightFormat format) {
  return IsGrouped(format) ? 2 : 1;
}

// Tensor cores give a thread the sums of lines r and r + 8; this makes those neighbouring outputs.
PARLEY_HOST_DEVICE inline int LineOfOutput(int output) {
  return (output & (kTileFeatures - 16)) | (output & 1) << 3 | (output >> 1 & 7);
}

// Read as BF16, a byte is its own value times 2^-133, and so is an FP8 code's times 2^-120, once
// shifted; so codes need no conversion. The stored scales make up for all but this factor, which
// the epilogue applies.
inline constexpr float kGroupedSumFactor = 0x1p24f;

PARLEY_HOST_DEVICE constexpr float StoredScaleFactor(WeightFormat format) {
  return format == WeightFormat::kTable4     ? 0x1p-24f
         : format == WeightFormat::kFp8Codes ? 0x1p96f
                                             : 0x1p109f;
}

struct PackedWeights {
  uint8_t* data = nullptr;  // [matrix][tile][block]
  WeightFormat format = WeightFormat::kBf16;
  int tiles = 0;   // In each matrix.
  int blocks = 0;  // In each tile.
  int block_bytes = 0;
  int groups_per_block = 0;
  const int32_t* initial_sums = nullptr;  // For INT8: what undoes the inputs' zero point.
  uint32_t table[2][4] = {};  // The low bytes of the 16 BF16 values, then their high bytes.

  PARLEY_HOST_DEVICE uint8_t* Block(int tile, int block) const {
    return data + (static_cast<int64_t>(tile) * blocks + block) * block_bytes;
  }
  // A byte of one output's plain weights.
  PARLEY_HOST_DEVICE uint8_t* At(int output, int byte) const {
    return TiledRows{Block(output / kTileFeatures, 0), kTileFeatures}.At(LineOfOutput(output),
                                                                         byte);
  }
};

// Heads are padded with zeros to 64, 128 or 256 values. In Q and K the two values that rotate
// together lie side by side, which leaves their product unchanged.
struct PaddedHeads {
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int padded_dim = 0;
};

// One layer's part of the pool: [page][layer][KV head][keys, values]. A tile of BF16 is TiledRows.
// One of FP8 is plain rows, with the middle two of each four values exchanged.
struct KvLayer {
  uint8_t* pool = nullptr;
  int64_t page_bytes = 0;
  int layer = 0;
  PaddedHeads heads;
  const float* fp8_scales = nullptr;  // [keys, values][KV head], then their inverses; or null.

  PARLEY_HOST_DEVICE uint8_t* Tile(int page, int kv_head, bool values) const {
    const int tile = (layer * heads.kv_heads + kv_head) * 2 + values;
    return pool + page * page_bytes + tile * kPageTokens * heads.padded_dim * (fp8_scales ? 1 : 2);
  }
};

}  // namespace parley::cuda
