#include "kernels/cpu/packed_weights.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "common/status.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/mapping.h"

namespace parley::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

using Kind = PackedWeights::Kind;

void Describe(const DenseWeights& /*dense*/, PackedWeights& packed) { packed.kind = Kind::kBf16; }

void Describe(const Fp8Weights& fp8, PackedWeights& packed) {
  packed.kind = Kind::kFp8;
  packed.group_size = packed.inputs;
  packed.rounding = {InputRounding::Type::kFp8, fp8.input_scale, fp8.input_limit};
}

void Describe(const Int8Weights& int8, PackedWeights& packed) {
  packed.kind = Kind::kBytes;
  packed.group_size = packed.inputs;
  packed.rounding = {InputRounding::Type::kInt8, int8.input_scale,
                     std::numeric_limits<float>::infinity(), int8.input_zero,
                     int8.outlier_threshold};
}

void Describe(const GroupedWeights& grouped, PackedWeights& packed) {
  switch (grouped.code) {
    case GroupedWeights::Code::kUint4:
      packed.kind = Kind::kInt4;
      break;
    case GroupedWeights::Code::kUint8:
      packed.kind = Kind::kBytes;
      break;
    case GroupedWeights::Code::kFp8:
      packed.kind = Kind::kFp8;
      break;
    case GroupedWeights::Code::kTable4:
      packed.kind = Kind::kTable;
      for (int code = 0; code < 16; ++code) {
        packed.table.low[code] = ToBf16(grouped.table[code]).bits & 0xFF;
        packed.table.high[code] = ToBf16(grouped.table[code]).bits >> 8;
      }
  }
  packed.group_size = grouped.group_size;
  packed.input_order = grouped.input_order;
}

size_t PanelBytes(const PackedWeights& packed) {
  const size_t inputs = packed.inputs;
  if (packed.kind == Kind::kBf16) return sizeof(Bf16) * kPanelWidth * inputs;
  const size_t scale_bytes = size_t{kLineBytes} * CeilDiv(packed.inputs, packed.group_size);
  if (packed.kind == Kind::kFp8) return scale_bytes + kPanelWidth * inputs;
  if (packed.kind == Kind::kTable) return scale_bytes + kPanelWidth / 2 * inputs;
  const size_t codes = kPanelWidth * RoundUp<size_t>(inputs, kBlockInputs);
  return packed.kind == Kind::kBytes ? 2 * scale_bytes + codes : scale_bytes + codes / 2;
}

uint32_t SwapMiddleBytes(uint32_t x) {
  const uint32_t bytes = (x ^ x >> 8) & 0x0000FF00;
  return x ^ bytes ^ bytes << 8;
}

// Reorders nibbles 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7.
uint32_t InterleaveNibbles(uint32_t x) {
  x = SwapMiddleBytes(x);
  const uint32_t nibbles = (x ^ x >> 4) & 0x00F000F0;
  return x ^ nibbles ^ nibbles << 4;
}

// Writes one output's lane of its panel, a group at a time.
class LaneWriter {
 public:
  LaneWriter(const PackedWeights& packed, int output)
      : packed_(packed),
        output_(output),
        lane_(output % kPanelWidth),
        next_(reinterpret_cast<uint8_t*>(packed.panel(output / kPanelWidth))) {}

  void Write(const DenseWeights& dense) {
    if (packed_.paired) return Interleave<4>(&dense.values[first()], packed_.inputs / 2);
    Bf16* to = reinterpret_cast<Bf16*>(next_) + Bf16Slot(lane_);
    const Bf16* from = &dense.values[first()];
    for (int i = 0; i < packed_.inputs; ++i) to[i * kPanelWidth] = from[i];
  }

  void Write(const Fp8Weights& fp8) {
    Word(fp8.scales[output_] * kFp8Widening);
    Fp8Codes(&fp8.values[first()], packed_.inputs);
  }

  void Write(const Int8Weights& int8) {
    ByteGroup(int8.scales[output_], 128, reinterpret_cast<const uint8_t*>(&int8.values[first()]),
              packed_.inputs, /*flip=*/0x80808080);
  }

  void Write(const GroupedWeights& grouped) {
    size_t group = output_ * CeilDiv(packed_.inputs, grouped.group_size);
    for (int start = 0; start < packed_.inputs; start += grouped.group_size, ++group) {
      const uint8_t* codes = &grouped.codes[(first() + start) * grouped.code_bits() / 8];
      const int count = std::min(packed_.inputs - start, grouped.group_size);
      const float scale = grouped.scales[group];
      if (packed_.kind == Kind::kInt4) {
        Int4Group(scale, grouped.zeros[group], codes, count);
      } else if (packed_.kind == Kind::kTable) {
        TableGroup(scale, codes, count);
      } else if (packed_.kind == Kind::kBytes) {
        ByteGroup(scale, grouped.zeros[group], codes, count);
      } else {
        Word(scale * kFp8Widening);
        Fp8Codes(codes, count);
      }
    }
  }

 private:
  size_t first() const { return output_ * packed_.inputs; }

