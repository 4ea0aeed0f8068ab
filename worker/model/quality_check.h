#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/model/loader.h"
#include "worker/model/scoring.h"

namespace parley {

// The most tokens of a passage that the check uses.
inline constexpr int kLongestPassage = 512;

struct PassageText {
  std::string_view name;
  std::string_view text;
};

// Short texts in several languages, and code.
std::span<const PassageText> BuiltInPassages();

struct Passage {
  std::string name;
  std::vector<int32_t> tokens;  // As a raw prompt is tokenized. The check cuts what is too long.
  bool required = false;        // A user's own passage, which the model must predict.
};

struct PassageScore {
  std::string name;
  int tokens = 0;
  float loss = 0;  // The mean negative logprob, in nats a token.
};

struct QualityReport {
  // Empty if the model passed. Else "layout", "finite", "consistency", "kernels", "quantization"
  // or "prediction".
  std::string failed_stage;
  std::string failure;  // A sentence with the figures, and the layer where one is to blame.
  std::vector<PassageScore> passages;
  float loss = 0;          // Over all passages.
  float chance_loss = 0;   // Of a uniform guess.
  float kernel_error = 0;  // The relative error of the first layer against the plain kernels.
  // Where Parley quantized the weights or the cache: the mean KL divergence, in nats, from the
  // checkpoint as it is.
  std::optional<float> quantization_loss;
  float seconds = 0;
  // Each adapter's own, once the model has passed. They have no bearing on passed().
  std::vector<QualityReport> adapters;

  bool passed() const { return failed_stage.empty(); }
  bool may_blame_kernels() const {
    return failed_stage == "finite" || failed_stage == "consistency" || failed_stage == "kernels";
  }
};

// Runs the passages through prefill and decode. Call it after AllocatePages and before the engine
// starts, since it overwrites pages. With no passages (random weights have no tokenizer) it makes
// up token ids. A model that fails gives a report; an error means that the back end is unusable.
absl::StatusOr<QualityReport> CheckQuality(const LoadedModel& model,
                                           std::span<const Passage> passages, Backend& backend,
                                           const StepLimits& limits, int num_pages);

// The same for one more adapter, of a model whose own report is `base`.
absl::StatusOr<QualityReport> CheckAdapterQuality(const LoadedModel& model,
                                                  std::span<const Passage> passages,
                                                  const QualityReport& base,
                                                  const PlacedAdapter& adapter,
                                                  const Workbench& bench);

}  // namespace parley
