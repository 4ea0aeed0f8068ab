#include "kernels/reference/arithmetic.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace parley::reference {

float RoundToBf16(double value) { return ToFloat(ToBf16(static_cast<float>(value))); }

double Dot(std::span<const float> a, std::span<const float> b) {
  // Four sums make the tests four times as fast.
  double sums[4] = {};
  size_t i = 0;
  for (; i + 4 <= a.size(); i += 4) {
#pragma GCC unroll 4
    for (size_t j = 0; j < 4; ++j) sums[j] += double{a[i + j]} * b[i + j];
  }
  double sum = sums[0] + sums[1] + sums[2] + sums[3];
  for (; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

void Normalize(const Norm& norm, std::span<float> row) {
  const auto width = static_cast<double>(row.size());
  double mean = 0;
  if (norm.kind == Norm::Kind::kLayer) {
    for (const float x : row) mean += x / width;
  }
  double variance = 0;
  for (const float x : row) variance += (x - mean) * (x - mean) / width;
  const double deviation = std::sqrt(variance + norm.epsilon);
  for (size_t i = 0; i < row.size(); ++i) {
    const double bias = norm.bias.empty() ? 0 : norm.bias[i];
    row[i] = static_cast<float>((row[i] - mean) / deviation * norm.gain[i] + bias);
  }
}

float RoundToFp8(float value, float scale) { return ToFloat(ToFp8(value / scale)) * scale; }

std::function<float(float)> InputRounding(const Weights& weights, std::span<const float> row) {
  const auto* int8 = std::get_if<Int8Weights>(&weights.data);
  const auto is_outlier = [threshold = int8 ? int8->outlier_threshold : std::nullopt](float x) {
    return threshold && std::abs(x) >= *threshold;
  };
  float largest = 0;
  for (const float x : row) {
    if (!is_outlier(x)) largest = std::max(largest, std::abs(x));
  }
  if (largest == 0) largest = 1;
  if (const auto* fp8 = std::get_if<Fp8Weights>(&weights.data)) {
    const float scale = fp8->input_scale.value_or(std::min(largest, fp8->input_limit) / kFp8Max);
    return [scale](float x) { return RoundToFp8(x, scale); };
  }
  if (int8 != nullptr) {
    const float scale = int8->input_scale.value_or(largest / 127);
    const auto zero = static_cast<float>(int8->input_zero);
    return [scale, zero, is_outlier](float x) {
      if (is_outlier(x)) return RoundToBf16(x);
      return (std::clamp(std::nearbyint(x / scale) + zero, -128.0f, 127.0f) - zero) * scale;
    };
  }
  return [](float x) { return x; };
}

std::vector<double> ProjectDown(const LinearAdapter& adapter, std::span<const float> x) {
  std::vector<double> low(adapter.rank);
  for (size_t r = 0; r < low.size(); ++r) {
    for (size_t i = 0; i < x.size(); ++i)
      low[r] += double{x[i]} * ToFloat(adapter.down[r * x.size() + i]);
  }
  return low;
}

void Adapt(const LinearAdapter& adapter, std::span<const float> x, std::span<float> y) {
  const std::vector<double> low = ProjectDown(adapter, x);
  for (size_t i = 0; i < y.size(); ++i) {
    double sum = y[i];
    for (size_t r = 0; r < low.size(); ++r) sum += low[r] * ToFloat(adapter.up[r * y.size() + i]);
    if (!adapter.bias.empty()) sum += adapter.bias[i];
    if (!adapter.scale.empty()) sum *= adapter.scale[i];
    y[i] = static_cast<float>(sum);
  }
}

std::vector<double> Attend(std::span<const float> query, const std::vector<const float*>& keys,
                           const std::vector<const float*>& values, float scale) {
  std::vector<double> scores(keys.size());
  for (size_t key = 0; key < keys.size(); ++key)
    scores[key] = Dot(query, {keys[key], query.size()}) * scale;
  const double largest = *std::max_element(scores.begin(), scores.end());
  double total = 0;
  std::vector<double> sums(query.size());
  for (size_t key = 0; key < keys.size(); ++key) {
    const double weight = std::exp(scores[key] - largest);
    total += weight;
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * values[key][i];
  }
  for (double& sum : sums) sum /= total;
  return sums;
}

std::vector<Route> ChooseExperts(const ExpertsOp& op, std::span<const float> logits) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  const auto odds = [&](int expert) { return std::exp(double{logits[expert]} - logits[order[0]]); };
  double total = 0;
  for (int i = 0; i < (op.renormalize ? op.experts_per_token : std::ssize(order)); ++i)
    total += odds(order[i]);
  std::vector<Route> routes(op.experts_per_token);
  for (size_t i = 0; i < routes.size(); ++i)
    routes[i] = {order[i], static_cast<float>(odds(order[i]) / total)};
  return routes;
}

double Activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kRelu:
      return std::max(x, 0.0);
    case Activation::kGelu:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::kGeluTanh:
      break;
  }
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

// Uses no table, so that it checks the one that the other back ends share.
void Rotate(const Rope& rope, int position, std::span<float> head) {
  const size_t pairs = head.size() / 2;
  for (size_t i = 0; i < pairs; ++i) {
    if (rope.frequencies[i] == 0) continue;
    const double angle = static_cast<float>(position) * rope.frequencies[i];
    const double a = head[i] * double{rope.multiplier};
    const double b = head[i + pairs] * double{rope.multiplier};
    head[i] = static_cast<float>(a * std::cos(angle) - b * std::sin(angle));
    head[i + pairs] = static_cast<float>(b * std::cos(angle) + a * std::sin(angle));
  }
}

}  // namespace parley::reference
