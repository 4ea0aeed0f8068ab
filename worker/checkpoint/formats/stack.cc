#include "worker/checkpoint/formats/stack.h"

#include <algorithm>
#include <numeric>

#include "common/status.h"
#include "worker/checkpoint/parallel.h"
#include "worker/checkpoint/weight_storage.h"

namespace parley {
namespace {

absl::Status DifferentKinds() { return InvalidArgument("they are quantized in different ways"); }

template <typename Kind, typename T>
void Join(std::span<Weights> parts, std::vector<T> Kind::* array, Kind& whole) {
  constexpr int64_t kValuesPerTask = 1 << 18;
  T* next = (whole.*array).data();
  for (const Weights& part : parts) {
    const std::vector<T>& values = std::get<Kind>(part.data).*array;
    ForEachRange(std::ssize(values), kValuesPerTask, [&](int64_t begin, int64_t end) {
      std::copy(values.data() + begin, values.data() + end, next + begin);
    });
    next += values.size();
  }
}

// Repeats each group's entry for the smaller groups inside it.
template <typename T>
void SplitGroups(const Weights& part, int from, int to, std::vector<T>& values) {
  const int64_t old_groups = CeilDiv(part.inputs, from);
  std::vector<T> split;
  for (int output = 0; output < part.outputs; ++output) {
    for (int input = 0; input < part.inputs; input += to) {
      split.push_back(values[output * old_groups + input / from]);
    }
  }
  values = std::move(split);
}

void WidenToBytes(GroupedWeights& grouped) {
  std::vector<uint8_t> bytes(2 * grouped.codes.size());
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = grouped.codes[i / 2] >> i % 2 * 4 & 0xF;
  grouped.codes = std::move(bytes);
  grouped.code = GroupedWeights::Code::kUint8;
}

absl::Status StackGrouped(std::span<Weights> parts, Weights& whole) {
  using enum GroupedWeights::Code;
  int group_size = 0;
  bool any_bytes = false;
  for (const Weights& part : parts) {
    const auto& grouped = std::get<GroupedWeights>(part.data);
    group_size = std::gcd(group_size, grouped.group_size);
    any_bytes = any_bytes || grouped.code == kUint8;
  }
  const auto& first = std::get<GroupedWeights>(parts[0].data);
  for (Weights& part : parts) {
    auto& grouped = std::get<GroupedWeights>(part.data);
    if (any_bytes && grouped.code == kUint4) WidenToBytes(grouped);
    if (grouped.code != first.code || grouped.table != first.table) return DifferentKinds();
    if (grouped.input_order != first.input_order) {
      return InvalidArgument("they put their inputs into groups in different orders");
    }
    if (grouped.group_size == group_size) continue;
    SplitGroups(part, grouped.group_size, group_size, grouped.scales);
    if (grouped.has_zeros()) SplitGroups(part, grouped.group_size, group_size, grouped.zeros);
  }
  GroupedWeights& grouped = MakeGrouped(whole, group_size, first.code);
  grouped.table = first.table;
  grouped.input_order = first.input_order;
  Join(parts, &GroupedWeights::codes, grouped);
  Join(parts, &GroupedWeights::scales, grouped);
  Join(parts, &GroupedWeights::zeros, grouped);
  return absl::OkStatus();
}

template <typename Kind>
absl::Status StackScaledBytes(std::span<Weights> parts, Kind& whole) {
  Join(parts, &Kind::values, whole);
  Join(parts, &Kind::scales, whole);
  whole.input_scale = std::get<Kind>(parts[0].data).input_scale;
  for (const Weights& part : parts) {
    const std::optional<float> scale = std::get<Kind>(part.data).input_scale;
    if (scale.has_value() != whole.input_scale.has_value()) {
      return InvalidArgument("only some of them have an input_scale");
    }
    // The parts share their input, and the largest scale clips none of it.
    whole.input_scale = std::max(whole.input_scale, scale);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Stack(std::span<Weights> parts, Weights& whole) {
  for (const Weights& part : parts) {
    if (part.data.index() != parts[0].data.index()) return DifferentKinds();
  }
  if (const auto* first = std::get_if<Fp8Weights>(&parts[0].data)) {
    Fp8Weights& fp8 = MakeFp8(whole);
    fp8.input_limit = first->input_limit;
    return StackScaledBytes(parts, fp8);
  }
  if (const auto* first = std::get_if<Int8Weights>(&parts[0].data)) {
    for (const Weights& part : parts) {
      if (std::get<Int8Weights>(part.data).input_zero != first->input_zero) {
        return InvalidArgument("their input_zero_point tensors differ");
      }
    }
    Int8Weights& int8 = MakeInt8(whole);
    int8.input_zero = first->input_zero;
    int8.outlier_threshold = first->outlier_threshold;
    return StackScaledBytes(parts, int8);
  }
  if (std::holds_alternative<GroupedWeights>(parts[0].data)) return StackGrouped(parts, whole);
  Join(parts, &DenseWeights::values, MakeDense(whole));
  return absl::OkStatus();
}

}  // namespace parley
