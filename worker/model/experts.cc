#include "worker/model/experts.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/dequantize.h"
#include "worker/checkpoint/parallel.h"
#include "worker/checkpoint/weight_storage.h"

namespace parley {
namespace {

// Some writers quantize the router along with every other linear.
std::shared_ptr<const Weights> Densified(std::shared_ptr<const Weights> weights) {
  if (std::holds_alternative<DenseWeights>(weights->data)) return weights;
  DenseWeights dense;
  std::vector<float> row(weights->inputs);
  for (int output = 0; output < weights->outputs; ++output) {
    Dequantize(*weights, output, row);
    for (const float value : row) dense.values.push_back(ToBf16(value));
  }
  return std::make_shared<Weights>(Weights{weights->outputs, weights->inputs, std::move(dense)});
}

// No kernel sets an expert's outliers apart, so with LLM.int8's weights every input keeps 16 bits.
absl::StatusOr<std::shared_ptr<const Weights>> ReadExpert(std::span<const Module> parts,
                                                          WeightSource& source) {
  ASSIGN_OR_RETURN(std::shared_ptr<const Weights> read,
                   source.Matrix(parts, WeightSource::Use::kLayer));
  const auto* int8 = std::get_if<Int8Weights>(&read->data);
  if (int8 == nullptr || !int8->outlier_threshold) return read;
  constexpr uint8_t kZero = 128;
  constexpr int64_t kValuesPerTask = 1 << 18;
  auto weights = std::make_shared<Weights>(Weights{read->outputs, read->inputs});
  GroupedWeights& grouped =
      MakeGrouped(*weights, RoundUp(read->inputs, 128), GroupedWeights::Code::kUint8);
  grouped.scales = int8->scales;
  std::ranges::fill(grouped.zeros, kZero);
  ForEachRange(std::ssize(grouped.codes), kValuesPerTask, [&](int64_t begin, int64_t end) {
    std::transform(int8->values.data() + begin, int8->values.data() + end, &grouped.codes[begin],
                   [](int8_t value) { return value + kZero; });
  });
  return weights;
}

}  // namespace

absl::StatusOr<ExpertsOp> ReadExperts(const ModelConfig& config, const std::string& layer,
                                      WeightSource& source) {
  const auto router_of = [&](const ExpertNames& names) {
    return absl::StrFormat("%s%s.gate", layer, names.block);
  };
  const std::span<const ExpertNames> spellings = config.names->experts;
  const auto found = std::ranges::find_if(
      spellings, [&](const ExpertNames& names) { return source.Has(router_of(names)); });
  const ExpertNames& names = found == spellings.end() ? spellings.front() : *found;

  const ExpertsConfig& experts = config.experts;
  ExpertsOp op{.experts_per_token = experts.per_token,
               .renormalize = experts.renormalize,
               .activation = config.activation};
  const Module router{router_of(names), experts.count, config.hidden_size};
  ASSIGN_OR_RETURN(op.router, source.Matrix({&router, 1}, WeightSource::Use::kEdge));
  op.router = Densified(op.router);
  for (int expert = 0; expert < experts.count; ++expert) {
    const auto full = [&](std::string_view name) {
      return absl::StrFormat("%s%s.experts.%d.%s", layer, names.block, expert, name);
    };
    const Module gate_up[] = {{full(names.gate), experts.mlp_size, config.hidden_size},
                              {full(names.up), experts.mlp_size, config.hidden_size}};
    const Module down{full(names.down), config.hidden_size, experts.mlp_size};
    ASSIGN_OR_RETURN(op.gate_up.emplace_back(), ReadExpert(gate_up, source));
    ASSIGN_OR_RETURN(op.down.emplace_back(), ReadExpert({&down, 1}, source));
  }
  return op;
}

}  // namespace parley
