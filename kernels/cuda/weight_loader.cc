#include "kernels/cuda/weight_loader.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "common/status.h"

namespace parley::cuda {
namespace {

// A group that no row is longer than.
constexpr int kWholeRow = kMaxPreparedWidth;

WeightFormat FormatOf(GroupedWeights::Code code) {
  switch (code) {
    case GroupedWeights::Code::kUint4:
      return WeightFormat::kUint4;
    case GroupedWeights::Code::kUint8:
      return WeightFormat::kUint8;
    case GroupedWeights::Code::kTable4:
      return WeightFormat::kTable4;
    case GroupedWeights::Code::kFp8:
      break;
  }
  return WeightFormat::kFp8Codes;
}

template <typename T>
void AppendInOrder(const std::vector<T>& values, const OutputOrder& order, std::vector<T>& to) {
  const std::vector<T> ordered = Reorder(values, order);
  to.insert(to.end(), ordered.begin(), ordered.end());
}

}  // namespace

template <typename T>
absl::StatusOr<const T*> WeightLoader::Stage(const std::vector<T>& values, Staging& staging) {
  const size_t bytes = values.size() * sizeof(T);
  if (bytes == 0) return static_cast<const T*>(nullptr);
  if (bytes > staging.capacity) {
    staging = {};
    ASSIGN_OR_RETURN(staging.bytes, AllocateDevice(bytes));
    staging.capacity = bytes;
  }
  RETURN_IF_CUDA_ERROR(
      cudaMemcpyAsync(staging.bytes.get(), values.data(), bytes, cudaMemcpyHostToDevice, stream_));
  return reinterpret_cast<const T*>(staging.bytes.get());
}

absl::Status WeightLoader::Read(const DenseWeights& weights, PlainWeights& plain, Stack& stack) {
  stack.loaded.packed.format = WeightFormat::kBf16;
  plain.row_bytes *= 2;
  ASSIGN_OR_RETURN(plain.rows, Stage(weights.values, rows_));
  return absl::OkStatus();
}

absl::Status WeightLoader::Read(const Fp8Weights& weights, PlainWeights& plain, Stack& stack) {
  LoadedWeights& loaded = stack.loaded;
  loaded.packed.format = fp8_products_ ? WeightFormat::kFp8 : WeightFormat::kFp8Codes;
  if (fp8_products_) {
    loaded.input.target = PrepareArgs::Target::kFp8;
    stack.roundings.push_back({weights.input_scale.value_or(0), weights.input_limit});
  }
  ASSIGN_OR_RETURN(plain.rows, Stage(weights.values, rows_));
  AppendInOrder(weights.scales, loaded.order, stack.output_scales);
  return absl::OkStatus();
}

absl::Status WeightLoader::Read(const Int8Weights& weights, PlainWeights& plain, Stack& stack) {
  LoadedWeights& loaded = stack.loaded;
  loaded.packed.format = WeightFormat::kInt8;
  loaded.input.target = PrepareArgs::Target::kInt8;
  loaded.input.outlier_threshold = weights.outlier_threshold.value_or(0);
  stack.roundings.push_back({weights.input_scale.value_or(0),
                             std::numeric_limits<float>::infinity(), weights.input_zero});
  std::vector<int32_t> initial_sums(weights.scales.size());
  for (size_t i = 0; weights.input_zero != 0 && i < weights.scales.size(); ++i) {
    const int8_t* row = weights.values.data() + i * plain.row_bytes;
    initial_sums[i] = -weights.input_zero * std::accumulate(row, row + plain.row_bytes, 0);
  }
  AppendInOrder(initial_sums, loaded.order, stack.initial_sums);
  ASSIGN_OR_RETURN(plain.rows, Stage(weights.values, rows_));
  AppendInOrder(weights.scales, loaded.order, stack.output_scales);
  return absl::OkStatus();
}

absl::Status WeightLoader::Read(const GroupedWeights& weights, PlainWeights& plain, Stack& stack) {
  LoadedWeights& loaded = stack.loaded;
  loaded.packed.format = FormatOf(weights.code);
  for (size_t i = 0; i < weights.table.size(); ++i) {
    const uint32_t bits = ToBf16(weights.table[i]).bits;
    loaded.packed.table[0][i / 4] |= (bits & 0xFF) << i % 4 * 8;
    loaded.packed.table[1][i / 4] |= bits >> 8 << i % 4 * 8;
  }
  plain.group_size = weights.group_size;
  plain.groups = CeilDiv(plain.row_bytes, weights.group_size);
  plain.row_bytes = plain.row_bytes * weights.code_bits() / 8;
  ASSIGN_OR_RETURN(plain.rows, Stage(weights.codes, rows_));
  ASSIGN_OR_RETURN(plain.group_zeros, Stage(weights.zeros, zeros_));
  ASSIGN_OR_RETURN(loaded.input.order, arena_.Copy(weights.input_order));
  // A row's only scale can wait for the epilogue, which keeps it in FP32 and the codes exact.
  if (plain.groups == 1) {
    AppendInOrder(weights.scales, loaded.order, stack.output_scales);
  } else {
    ASSIGN_OR_RETURN(plain.group_scales, Stage(weights.scales, scales_));
  }
  return absl::OkStatus();
}

absl::StatusOr<LoadedWeights> WeightLoader::Load(const Weights& weights, OutputOrder order) {
  const Weights* const matrix = &weights;
  return LoadStack({&matrix, 1}, std::move(order));
}

absl::StatusOr<LoadedWeights> WeightLoader::LoadStack(std::span<const Weights* const> matrices,
                                                      OutputOrder order) {
  Stack stack = {.loaded = {.order = std::move(order)}};
  LoadedWeights& loaded = stack.loaded;
  PackedWeights& packed = loaded.packed;
  ASSIGN_OR_RETURN(const int32_t* sources, Stage(loaded.order, order_));
  int first_tile = 0;
  for (const Weights* weights : matrices) {
    PlainWeights plain = {
        .row_bytes = weights->inputs, .group_size = kWholeRow, .groups = 1, .sources = sources};
    RETURN_IF_ERROR(
        std::visit([&](const auto& kind) { return Read(kind, plain, stack); }, weights->data));
    if (first_tile == 0) {
      ASSIGN_OR_RETURN(
          packed.data,
          arena_.Zeros<uint8_t>(SizePacking(plain, loaded.order.size(), packed) * matrices.size()));
    }
    PackedWeights matrix = packed;
    matrix.data = packed.Block(first_tile, 0);
    RETURN_IF_CUDA_ERROR(LaunchPack(plain, matrix, stream_));
    first_tile += packed.tiles;
  }
  ASSIGN_OR_RETURN(loaded.output_scales, arena_.Copy(stack.output_scales));
  if (std::ranges::any_of(stack.roundings, &ByteRounding::zero)) {
    ASSIGN_OR_RETURN(packed.initial_sums, arena_.Copy(stack.initial_sums));
  }
  if (!stack.roundings.empty()) loaded.input.rounding.first = stack.roundings[0];
  if (matrices.size() > 1) {
    ASSIGN_OR_RETURN(loaded.input.rounding.stack, arena_.Copy(stack.roundings));
  }
  return std::move(loaded);
}

}  // namespace parley::cuda
