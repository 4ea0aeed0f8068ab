#include "kernels/operand_checks.h"

#include <algorithm>
#include <cmath>

#include "common/status.h"

namespace parley {
namespace {

absl::Status CheckScale(std::string_view what, float scale) {
  if (scale > 0 && std::isfinite(scale)) return absl::OkStatus();
  return InvalidArgument("%s is %g; it must be positive and finite", what, scale);
}

absl::Status CheckInputOrder(const std::vector<int32_t>& order, int64_t inputs) {
  if (order.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckEqual("the length of the input order", order.size(), inputs));
  std::vector<bool> seen(inputs);
  for (const int32_t input : order) {
    RETURN_IF_ERROR(CheckRange("an entry of the input order", input, 0, inputs - 1));
    if (seen[input]) return InvalidArgument("the input order names input %d twice", input);
    seen[input] = true;
  }
  return absl::OkStatus();
}

absl::Status CheckData(const DenseWeights& dense, int64_t outputs, int64_t inputs) {
  return CheckEqual("the number of weights", dense.values.size(), outputs * inputs);
}

absl::Status CheckData(const GroupedWeights& grouped, int64_t outputs, int64_t inputs) {
  const int64_t size = grouped.group_size;
  if (size != 32 && size != 64 && (size <= 0 || size % 128 != 0)) {
    return InvalidArgument("the group size is %d; it must be 32, 64 or a multiple of 128", size);
  }
  const int64_t groups = outputs * CeilDiv(inputs, size);
  const int bits = grouped.code_bits();
  RETURN_IF_ERROR(
      CheckEqual("the number of codes", grouped.codes.size() * 8 / bits, outputs * inputs));
  RETURN_IF_ERROR(CheckEqual("the number of scales", grouped.scales.size(), groups));
  RETURN_IF_ERROR(CheckInputOrder(grouped.input_order, inputs));
  if (grouped.code == GroupedWeights::Code::kTable4) {
    RETURN_IF_ERROR(CheckEqual("the length of the table of codes", grouped.table.size(), 16));
  }
  RETURN_IF_ERROR(CheckEqual("the number of zero points", grouped.zeros.size(),
                             grouped.has_zeros() ? groups : 0));
  if (!grouped.has_zeros()) return absl::OkStatus();
  return CheckRange("a zero point", *std::max_element(grouped.zeros.begin(), grouped.zeros.end()),
                    0, (1 << bits) - 1);
}

template <typename ScaledBytes>
absl::Status CheckScaledBytes(const ScaledBytes& data, int64_t outputs, int64_t inputs) {
  RETURN_IF_ERROR(CheckScale("the input scale", data.input_scale.value_or(1)));
  RETURN_IF_ERROR(CheckEqual("the number of scales", data.scales.size(), outputs));
  return CheckEqual("the number of weights", data.values.size(), outputs * inputs);
}

absl::Status CheckData(const Fp8Weights& fp8, int64_t outputs, int64_t inputs) {
  if (!(fp8.input_limit > 0))
    return InvalidArgument("the input limit is %g; it must be positive", fp8.input_limit);
  return CheckScaledBytes(fp8, outputs, inputs);
}

absl::Status CheckData(const Int8Weights& int8, int64_t outputs, int64_t inputs) {
  if (!int8.input_scale && int8.input_zero != 0)
    return InvalidArgument("an input zero point needs a static input scale");
  if (int8.input_scale && int8.outlier_threshold)
    return InvalidArgument("an outlier threshold cannot go with a static input scale");
  RETURN_IF_ERROR(CheckScale("the outlier threshold", int8.outlier_threshold.value_or(1)));
  RETURN_IF_ERROR(CheckRange("the input zero point", int8.input_zero, -128, 127));
  return CheckScaledBytes(int8, outputs, inputs);
}

bool Alike(const DenseWeights& /*a*/, const DenseWeights& /*b*/) { return true; }

bool Alike(const GroupedWeights& a, const GroupedWeights& b) {
  return a.code == b.code && a.group_size == b.group_size && a.table == b.table;
}

bool Alike(const Fp8Weights& a, const Fp8Weights& b) {
  return a.input_scale.has_value() == b.input_scale.has_value() && a.input_limit == b.input_limit;
}

bool Alike(const Int8Weights& a, const Int8Weights& b) {
  return a.input_scale.has_value() == b.input_scale.has_value();
}

absl::Status CheckExpert(const Weights* weights, const Weights& first, int outputs, int inputs) {
  RETURN_IF_ERROR(CheckWeights(weights));
  RETURN_IF_ERROR(CheckEqual("the number of outputs", weights->outputs, outputs));
  RETURN_IF_ERROR(CheckEqual("the number of inputs", weights->inputs, inputs));
  const auto* grouped = std::get_if<GroupedWeights>(&weights->data);
  if (grouped != nullptr && !grouped->input_order.empty()) {
    return InvalidArgument("experts cannot reorder their inputs (GPTQ's desc_act)");
  }
  const auto* int8 = std::get_if<Int8Weights>(&weights->data);
  if (int8 != nullptr && int8->outlier_threshold) {
    return InvalidArgument("experts cannot have an outlier threshold");
  }
  const auto like_first = [&]<typename Data>(const Data& data) {
    const Data* other = std::get_if<Data>(&first.data);
    return other != nullptr && Alike(data, *other);
  };
  if (std::visit(like_first, weights->data)) return absl::OkStatus();
  return InvalidArgument("it is not quantized as the layer's first expert is");
}

}  // namespace

absl::Status CheckRange(std::string_view what, int64_t value, int64_t lowest, int64_t highest) {
  if (value >= lowest && value <= highest) return absl::OkStatus();
  if (lowest == highest) return InvalidArgument("%s is %d; it must be %d", what, value, lowest);
  return InvalidArgument("%s is %d; it must be from %d to %d", what, value, lowest, highest);
}

absl::Status CheckEqual(std::string_view what, int64_t value, int64_t expected) {
  return CheckRange(what, value, expected, expected);
}

absl::Status CheckWeights(const Weights* weights) {
  if (weights == nullptr) return InvalidArgument("the weights are missing");
  const int outputs = weights->outputs;
  const int inputs = weights->inputs;
  if (outputs <= 0 || inputs <= 0 || inputs % 8 != 0) {
    return InvalidArgument(
        "the weights have %d outputs and %d inputs; both must be positive, and the inputs a "
        "multiple of 8",
        outputs, inputs);
  }
  return std::visit([&](const auto& data) { return CheckData(data, outputs, inputs); },
                    weights->data);
}

absl::Status CheckNorm(const Norm& norm, int width) {
  RETURN_IF_ERROR(CheckEqual("the length of the norm's gain", norm.gain.size(), width));
  if (norm.bias.empty()) return absl::OkStatus();
  if (norm.kind == Norm::Kind::kRms) return InvalidArgument("an RMS norm takes no bias");
  return CheckEqual("the length of the norm's bias", norm.bias.size(), width);
}

absl::Status CheckKvScales(const KvScales& scales, int kv_heads) {
  for (const std::vector<float>* part : {&scales.keys, &scales.values}) {
    RETURN_IF_ERROR(CheckEqual("the number of KV scales", part->size(), kv_heads));
    for (const float scale : *part) RETURN_IF_ERROR(CheckScale("a KV scale", scale));
  }
  return absl::OkStatus();
}

absl::Status CheckAdapter(const LinearAdapter& adapter, const LinearOp& op) {
  const int64_t outputs = op.weights->outputs;
  const int64_t inputs = op.weights->inputs;
  RETURN_IF_ERROR(CheckRange("the rank", adapter.rank, 0, kMaxAdapterRank));
  RETURN_IF_ERROR(
      CheckEqual("the size of the down projection", adapter.down.size(), adapter.rank * inputs));
  RETURN_IF_ERROR(
      CheckEqual("the size of the up projection", adapter.up.size(), adapter.rank * outputs));
  for (const std::vector<float>* part : {&adapter.bias, &adapter.scale}) {
    if (!part->empty())
      RETURN_IF_ERROR(CheckEqual("the length of the bias or scale", part->size(), outputs));
  }
  if (!adapter.norm) return absl::OkStatus();
  if (!op.norm || op.norm->kind != adapter.norm->kind ||
      op.norm->epsilon != adapter.norm->epsilon) {
    return InvalidArgument("its norm must replace one of the same kind and epsilon");
  }
  return CheckNorm(*adapter.norm, op.weights->inputs);
}

absl::Status CheckAdapter(const AttentionAdapter& adapter, const HeadShape& heads) {
  RETURN_IF_ERROR(CheckRange("the length", adapter.length, 0, kMaxAdapterLength));
  if (adapter.length == 0) return absl::OkStatus();
  const int size = adapter.length * heads.kv_heads * heads.head_dim;
  RETURN_IF_ERROR(CheckEqual("the size of the keys", adapter.keys.size(), size));
  RETURN_IF_ERROR(CheckEqual("the size of the values", adapter.values.size(), size));
  return CheckEqual("the number of gates", adapter.gates.size(), heads.query_heads);
}

absl::Status CheckExperts(const ExpertsOp& op) {
  RETURN_IF_ERROR(CheckWeights(op.router.get()));
  if (!std::holds_alternative<DenseWeights>(op.router->data)) {
    return InvalidArgument("a router must be dense");
  }
  const int experts = op.router->outputs;
  const int width = op.router->inputs;
  RETURN_IF_ERROR(CheckNorm(op.norm, width));
  RETURN_IF_ERROR(CheckRange("the number of experts per token", op.experts_per_token, 1, experts));
  RETURN_IF_ERROR(CheckEqual("the number of gate and up weights", op.gate_up.size(), experts));
  RETURN_IF_ERROR(CheckEqual("the number of down weights", op.down.size(), experts));
  int first = -1;
  for (int expert = 0; expert < experts; ++expert) {
    if (op.gate_up[expert] == nullptr && op.down[expert] == nullptr) continue;
    if (op.gate_up[expert] == nullptr || op.down[expert] == nullptr) {
      return InvalidArgument("expert %d has only one of its two weights", expert);
    }
    if (first < 0) first = expert;
    const int inner = op.down[first]->inputs;
    absl::Status status = CheckExpert(op.down[expert].get(), *op.down[first], width, inner);
    status.Update(CheckExpert(op.gate_up[expert].get(), *op.gate_up[first], 2 * inner, width));
    RETURN_IF_ERROR(WithContext(status, absl::StrFormat("expert %d", expert)));
  }
  return first >= 0 ? absl::OkStatus() : InvalidArgument("no expert has weights");
}

}  // namespace parley
