#include "worker/quantize/comparison.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "worker/checkpoint/parallel.h"
#include "worker/checkpoint/tensor_set.h"
#include "worker/model/kv_scales.h"
#include "worker/model/open_decoder.h"
#include "worker/quantize/progress.h"
#include "worker/quantize/residual_stream.h"

namespace parley {
namespace {

namespace fs = std::filesystem;

constexpr int kLogitRows = 64;
constexpr size_t kLayersListed = 5;

absl::StatusOr<int64_t> StoredBytes(const fs::path& weights) {
  ASSIGN_OR_RETURN(const TensorSet tensors, TensorSet::Open(weights));
  int64_t bytes = 0;
  for (const std::string& name : tensors.Untaken()) bytes += std::ssize(tensors.Find(name)->bytes);
  return bytes;
}

// One model on its way through the samples.
class Runner {
 public:
  Runner(Decoder decoder, Comparison::Side& side) : decoder_(std::move(decoder)), side_(side) {}

  const Decoder& decoder() const { return decoder_; }
  ResidualStream& stream() { return *stream_; }

  absl::Status Start(const Workshop& workshop, const Samples& samples) {
    ASSIGN_OR_RETURN(stream_, ResidualStream::Embed(workshop, decoder_, samples));
    return absl::OkStatus();
  }

  // Runs `other` through the layer too, if it is given.
  absl::Status RunLayer(int layer, ResidualStream* other = nullptr) {
    if (layer >= std::ssize(decoder_.config().layers)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<Op> ops, decoder_.LayerOps(layer, stream_->buffers()));
    ASSIGN_OR_RETURN(const ResidualStream::Stage stage, stream_->OpenStage());
    RETURN_IF_ERROR(stream_->Run(stage, {ops}));
    side_.layer_bytes += stage.backend->Info().weight_bytes;
    return other != nullptr ? other->RunAgain(stage, {ops}) : absl::OkStatus();
  }

  absl::Status OpenHead() {
    ASSIGN_OR_RETURN(head_, stream_->OpenStage());
    ASSIGN_OR_RETURN(const std::vector<Op> ops, decoder_.OutputOps(head_.buffers));
    RETURN_IF_ERROR(AppendAll(ops, *head_.backend));
    Digest unused;
    RETURN_IF_ERROR(decoder_.source().Finish(unused));
    return head_.backend->Reserve(
        {.max_context = kLogitRows, .rows = kLogitRows, .chunks = 1, .samples = kLogitRows});
  }

  absl::StatusOr<std::vector<float>> Logits(int64_t first_row, int rows) {
    StepPlan plan{.tokens = Tokens(rows), .chunks = {{.num_rows = rows}}};
    for (int row = 0; row < rows; ++row) plan.samples.push_back({.row = row, .forced_token = 0});
    Backend& backend = *head_.backend;
    RETURN_IF_ERROR(backend.ImportRows(head_.buffers.residual, rows, stream_->Row(first_row)));
    RETURN_IF_ERROR(backend.Launch(plan));
    RETURN_IF_ERROR(backend.Wait().status());
    return backend.ReadLogits(rows);
  }

