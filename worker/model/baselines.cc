#include "worker/model/baselines.h"

#include <algorithm>

#include "common/status.h"
#include "worker/model/layerwise_run.h"
#include "worker/model/open_decoder.h"

namespace parley {
namespace {

// With so few rows, multiplying by the weights takes no longer than reading them.
constexpr int kExactTokens = 33;

bool IsQuantizedHere(const LoadOptions& options) {
  const bool weights = options.quantization != QuantizationRequest::kAuto &&
                       options.quantization != QuantizationRequest::kNone;
  return !options.random_weights && (weights || options.fp8_kv);
}

absl::StatusOr<std::vector<float>> RunExact(const LoadedModel& model,
                                            std::span<const int32_t> tokens,
                                            const std::stop_token& stop) {
  if (tokens.empty()) return std::vector<float>();
  RETURN_IF_ERROR(CheckVocabulary(tokens, model.vocab_size));
  ASSIGN_OR_RETURN(Decoder decoder,
                   OpenDecoder(model.folder, {.weights_file = model.options.weights_file,
                                              .max_context = model.options.max_context}));
  LayerwiseRun run(decoder, tokens.first(tokens.size() - 1));
  RETURN_IF_ERROR(run.RunInput());
  for (int layer = 0; layer < std::ssize(decoder.config().layers); ++layer) {
    if (stop.stop_requested()) return absl::CancelledError("the model was let go");
    RETURN_IF_ERROR(run.RunLayer(layer).status());
  }
  return run.RunOutput();
}

}  // namespace

Baselines::Baselines(const LoadedModel& model, std::span<const int32_t> passage) {
  if (IsQuantizedHere(model.options)) {
    tokens_ = passage.size() < 2 ? MadeUpTokens(kExactTokens, model.vocab_size)
                                 : std::vector(passage.begin(), passage.end());
    tokens_.resize(std::min<size_t>(tokens_.size(), std::min(kExactTokens, model.max_context)));
  }
  std::packaged_task plain([model] { return RunPlainKernels(model, std::nullopt); });
  plain_layer_ = plain.get_future();
  plain_thread_ = std::jthread(std::move(plain));
  std::packaged_task exact(
      [this, model](const std::stop_token& stop) { return RunExact(model, tokens_, stop); });
  exact_logits_ = exact.get_future();
  exact_thread_ = std::jthread(std::move(exact));
}

}  // namespace parley
