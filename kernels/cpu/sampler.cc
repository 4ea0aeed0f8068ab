#include "kernels/cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "common/status.h"

namespace parley::cpu {
namespace {

constexpr float kLargestFloat = std::numeric_limits<float>::max();

// The noise spans less than 20, so a token whose weight is below exp(-20) never wins.
constexpr float kHopelessWeight = 2e-9f;

constexpr auto kByFallingLogit = [](const auto& a, const auto& b) { return a.logit > b.logit; };

// Leaves logits in the `logprob` fields.
void FindLikeliest(std::span<const float> logits, std::span<TokenLogprob> top) {
  if (top.empty()) return;
  for (size_t token = 0; token < logits.size(); ++token) {
    const float logit = logits[token];
    if (token >= top.size() && logit <= top.back().logprob) continue;
    size_t place = std::min(token, top.size() - 1);
    for (; place > 0 && top[place - 1].logprob < logit; --place) top[place] = top[place - 1];
    top[place] = {static_cast<int32_t>(token), logit};
  }
}

constexpr int kBins = 256;

// Sorts candidates into bins by logit, and keeps the bin in which their weight, from the largest
// down, reaches `wanted`. Returns its end, and adds the weight of the bins before it to `above`.
template <typename Candidate>
Candidate* KeepOneBin(Candidate* first, Candidate* last, double wanted, double& above) {
  float least = first->logit;
  float largest = least;
  for (const Candidate* c = first; c != last; ++c) {
    least = std::min(least, c->logit);
    largest = std::max(largest, c->logit);
  }
  if (least == largest) return first + 1;
  const double scale = (kBins - 0.5) / (double{largest} - least);
  const auto bin_of = [&](const Candidate& c) {
    return static_cast<int>((double{largest} - c.logit) * scale);
  };
  double weights[kBins] = {};
  for (const Candidate* c = first; c != last; ++c) weights[bin_of(*c)] += c->weight;
  int bin = 0;
  while (bin < kBins - 1 && above + weights[bin] < wanted) above += weights[bin++];
  return std::remove_if(first, last, [&](const Candidate& c) { return bin_of(c) != bin; });
}

}  // namespace

absl::Status Sampler::Reserve(int vocab_size, int64_t& reserved_bytes) {
  vocab_size_ = vocab_size;
  const int threads = processor_.pool.threads();
  RETURN_IF_ERROR(penalized_.Reserve(threads, vocab_size, reserved_bytes));
  RETURN_IF_ERROR(weights_.Reserve(threads, vocab_size, reserved_bytes));
  return candidates_.Reserve(threads, vocab_size, reserved_bytes);
}

std::vector<SampleResult> Sampler::Run(const StepPlan& plan, std::span<const uint32_t> masks,
                                       const Rows<float>& logits) {
  std::vector<SampleResult> results(plan.samples.size());
  processor_.pool.ParallelFor(static_cast<int>(results.size()), [&](int index, int thread) {
    const SampleRequest& request = plan.samples[index];
    results[index] =
        Sample(plan, request, UnpackMask(masks, vocab_size_, request.mask), logits[index], thread);
  });
  return results;
}

SampleResult Sampler::Sample(const StepPlan& plan, const SampleRequest& request, TokenMask mask,
                             const float* logits, int thread) const {
  const Isa& isa = processor_.isa;
  if (!std::isfinite(isa.largest_magnitude(logits, vocab_size_))) return {.finite = false};
  const float largest = isa.largest(logits, vocab_size_);
  const float log_total =
      std::log(isa.exponentiate(logits, vocab_size_, largest, 1, weights_[thread]));

  SampleResult result;
  const int32_t token =
      request.forced_token >= 0
          ? request.forced_token
          : Draw(request, Masked(mask, Penalized(plan, request, logits, thread), thread), thread);
  result.chosen = {token, logits[token] - largest - log_total};
  const std::span top(result.top, std::min(request.top_logprobs, vocab_size_));
  FindLikeliest({logits, logits + vocab_size_}, top);
  for (TokenLogprob& entry : top) entry.logprob = entry.logprob - largest - log_total;
  return result;
}

const float* Sampler::Penalized(const StepPlan& plan, const SampleRequest& request,
                                const float* logits, int thread) const {
  if (request.num_penalties == 0 && !request.penalize_input) return logits;
  float* penalized = penalized_[thread];
  std::copy_n(logits, vocab_size_, penalized);
  const auto penalize = [&](int32_t token, int32_t times) {
    // An extreme penalty may overflow, and infinities cannot be subtracted from one another.
    const float logit = Penalize(logits[token], times, request.params);
    penalized[token] = std::fmin(std::fmax(logit, -kLargestFloat), kLargestFloat);
  };
  const int32_t input = request.penalize_input ? plan.tokens[request.row] : -1;
  if (input >= 0 && input < vocab_size_) penalize(input, 1);
  for (const PenaltyEntry& entry :
       std::span(plan.penalties).subspan(request.first_penalty, request.num_penalties)) {
    penalize(entry.token, entry.times_generated + (entry.token == input ? 1 : 0));
  }
  return penalized;
}

const float* Sampler::Masked(TokenMask mask, const float* logits, int thread) const {
  if (mask.empty()) return logits;
  float* masked = penalized_[thread];
  for (int32_t token = 0; token < vocab_size_; ++token) {
    masked[token] = Allows(mask, token) ? logits[token] : -std::numeric_limits<float>::infinity();
  }
  return masked;
}

int32_t Sampler::Draw(const SampleRequest& request, const float* logits, int thread) const {
  const Isa& isa = processor_.isa;
  const SamplingParams& params = request.params;
  const float largest = isa.largest(logits, vocab_size_);
  auto best = static_cast<int32_t>(std::find(logits, logits + vocab_size_, largest) - logits);
  if (params.temperature == 0) return best;

  float* weights = weights_[thread];
  isa.exponentiate(logits, vocab_size_, largest, std::min(1 / params.temperature, kLargestFloat),
                   weights);
  float cutoff = -kLargestFloat;
  if (params.top_k > 0 && params.top_k < vocab_size_) {
    cutoff = TopKCutoff(logits, params.top_k, thread);
  }
  if (params.top_p < 1) cutoff = TopPCutoff(logits, cutoff, params.top_p, thread);

  // The largest z - log(-log(u)) is the least -log(u) / weight.
  const float min_weight = std::max(params.min_p, kHopelessWeight);
  float least = -std::log(UniformNoise(params.seed, request.position, best));
  for (int32_t token = 0; token < vocab_size_; ++token) {
    if (logits[token] < cutoff || weights[token] < min_weight) continue;
    const float noise = UniformNoise(params.seed, request.position, token);
    if (1 - noise > least * weights[token]) continue;  // -log(u) is at least 1 - u.
    const float score = -std::log(noise) / weights[token];
    if (score < least) {
      least = score;
      best = token;
    }
  }
  return best;
}

float Sampler::TopKCutoff(const float* logits, int top_k, int thread) const {
  Candidate* kept = candidates_[thread];
  const int capacity = std::min(vocab_size_, 2 * top_k + 64);
  int count = 0;
  float cutoff = -std::numeric_limits<float>::infinity();
  const auto keep_largest = [&] {
    std::nth_element(kept, kept + top_k - 1, kept + count, kByFallingLogit);
    count = top_k;
    cutoff = kept[top_k - 1].logit;
  };
  for (int token = 0; token < vocab_size_; ++token) {
    if (logits[token] <= cutoff) continue;
    kept[count++].logit = logits[token];
    if (count == capacity) keep_largest();
  }
  if (count < top_k) return -kLargestFloat;  // A mask leaves fewer than top_k.
  keep_largest();
  return cutoff;
}

float Sampler::TopPCutoff(const float* logits, float top_k_cutoff, float top_p, int thread) const {
  const float* weights = weights_[thread];
  double total = 0;
  for (int token = 0; token < vocab_size_; ++token) {
    if (logits[token] >= top_k_cutoff) total += weights[token];
  }
  // All the tokens below this weight together are lighter than the share that is cut off.
  const auto min_weight = static_cast<float>(std::min(1.0, (1 - top_p) * total / vocab_size_));
  Candidate* first = candidates_[thread];
  Candidate* last = first;
  for (int token = 0; token < vocab_size_; ++token) {
    if (weights[token] >= min_weight && logits[token] >= top_k_cutoff) {
      *last++ = {logits[token], weights[token]};
    }
  }
  double above = 0;
  if (last - first > kBins) last = KeepOneBin(first, last, top_p * total, above);
  // Halves the range that holds the last token to stay.
  while (last - first > 1) {
    Candidate* middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, kByFallingLogit);
    double above_middle = above;
    for (const Candidate* c = first; c != middle; ++c) above_middle += c->weight;
    if (above_middle < top_p * total) {
      above = above_middle;
      first = middle;
    } else {
      last = middle;
    }
  }
  return first->logit;
}

}  // namespace parley::cpu