 private:
  Decoder decoder_;
  Comparison::Side& side_;
  std::optional<ResidualStream> stream_;
  ResidualStream::Stage head_;
};

// Each token counts alike, or the few with huge activations would hide the rest.
absl::StatusOr<double> RelativeError(const ResidualStream& part, const ResidualStream& exact,
                                     Algebra& algebra) {
  const int64_t width = part.width();
  const int64_t rows = std::min<int64_t>(part.rows(), 512);
  ASSIGN_OR_RETURN(const std::vector<float> got, algebra.Download(part.Row(0), rows * width));
  ASSIGN_OR_RETURN(const std::vector<float> wanted, algebra.Download(exact.Row(0), rows * width));
  double sum = 0;
  for (int64_t row = 0; row < rows; ++row) {
    double error = 0;
    double size = 0;
    for (int64_t i = row * width; i < (row + 1) * width; ++i) {
      error += std::pow(double{got[i]} - wanted[i], 2);
      size += std::pow(double{wanted[i]}, 2);
    }
    if (size != 0) sum += std::sqrt(error / size);
  }
  return std::isnan(sum) ? INFINITY : sum / rows;
}

absl::Status RunLayers(Runner& model, Runner& original, Algebra& algebra,
                       std::vector<double>& layer_errors) {
  const ModelConfig& ours = model.decoder().config();
  const ModelConfig& theirs = original.decoder().config();
  const bool alike =
      ours.hidden_size == theirs.hidden_size && ours.layers.size() == theirs.layers.size();
  const auto layers = static_cast<int>(std::max(ours.layers.size(), theirs.layers.size()));
  Progress progress("comparing", "layer", layers);
  for (int layer = 0; layer < layers; ++layer) {
    std::optional<ResidualStream> trial;
    if (alike) {
      ASSIGN_OR_RETURN(trial, original.stream().CopyFirstStep());
    }
    RETURN_IF_ERROR(WithContext(original.RunLayer(layer), "the original"));
    RETURN_IF_ERROR(model.RunLayer(layer, trial ? &*trial : nullptr));
    if (trial) {
      ASSIGN_OR_RETURN(layer_errors.emplace_back(),
                       RelativeError(*trial, original.stream(), algebra));
    }
    progress.Reached(layer + 1);
  }
  return absl::OkStatus();
}

struct TokenScore {
  double model_loss = 0;
  double original_loss = 0;
  double kl_divergence = 0;
  bool agrees = false;
};

TokenScore ScoreToken(std::span<const float> model, std::span<const float> original, int32_t next) {
  const auto model_best = std::max_element(model.begin(), model.end());
  const auto original_best = std::max_element(original.begin(), original.end());
  double model_sum = 0;
  double original_sum = 0;
  double differences = 0;
  for (size_t i = 0; i < model.size(); ++i) {
    const float ours = model[i] - *model_best;
    const float theirs = original[i] - *original_best;
    const float weight = std::exp(theirs);
    model_sum += std::exp(ours);
    original_sum += weight;
    differences += weight * (theirs - ours);
  }
  return {.model_loss = std::log(model_sum) + *model_best - model[next],
          .original_loss = std::log(original_sum) + *original_best - original[next],
          .kl_divergence = differences / original_sum + std::log(model_sum / original_sum),
          .agrees = model_best - model.begin() == original_best - original.begin()};
}

absl::Status ScoreLogits(Runner& model, Runner& original, const Samples& samples,
                         Comparison& comparison) {
  Tokens next;  // For each row; -1 for a sample's last.
  for (const Tokens& sample : samples) {
    next.insert(next.end(), sample.begin() + 1, sample.end());
    next.push_back(-1);
  }
  RETURN_IF_ERROR(WithContext(original.OpenHead(), "the original"));
  RETURN_IF_ERROR(model.OpenHead());
  const int64_t vocabulary = model.decoder().config().vocab_size;
  std::vector<TokenScore> scores(next.size());
  for (int64_t first = 0; first < std::ssize(next); first += kLogitRows) {
    const auto rows = static_cast<int>(std::min<int64_t>(kLogitRows, std::ssize(next) - first));
    ASSIGN_OR_RETURN(const std::vector<float> ours, model.Logits(first, rows));
    ASSIGN_OR_RETURN(const std::vector<float> theirs, original.Logits(first, rows));
    ForEachRange(rows, 1, [&](int64_t row, int64_t /*end*/) {
      if (next[first + row] < 0) return;
      scores[first + row] =
          ScoreToken(std::span(ours).subspan(row * vocabulary, vocabulary),
                     std::span(theirs).subspan(row * vocabulary, vocabulary), next[first + row]);
    });
  }
  comparison.tokens = std::ssize(next) - std::ssize(samples);
  const auto mean = [&](auto member) {
    double sum = 0;
    for (const TokenScore& score : scores) sum += score.*member;
    return sum / static_cast<double>(comparison.tokens);
  };
  comparison.model.perplexity = std::exp(mean(&TokenScore::model_loss));
  comparison.original.perplexity = std::exp(mean(&TokenScore::original_loss));
  comparison.kl_divergence = mean(&TokenScore::kl_divergence);
  comparison.agreement = mean(&TokenScore::agrees);
  return absl::OkStatus();
}

std::string FormatBytes(int64_t bytes) {
  if (bytes >= 1'000'000'000) return absl::StrFormat("%.2f GB", bytes / 1e9);
  return absl::StrFormat("%.*f MB", bytes >= 1'000'000 ? 1 : 3, bytes / 1e6);
}

}  // namespace

absl::StatusOr<Comparison> CompareModels(const fs::path& model, const LoadOptions& options,
                                         const fs::path& original, const Samples& samples,
                                         const Workshop& workshop) {
  ASSIGN_OR_RETURN(Decoder ours, OpenDecoder(model, options));
  ASSIGN_OR_RETURN(Decoder theirs, OpenDecoder(original, {}));
  if (ours.config().vocab_size != theirs.config().vocab_size) {
    return InvalidArgument("the model has %d tokens in its vocabulary, and the original has %d",
                           ours.config().vocab_size, theirs.config().vocab_size);
  }
  if (options.fp8_kv) {
    const LoadedModel described{.folder = model,
                                .options = options,
                                .vocab_size = ours.config().vocab_size,
                                .max_context = ours.config().max_context};
    ASSIGN_OR_RETURN(std::vector<KvScales> scales, ChooseKvScales(described, ours, {}));
    ours.UseFp8Kv(std::move(scales));
  }
  Comparison comparison;
  ASSIGN_OR_RETURN(comparison.model.stored_bytes,
                   StoredBytes(options.weights_file.empty() ? model : options.weights_file));
  ASSIGN_OR_RETURN(comparison.original.stored_bytes, StoredBytes(original));
  Runner model_runner(std::move(ours), comparison.model);
  Runner original_runner(std::move(theirs), comparison.original);
  RETURN_IF_ERROR(WithContext(original_runner.Start(workshop, samples), "the original"));
  RETURN_IF_ERROR(model_runner.Start(workshop, samples));
  RETURN_IF_ERROR(
      RunLayers(model_runner, original_runner, *workshop.algebra, comparison.layer_errors));
  RETURN_IF_ERROR(ScoreLogits(model_runner, original_runner, samples, comparison));
  return comparison;
}

std::string FormatComparison(const Comparison& comparison, const std::string& text) {
  const auto& [original, model, tokens, kl_divergence, agreement, errors] = comparison;
  std::string report = absl::StrFormat("against the original, on %d tokens of %s:\n", tokens, text);
  const auto add_sizes = [&](const char* name, int64_t from, int64_t to) {
    absl::StrAppendFormat(&report, "  %-18s%s -> %s (%.0f%%)\n", name, FormatBytes(from),
                          FormatBytes(to), 100.0 * to / from);
  };
  add_sizes("size on disk", original.stored_bytes, model.stored_bytes);
  add_sizes("layers in memory", original.layer_bytes, model.layer_bytes);
  absl::StrAppendFormat(&report,
                        "  perplexity        %.3f -> %.3f (%+.2f%%)\n"
                        "  KL divergence     %.5f nats a token\n"
                        "  top-1 agreement   %.1f%%\n",
                        original.perplexity, model.perplexity,
                        100 * (model.perplexity / original.perplexity - 1), kl_divergence,
                        100 * agreement);
  if (errors.empty()) return report;
  std::vector<int> layers(errors.size());
  std::iota(layers.begin(), layers.end(), 0);
  std::stable_sort(layers.begin(), layers.end(), [&](int a, int b) {
    return comparison.layer_errors[a] > comparison.layer_errors[b];
  });
  layers.resize(std::min(layers.size(), kLayersListed));
  report += "layers that lost most, by the error of their output on the original's input:\n";
  for (const int layer : layers) {
    absl::StrAppendFormat(&report, "  layer %-12d%.2f%%\n", layer, 100 * errors[layer]);
  }
  return report;
}

}  // namespace parley