  template <typename T>
  void Word(T value) {
    std::memcpy(next_ + lane_ * sizeof(value), &value, sizeof(value));
    next_ += kLineBytes;
  }

  // Puts each kBytes of `codes` beside those of the other lanes.
  template <int kBytes>
  void Interleave(const void* codes, int count) {
    uint8_t* to = next_ + lane_ * kBytes;
    for (int i = 0; i < count; ++i)
      std::memcpy(to + i * kPanelWidth * kBytes, static_cast<const uint8_t*>(codes) + i * kBytes,
                  kBytes);
    next_ += count * kPanelWidth * kBytes;
  }

  void Fp8Codes(const void* codes, int count) {
    packed_.paired ? Interleave<2>(codes, count / 2) : Interleave<1>(codes, count);
  }

  void ByteGroup(float scale, uint32_t zero, const uint8_t* codes, int count, uint32_t flip = 0) {
    Word(scale);
    Word(zero << 16 | zero);
    for (int i = 0; i < count; i += 4) {
      uint32_t four = 0;
      std::memcpy(&four, codes + i, sizeof(four));
      Word(SwapMiddleBytes(four) ^ flip);
    }
  }

  void Int4Group(float scale, uint8_t zero, const uint8_t* codes, int count) {
    // The 19 bits of fraction that stay hold any FP16 or BF16 scale exactly.
    Word((std::bit_cast<uint32_t>(scale) & ~15u) | zero);
    for (int i = 0; i < count; i += 8) {
      uint32_t eight = 0;
      std::memcpy(&eight, codes + i / 2, sizeof(eight));
      Word(InterleaveNibbles(eight));
    }
  }

  void TableGroup(float scale, const uint8_t* codes, int count) {
    Word(scale);
    for (int i = 0; i < count; i += 4, codes += 2, next_ += 2 * kPanelWidth) {
      next_[TableByte(0, lane_)] = (codes[0] & 0x0F) | codes[1] << 4;
      next_[TableByte(1, lane_)] = codes[0] >> 4 | (codes[1] & 0xF0);
    }
  }

  const PackedWeights& packed_;
  size_t output_;
  int lane_;
  uint8_t* next_;
};

absl::StatusOr<PackedWeights> Pack(const Weights& weights, bool may_pair, ThreadPool& pool) {
  PackedWeights packed{.outputs = weights.outputs,
                       .inputs = weights.inputs,
                       .num_panels = CeilDiv(weights.outputs, kPanelWidth)};
  std::visit([&](const auto& data) { Describe(data, packed); }, weights.data);
  packed.paired = may_pair && (packed.kind == Kind::kBf16 || packed.kind == Kind::kFp8);
  packed.panel_bytes = PanelBytes(packed);
  ASSIGN_OR_RETURN(packed.panels, MapHugePages(packed.bytes()));
  pool.ParallelFor(packed.num_panels, [&](int panel) {
    const int end = std::min(weights.outputs, (panel + 1) * kPanelWidth);
    for (int output = panel * kPanelWidth; output < end; ++output) {
      std::visit([&](const auto& data) { LaneWriter(packed, output).Write(data); }, weights.data);
    }
  });
  return packed;
}

}  // namespace

absl::StatusOr<PackedWeights> Pack(const Weights& weights, Processor& processor) {
  return Pack(weights, processor.isa.pairs != nullptr, processor.pool);
}

absl::StatusOr<PackedAdapter> Pack(const LinearAdapter& adapter, ThreadPool& pool) {
  PackedAdapter packed{.norm = adapter.norm, .bias = adapter.bias, .scale = adapter.scale};
  const int rank = adapter.rank;
  if (rank == 0) return packed;
  const int inputs = static_cast<int>(adapter.down.size() / rank);
  const int outputs = static_cast<int>(adapter.up.size() / rank);
  DenseWeights transposed{adapter.up};
  for (size_t i = 0; i < adapter.up.size(); ++i) {
    transposed.values[i % outputs * rank + i / outputs] = adapter.up[i];
  }
  ASSIGN_OR_RETURN(packed.down, Pack(Weights{rank, inputs, DenseWeights{adapter.down}},
                                     /*may_pair=*/false, pool));
  ASSIGN_OR_RETURN(packed.up,
                   Pack(Weights{outputs, rank, std::move(transposed)}, /*may_pair=*/false, pool));
  return packed;
}

void ReadOutput(const PackedWeights& weights, int output, float scale, bool accumulate,
                float* values) {
  const auto* panel = reinterpret_cast<const Bf16*>(weights.panel(output / kPanelWidth));
  const int lane = output % kPanelWidth;
  for (int i = 0; i < weights.inputs; ++i) {
    const int index = weights.paired ? (i / 2 * kPanelWidth + lane) * 2 + i % 2
                                     : i * kPanelWidth + Bf16Slot(lane);
    const float value = scale * ToFloat(panel[index]);
    values[i] = accumulate ? values[i] + value : value;
  }
}

}  // namespace parley::cpu
