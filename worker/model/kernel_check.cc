#include "worker/model/kernel_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/status.h"
#include "kernels/devices.h"
#include "worker/model/adapters/adapter_set.h"
#include "worker/model/open_decoder.h"

namespace parley {
namespace {

constexpr int kProbeTokens = kPageTokens + 8;

absl::StatusOr<LayerOutputs> RunProbe(Backend& backend, std::span<const int32_t> tokens,
                                      const ScoringOptions& how, BufferId attention,
                                      BufferId activation) {
  LayerOutputs outputs;
  for (int position = 0; position < std::ssize(tokens); position += how.step_rows) {
    const int rows = std::min(how.step_rows, static_cast<int>(tokens.size()) - position);
    RETURN_IF_ERROR(
        RunChunk(backend, tokens.subspan(position, rows), position, {}, how.adapter, how.first_page)
            .status());
    for (const auto& [buffer, all] :
         {std::pair(attention, &outputs.attention), std::pair(activation, &outputs.activation)}) {
      ASSIGN_OR_RETURN(const std::vector<float> values, backend.ReadBuffer(buffer, rows));
      all->insert(all->end(), values.begin(), values.end());
    }
  }
  return outputs;
}

double RelativeError(std::span<const float> values, std::span<const float> expected) {
  double error = 0;
  double size = std::numeric_limits<double>::min();
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(double{values[i]} - expected[i], 2);
    size += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(error / size);
}

// Where a router nearly ties, sound kernels choose different experts. So the worst quarter of the
// rows is passed over.
double TypicalRowError(std::span<const float> values, std::span<const float> expected, int rows) {
  const size_t width = values.size() / rows;
  std::vector<double> errors;
  for (size_t i = 0; i < values.size(); i += width) {
    errors.push_back(RelativeError(values.subspan(i, width), expected.subspan(i, width)));
    if (std::isnan(errors.back())) return errors.back();
  }
  std::sort(errors.begin(), errors.end());
  return errors[(errors.size() - 1) * 3 / 4];
}

}  // namespace

// Spread over the lower half of the vocabulary, where a model's tokens are well trained.
std::vector<int32_t> ProbeTokens(int vocab_size) {
  std::vector<int32_t> tokens(kProbeTokens);
  for (int i = 0; i < kProbeTokens; ++i) {
    tokens[i] = static_cast<int32_t>(MixBits(i + 1) % CeilDiv(vocab_size, 2));
  }
  return tokens;
}

absl::StatusOr<LayerOutputs> RunPlainKernels(const LoadedModel& model,
                                             const std::optional<PlacedAdapter>& adapter) {
  const int tokens = std::min(kProbeTokens, model.max_context);
  ASSIGN_OR_RETURN(Decoder decoder, ReopenDecoder(model));
  ASSIGN_OR_RETURN(const auto backend,
                   OpenBackend({.device = Device::kCpu, .portable_kernels = true}));
  // A fresh back end numbers these as the served one did, which the kept operations rely on.
  const DecoderBuffers buffers =
      decoder.AddFirstLayerBuffers(*backend, decoder.AddBuffers(*backend));
  ASSIGN_OR_RETURN(std::vector<Op> ops, decoder.LayerOps(0, buffers));
  if (adapter) {
    ASSIGN_OR_RETURN(AdapterSet adapters,
                     AdapterSet::Open({&adapter->option, 1}, decoder.config()));
    RETURN_IF_ERROR(adapters.Attach(ops));
  }
  // Nothing after the MLP's activations is compared.
  const auto activates = [](const Op& op) {
    const auto* linear = std::get_if<LinearOp>(&op);
    return linear != nullptr && std::holds_alternative<ToActivation>(linear->output);
  };
  if (const auto last = std::ranges::find_if(ops, activates); last != ops.end())
    ops.erase(last + 1, ops.end());
  RETURN_IF_ERROR(AppendAll(model.probe_input, *backend));
  RETURN_IF_ERROR(AppendAll(ops, *backend));
  RETURN_IF_ERROR(ReserveOneSequence(*backend, tokens, tokens).status());
  std::vector<int32_t> rows(tokens);
  std::iota(rows.begin(), rows.end(), 0);
  ASSIGN_OR_RETURN(LayerOutputs outputs,
                   RunProbe(*backend, rows, {.step_rows = tokens, .adapter = adapter ? 0 : -1},
                            buffers.attention, decoder.FirstMlpBuffer(buffers)));
  outputs.from_experts = decoder.config().layers[0].has_experts;
  return outputs;
}

absl::StatusOr<float> CompareKernels(const LoadedModel& model, const Workbench& bench,
                                     const std::optional<PlacedAdapter>& adapter,
                                     const LayerOutputs& plain) {
  const int count = std::min(kProbeTokens, bench.context);
  std::vector<int32_t> tokens = ProbeTokens(model.vocab_size);
  tokens.resize(count);
  const ScoringOptions how = {.step_rows = bench.step_rows,
                              .adapter = adapter ? adapter->index : -1,
                              .first_page = bench.first_page};
  LayerOutputs fast;
  RETURN_IF_ERROR(bench.borrow([&](Backend& backend) -> absl::Status {
    ASSIGN_OR_RETURN(fast,
                     RunProbe(backend, tokens, how, model.first_attention, model.first_activation));
    return absl::OkStatus();
  }));
  const double attention = RelativeError(fast.attention, plain.attention);
  const double activation = plain.from_experts
                                ? TypicalRowError(fast.activation, plain.activation, count)
                                : RelativeError(fast.activation, plain.activation);
  return static_cast<float>(std::isnan(activation) ? activation : std::max(attention, activation));
}

}  // namespace parley
