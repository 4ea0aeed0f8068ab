#include "worker/model/quality_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/time/clock.h"
#include "common/status.h"
#include "worker/checkpoint/parallel.h"
#include "worker/model/baselines.h"
#include "worker/model/blame.h"
#include "worker/model/kernel_check.h"

namespace parley {
namespace {

// docs/models.md gives what sound and broken models measure against these.
constexpr float kLargestLossShare = 0.7f;  // Of a uniform guess's loss.
constexpr float kLargestLoss = 6.0f;       // A large vocabulary would otherwise let garbage pass.
constexpr float kLargestKernelError = 0.15f;
constexpr float kLargestQuantizationLoss = 1.0f;
constexpr float kLargestAdapterLoss = 3.0f;  // Beyond the base model's.

constexpr size_t kBuiltInTokens = 96;
constexpr int kDecodeSteps = 4;
constexpr int kShortestContext = 8;

std::vector<double> LogSoftmax(std::span<const float> logits) {
  const double largest = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  std::vector<double> logprobs(logits.begin(), logits.end());
  const double offset = largest + std::log(sum);
  for (double& logprob : logprobs) logprob -= offset;
  return logprobs;
}

// Over the rows that were served.
double MeanDivergence(std::span<const float> exact, std::span<const float> served, size_t width) {
  std::vector<double> sums(served.size() / width);
  ForEachRange(std::ssize(sums), 1, [&](int64_t row, int64_t /*end*/) {
    const std::vector<double> p = LogSoftmax(exact.subspan(row * width, width));
    const std::vector<double> q = LogSoftmax(served.subspan(row * width, width));
    for (size_t i = 0; i < width; ++i) sums[row] += std::exp(p[i]) * (p[i] - q[i]);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(sums.size());
}

float BestLoss(const QualityReport& report) {
  return std::ranges::min(report.passages, {}, &PassageScore::loss).loss;
}

class Checker {
 public:
  Checker(const LoadedModel& model, std::vector<Passage> passages, const Workbench& bench,
          std::optional<PlacedAdapter> adapter = {})
      : model_(model),
        passages_(std::move(passages)),
        bench_(bench),
        adapter_(std::move(adapter)) {}

  // Later stages mean nothing after an earlier one has failed.
  absl::StatusOr<QualityReport> Run() {
    const absl::Time start = absl::Now();
    report_.chance_loss = std::log(static_cast<float>(model_.vocab_size));
    if (!adapter_) {
      baselines_ = model_.baselines ? model_.baselines
                                    : std::make_shared<Baselines>(model_, passages_[0].tokens);
    }
    for (const auto stage :
         {&Checker::CheckLayout, &Checker::CheckFinite, &Checker::CheckConsistency,
          &Checker::CheckKernels, &Checker::CheckQuantization, &Checker::CheckPrediction}) {
      if (report_.passed()) RETURN_IF_ERROR((this->*stage)());
    }
    report_.seconds = static_cast<float>(absl::ToDoubleSeconds(absl::Now() - start));
    return report_;
  }

 private:
  absl::StatusOr<Scores> Score(std::span<const int32_t> tokens, ScoringOptions options) {
    options.adapter = adapter_ ? adapter_->index : -1;
    options.first_page = bench_.first_page;
    absl::StatusOr<Scores> scores;
    RETURN_IF_ERROR(bench_.borrow([&](Backend& backend) {
      scores = ScoreTokens(backend, tokens, options);
      device_ = backend.Info();
      return scores.status();
    }));
    return scores;
  }

  std::span<const int32_t> Opening(std::span<const int32_t> tokens) const {
    return tokens.first(std::min<size_t>(tokens.size(), bench_.context));
  }

  absl::Status Fail(std::string stage, std::string failure, const Passage* blame_on = nullptr) {
    report_.failed_stage = std::move(stage);
    report_.failure = std::move(failure);
    if (blame_on == nullptr || adapter_ || model_.options.random_weights) {
      return absl::OkStatus();
    }
    const absl::StatusOr<std::string> blame = BlameLayer(model_, Opening(blame_on->tokens));
    if (!blame.ok()) {
      absl::StrAppendFormat(&report_.failure, "; no layer could be examined: %s",
                            blame.status().message());
    } else if (!blame->empty()) {
      report_.failure += "; " + *blame;
    }
    return absl::OkStatus();
  }

  // A passage longer than the context is scored in pieces. Each starts with the passage's first
  // token, since many models need their start token.
  absl::StatusOr<double> SummedLoss(std::span<const int32_t> tokens) {
    double loss = 0;
    for (std::span<const int32_t> rest = tokens.subspan(1); !rest.empty();) {
      const size_t count = std::min<size_t>(rest.size(), bench_.context - 1);
      std::vector<int32_t> piece = {tokens[0]};
      piece.insert(piece.end(), rest.data(), rest.data() + count);
      ASSIGN_OR_RETURN(const Scores scores, Score(piece, {.step_rows = bench_.step_rows}));
      loss -= std::accumulate(scores.logprobs.begin(), scores.logprobs.end(), 0.0);
      rest = rest.subspan(count);
    }
    return loss;
  }

  absl::Status CheckLayout() {
    return model_.scrambled_layout.empty() ? absl::OkStatus()
                                           : Fail("layout", model_.scrambled_layout);
  }

  absl::Status CheckFinite() {
    double total_loss = 0;
    int total_tokens = 0;
    for (const Passage& passage : passages_) {
      ASSIGN_OR_RETURN(const double loss, SummedLoss(passage.tokens));
      if (!std::isfinite(loss)) {
        return Fail("finite", "the logits are not finite on the passage " + passage.name, &passage);
      }
      const int scored = static_cast<int>(passage.tokens.size()) - 1;
      report_.passages.push_back({passage.name, scored, static_cast<float>(loss / scored)});
      total_loss += loss;
      total_tokens += scored;
    }
    report_.loss = static_cast<float>(total_loss / total_tokens);
    return absl::OkStatus();
  }

  // Decoding cannot see the future, so this also finds a lost causal mask.
  absl::Status CheckConsistency() {
    const std::span<const int32_t> tokens = Opening(passages_[0].tokens);
    ASSIGN_OR_RETURN(const Scores prefill, Score(tokens, {.step_rows = bench_.step_rows}));
    const int first = std::max(0, static_cast<int>(tokens.size()) - 1 - kDecodeSteps);
    ASSIGN_OR_RETURN(const Scores decode, Score(tokens, {.first_position = first}));
    for (size_t i = 0; i < decode.logprobs.size(); ++i) {
      if (decode.logprobs[i] == prefill.logprobs[first + i]) continue;
      return Fail("consistency",
                  absl::StrFormat("token %d has the logprob %.9g in prefill but %.9g in decode",
                                  first + i + 1, prefill.logprobs[first + i], decode.logprobs[i]));
    }
    return absl::OkStatus();
  }

  absl::Status CheckKernels() {
    ASSIGN_OR_RETURN(const LayerOutputs plain,
                     adapter_ ? RunPlainKernels(model_, adapter_) : baselines_->plain_layer());
    ASSIGN_OR_RETURN(report_.kernel_error, CompareKernels(model_, bench_, adapter_, plain));
    if (report_.kernel_error <= kLargestKernelError) return absl::OkStatus();
    return Fail("kernels",
                absl::StrFormat("in layer 0, the %s kernels differ from the portable "
                                "ones by a relative error of %.3g; the limit is %g",
                                device_.kernels, report_.kernel_error, kLargestKernelError));
  }

  absl::Status CheckQuantization() {
    if (adapter_ || baselines_->tokens().empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(
        const Scores served,
        Score(Opening(baselines_->tokens()), {.step_rows = bench_.step_rows, .keep_logits = true}));
    const absl::StatusOr<std::vector<float>>& exact = baselines_->exact_logits();
    RETURN_IF_ERROR(exact.status());
    const auto loss = static_cast<float>(MeanDivergence(*exact, served.logits, model_.vocab_size));
    report_.quantization_loss = loss;
    if (loss <= kLargestQuantizationLoss) return absl::OkStatus();
    std::string failure = absl::StrFormat(
        "the predictions differ from the checkpoint's own by %.2f nats a token; the limit is %g",
        loss, kLargestQuantizationLoss);
    if (model_.quantization.at_load) failure += "; try a finer --quantization";
    if (!model_.kv_scales.empty()) {
      absl::StrAppendFormat(&failure,
                            "; the FP8 cache clipped %d values: try --kv-cache-dtype bf16",
                            device_.clipped_kv_values);
    }
    return Fail("quantization", failure, &passages_[0]);
  }

  // One well-predicted passage is enough, so that a model of one language or trade passes.
  absl::Status CheckPrediction() {
    const float limit = std::min(kLargestLossShare * report_.chance_loss, kLargestLoss);
    const auto fail = [&](size_t index, std::string_view what) {
      return Fail("prediction",
                  absl::StrFormat("%s, %s, has a loss of %.2f nats a token; the limit is %.2f, "
                                  "and a blind guess has %.2f",
                                  what, passages_[index].name, report_.passages[index].loss, limit,
                                  report_.chance_loss),
                  &passages_[index]);
    };
    size_t best = 0;
    for (size_t i = 0; i < passages_.size(); ++i) {
      const float loss = report_.passages[i].loss;
      if (passages_[i].required && loss > limit) return fail(i, "a required passage");
      if (loss < report_.passages[best].loss) best = i;
    }
    if (report_.passages[best].loss > limit) return fail(best, "even the best passage");
    return absl::OkStatus();
  }

  const LoadedModel& model_;
  const std::vector<Passage> passages_;
  const Workbench& bench_;
  const std::optional<PlacedAdapter> adapter_;
  DeviceInfo device_;                           // As of the last step.
  std::shared_ptr<const Baselines> baselines_;  // Of the base model only.
  QualityReport report_;
};

absl::StatusOr<std::vector<Passage>> PreparePassages(std::span<const Passage> given,
                                                     int vocab_size) {
  std::vector<Passage> passages(given.begin(), given.end());
  if (passages.empty()) passages.push_back({"made-up", MadeUpTokens(kBuiltInTokens, vocab_size)});
  for (Passage& passage : passages) {
    std::vector<int32_t>& tokens = passage.tokens;
    tokens.resize(
        std::min<size_t>(tokens.size(), passage.required ? kLongestPassage : kBuiltInTokens));
    if (tokens.size() < 2) {
      return InvalidArgument("the passage %s has %d tokens; the quality check needs at least 2",
                             passage.name, tokens.size());
    }
    RETURN_IF_ERROR(CheckVocabulary(tokens, vocab_size));
  }
  return passages;
}

}  // namespace

absl::StatusOr<QualityReport> CheckQuality(const LoadedModel& model,
                                           std::span<const Passage> passages, Backend& backend,
                                           const StepLimits& limits, int num_pages) {
  const auto context =
      static_cast<int>(std::min<int64_t>(limits.max_context, int64_t{num_pages} * kPageTokens));
  if (context < kShortestContext) {
    return InvalidArgument("the context is %d tokens; the quality check needs at least %d", context,
                           kShortestContext);
  }
  ASSIGN_OR_RETURN(std::vector<Passage> prepared, PreparePassages(passages, model.vocab_size));
  const Workbench bench = {.borrow = [&](Workbench::Use use) { return use(backend); },
                           .context = context,
                           .step_rows = std::min(limits.rows, limits.samples)};
  ASSIGN_OR_RETURN(QualityReport report, Checker(model, std::move(prepared), bench).Run());
  for (int32_t i = 0; report.passed() && i < std::ssize(model.adapters); ++i) {
    ASSIGN_OR_RETURN(QualityReport own, CheckAdapterQuality(model, passages, report,
                                                            {model.options.adapters[i], i}, bench));
    report.adapters.push_back(std::move(own));
  }
  return report;
}

absl::StatusOr<QualityReport> CheckAdapterQuality(const LoadedModel& model,
                                                  std::span<const Passage> passages,
                                                  const QualityReport& base,
                                                  const PlacedAdapter& adapter,
                                                  const Workbench& bench) {
  ASSIGN_OR_RETURN(std::vector<Passage> prepared, PreparePassages(passages, model.vocab_size));
  ASSIGN_OR_RETURN(QualityReport report, Checker(model, std::move(prepared), bench, adapter).Run());
  // An adapter may give up much for its trade, but not everything.
  if (report.passed() && BestLoss(report) > BestLoss(base) + kLargestAdapterLoss) {
    report.failed_stage = "prediction";
    report.failure = absl::StrFormat(
        "its best passage has a loss of %.2f nats a token, and the base model's %.2f; the limit "
        "is %g more",
        BestLoss(report), BestLoss(base), kLargestAdapterLoss);
  }
  return report;
}

}  // namespace parley
