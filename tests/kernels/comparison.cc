#include "tests/kernels/comparison.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <set>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "kernels/dequantize.h"
#include "kernels/reference/arithmetic.h"

namespace parley {
namespace {

using reference::Dot;

// The most that rounding to BF16 changes a value by, as a share of it, and its typical size.
constexpr float kBf16Error = 0x1p-8f;
constexpr float kBf16Noise = 0.0017f;

float Rms(std::span<const float> x) {
  return static_cast<float>(std::sqrt(Dot(x, x) / static_cast<double>(x.size())));
}

std::span<const float> RowOf(const Matrix& matrix, int row) {
  return std::span(matrix.values).subspan(static_cast<size_t>(row) * matrix.width, matrix.width);
}

std::string ListFirst(const std::set<int>& indices) {
  std::string text = absl::StrFormat("%d, up to %d:", indices.size(), *indices.rbegin());
  int count = 0;
  for (auto i = indices.begin(); i != indices.end() && count < 12; ++i, ++count) {
    absl::StrAppendFormat(&text, " %d", *i);
  }
  return text;
}

// `excess` is above 1 for a wrong element.
testing::AssertionResult Compare(const Matrix& actual, const Matrix& expected,
                                 absl::FunctionRef<double(size_t)> excess, const char* unit) {
  if (actual.width != expected.width || actual.rows() != expected.rows() || actual.rows() == 0) {
    return testing::AssertionFailure()
           << absl::StrFormat("got %d x %d values, expected %d x %d", actual.rows(), actual.width,
                              expected.rows(), expected.width);
  }
  std::set<int> rows;
  std::set<int> columns;
  size_t wrong = 0;
  size_t nans = 0;
  size_t worst = 0;
  double worst_excess = 0;
  for (size_t i = 0; i < actual.values.size(); ++i) {
    double value = excess(i);
    if (value <= 1) continue;
    if (std::isnan(value)) value = std::numeric_limits<double>::infinity();
    ++wrong;
    nans += std::isnan(actual.values[i]) ? 1 : 0;
    rows.insert(static_cast<int>(i / actual.width));
    columns.insert(static_cast<int>(i % actual.width));
    if (value > worst_excess) {
      worst = i;
      worst_excess = value;
    }
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << absl::StrFormat(
             "%d of %d x %d wrong (%.2f%%, %d NaN); worst at row %d, column %d: got %.9g, expected "
             "%.9g (%.3g %s); relative error %.2g; rows [%s]; columns [%s]",
             wrong, actual.rows(), actual.width, 100.0 * wrong / actual.values.size(), nans,
             worst / actual.width, worst % actual.width, actual.values[worst],
             expected.values[worst], worst_excess, unit, RelativeError(actual, expected),
             ListFirst(rows), ListFirst(columns));
}

bool RoundsInputs(const Weights& weights) {
  return std::holds_alternative<Fp8Weights>(weights.data) ||
         std::holds_alternative<Int8Weights>(weights.data);
}

// Half a step of 8 bits, with a scale for each 32 columns.
std::vector<float> BlockErrors(const GroupedWeights& grouped, const std::vector<float>& x) {
  std::vector<float> errors(x.size());
  if (grouped.code != GroupedWeights::Code::kUint4) return errors;
  const auto input = [&](size_t column) {
    return grouped.input_order.empty() ? column : grouped.input_order[column];
  };
  for (size_t start = 0; start < x.size(); start += 32) {
    const size_t end = std::min(x.size(), start + 32);
    float largest = 0;
    for (size_t j = start; j < end; ++j) largest = std::max(largest, std::abs(x[input(j)]));
    for (size_t j = start; j < end; ++j) errors[input(j)] = x[input(j)] == 0 ? 0 : largest / 254;
  }
  return errors;
}

// An input at the threshold may count as an outlier or not. That changes its row's scale, so that
// every other input may move by a step.
float StepIfOutliersAreInDoubt(const Weights& weights, const std::vector<float>& x, float share,
                               float floor) {
  const auto* int8 = std::get_if<Int8Weights>(&weights.data);
  if (int8 == nullptr || !int8->outlier_threshold) return 0;
  const float threshold = *int8->outlier_threshold;
  const auto in_doubt = [&](float value) {
    return std::abs(std::abs(value) - threshold) <= share * (threshold + floor);
  };
  return std::any_of(x.begin(), x.end(), in_doubt) ? threshold / 127 : 0;
}

// For each of a row's normalized inputs, a bound on its error with its weight's error folded in.
std::vector<float> InputErrors(const LinearOp& op, const std::vector<float>& x) {
  const auto* grouped = std::get_if<GroupedWeights>(&op.weights->data);
  // A layer norm's mean and bias may be rounded apart from the value that they nearly cancel.
  const float floor = op.norm && op.norm->kind == Norm::Kind::kLayer ? Rms(x) / 2 : 0;
  const auto round = reference::InputRounding(*op.weights, x);
  const float share = op.norm ? 2 * kBf16Error : 0x1p-13f;
  const float step = StepIfOutliersAreInDoubt(*op.weights, x, share, floor);
  std::vector<float> errors = grouped != nullptr ? BlockErrors(*grouped, x) : x;
  for (size_t i = 0; i < x.size(); ++i) {
    const float magnitude = std::abs(x[i]) + floor;
    float error = magnitude * share;
    if (RoundsInputs(*op.weights)) {
      // An input near a boundary may round either way; and tensor cores keep few bits of FP8 sums.
      error = round(x[i] + error) - round(x[i] - error) + magnitude * kBf16Error + step;
    } else if (grouped != nullptr) {
      error = std::hypot(error, 2 * kBf16Error * magnitude, errors[i]);
    }
    errors[i] = error;
  }
  return errors;
}

// Rounding zero * scale to BF16 shifts all of a group's weights alike.
double SquaredZeroError(const Weights& weights, int output, const std::vector<float>& x) {
  const auto* grouped = std::get_if<GroupedWeights>(&weights.data);
  if (grouped == nullptr || !grouped->has_zeros()) return 0;
  double total = 0;
  size_t group = output * CeilDiv(weights.inputs, grouped->group_size);
  for (int start = 0; start < weights.inputs; start += grouped->group_size, ++group) {
    double sum = 0;
    for (int i = start; i < std::min(weights.inputs, start + grouped->group_size); ++i) {
      sum += x[grouped->input_order.empty() ? i : grouped->input_order[i]];
    }
    const double error = sum * kBf16Error * grouped->zeros[group] * grouped->scales[group];
    total += error * error;
  }
  return total;
}

struct Bounded {
  float value;
  float error;
};

// Independent errors that are each uniform within ±e sum to a deviation of sqrt(Σe² / 3). Bounds
// are six such deviations.
constexpr double kBoundFactor = 3.5;

// The back end may round x, and x * down^T, to BF16.
void BoundAdapter(const LinearAdapter& adapter, const std::vector<float>& x,
                  std::vector<Bounded>& products) {
  std::vector<float> y(products.size());
  for (size_t i = 0; i < y.size(); ++i) y[i] = products[i].value;
  reference::Adapt(adapter, x, y);
  std::vector<double> errors = reference::ProjectDown(adapter, x);
  const float typical = Rms(x);  // Of x * down^T too, with RandomAdapters.
  for (double& error : errors) error = kBf16Error * (std::abs(error) + 2 * typical);
  for (size_t i = 0; i < y.size(); ++i) {
    double squares = 0;
    for (size_t r = 0; r < errors.size(); ++r) {
      const double error = errors[r] * ToFloat(adapter.up[r * y.size() + i]);
      squares += error * error;
    }
    const double scale = adapter.scale.empty() ? 1 : std::abs(adapter.scale[i]);
    const double error = products[i].error + kBoundFactor * std::sqrt(squares) + 1e-6;
    products[i] = {y[i], static_cast<float>(scale * error)};
  }
}

std::vector<std::vector<Bounded>> BoundProducts(const LinearOp& op,
                                                const std::vector<int32_t>& adapters,
                                                const Matrix& input) {
  std::vector<std::vector<float>> normed;
  std::vector<std::vector<float>> xs;
  std::vector<std::vector<float>> squared_errors;
  std::vector<float> lengths;
  for (int row = 0; row < input.rows(); ++row) {
    const LinearAdapter* adapter = reference::FindAdapter(op.adapters, adapters[row]);
    std::vector<float>& x = xs.emplace_back(RowOf(input, row).begin(), RowOf(input, row).end());
    if (op.norm)
      reference::Normalize(adapter != nullptr && adapter->norm ? *adapter->norm : *op.norm, x);
    normed.push_back(x);
    for (float& error : squared_errors.emplace_back(InputErrors(op, x))) error *= error;
    std::transform(x.begin(), x.end(), x.begin(), reference::InputRounding(*op.weights, x));
    lengths.push_back(static_cast<float>(std::sqrt(Dot(x, x))));
  }
  std::vector<std::vector<Bounded>> products(input.rows());
  std::vector<float> w(input.width);
  std::vector<float> squares(input.width);
  for (int output = 0; output < op.weights->outputs; ++output) {
    Dequantize(*op.weights, output, w);
    std::transform(w.begin(), w.end(), squares.begin(), [](float value) { return value * value; });
    const float weight_rms = Rms(w);
    for (int row = 0; row < input.rows(); ++row) {
      const double value = Dot(xs[row], w) + (op.bias.empty() ? 0 : op.bias[output]);
      const double rounding =
          Dot(squared_errors[row], squares) + SquaredZeroError(*op.weights, output, xs[row]);
      const double fp32_error = 1e-4 * lengths[row] * weight_rms;
      products[row].push_back(
          {static_cast<float>(value),
           static_cast<float>(kBoundFactor * std::sqrt(rounding) + fp32_error)});
    }
  }
  for (int row = 0; row < input.rows(); ++row) {
    const LinearAdapter* adapter = reference::FindAdapter(op.adapters, adapters[row]);
    if (adapter != nullptr) BoundAdapter(*adapter, normed[row], products[row]);
  }
  return products;
}

float ActivationError(Bounded gate, Bounded up) {
  // No activation is steeper than 1.13 or above max(x, 0) + 0.3 in size. A GPU's fast tanh is
  // within 0.001.
  const float gate_error = 1.13f * gate.error + 0.0005f * std::abs(gate.value);
  return gate_error * (std::abs(up.value) + up.error) +
         (std::max(gate.value, 0.0f) + 0.3f) * up.error;
}

}  // namespace

Matrix Matrix::Pick(const std::vector<int32_t>& rows) const {
  Matrix picked{width};
  for (const int32_t row : rows) picked.Append(Slice(row, 1));
  return picked;
}

Matrix Matrix::Slice(int first_row, int num_rows) const {
  const auto first = values.begin() + std::ptrdiff_t{first_row} * width;
  return {width, {first, first + std::ptrdiff_t{num_rows} * width}};
}

void Matrix::Append(const Matrix& below) {
  width = below.width;
  values.insert(values.end(), below.values.begin(), below.values.end());
}

testing::AssertionResult Near(const Matrix& actual, const Matrix& expected,
                              const Matrix& tolerance) {
  const auto excess = [&](size_t i) {
    const double error = std::abs(double{actual.values[i]} - expected.values[i]);
    return error == 0 ? 0 : error / tolerance.values[i];
  };
  return Compare(actual, expected, excess, "tolerances");
}

testing::AssertionResult SameBits(const Matrix& actual, const Matrix& expected) {
  const auto excess = [&](size_t i) {
    const int64_t steps = int64_t{std::bit_cast<int32_t>(actual.values[i])} -
                          std::bit_cast<int32_t>(expected.values[i]);
    return steps == 0 ? 0 : std::max(1.001, std::abs(static_cast<double>(steps)));
  };
  return Compare(actual, expected, excess, "FP32 steps; the bits must be equal");
}

double RelativeError(const Matrix& actual, const Matrix& expected) {
  std::vector<float> errors = actual.values;
  for (size_t i = 0; i < errors.size(); ++i) errors[i] -= expected.values.at(i);
  return Rms(errors) / Rms(expected.values);
}

Matrix AsMatrix(const std::vector<SampleResult>& results, int top_logprobs) {
  Matrix matrix{3 + 2 * top_logprobs};
  for (const SampleResult& result : results) {
    matrix.values.push_back(result.finite ? 1 : 0);
    for (int i = -1; i < top_logprobs; ++i) {
      const TokenLogprob& entry = i < 0 ? result.chosen : result.top[i];
      matrix.values.insert(matrix.values.end(), {static_cast<float>(entry.token), entry.logprob});
    }
  }
  return matrix;
}

Matrix LinearTolerance(const LinearOp& op, const std::vector<int32_t>& adapters,
                       const Matrix& input, const Matrix& output) {
  const std::vector<std::vector<Bounded>> products = BoundProducts(op, adapters, input);
  const auto* activation = std::get_if<ToActivation>(&op.output);
  Matrix tolerance{output.width};
  for (int row = 0; row < output.rows(); ++row) {
    for (int column = 0; column < output.width; ++column) {
      const Bounded y = products[row][column];
      const float size = std::abs(output.at(row, column));
      if (activation == nullptr) {
        tolerance.values.push_back(y.error + 1e-6f * (size + std::abs(y.value)));
        continue;
      }
      const Bounded up = activation->gated ? products[row][output.width + column] : Bounded{1, 0};
      tolerance.values.push_back(ActivationError(y, up) + 2 * kBf16Error * size);
    }
  }
  return tolerance;
}

testing::AssertionResult AttentionNear(const LinearOp& qkv, float score_deviation,
                                       const Matrix& actual, const Matrix& output) {
  // The typical error of a query, key or value, as a share of its size. Once a product differs at
  // all, its rounding to BF16 differs too.
  float noise = qkv.norm || !qkv.adapters.empty() ? 2 * kBf16Noise : kBf16Noise;
  const bool grouped = std::holds_alternative<GroupedWeights>(qkv.weights->data);
  if (grouped) noise = 4 * kBf16Noise;
  // One input in 50 moves by an FP8 step of 9% if the norm's output was rounded first.
  if (std::holds_alternative<Fp8Weights>(qkv.weights->data)) noise = qkv.norm ? 0.014f : 2 * noise;
  // For INT8 it is one in 15, by 3% of the typical size.
  if (std::holds_alternative<Int8Weights>(qkv.weights->data) && qkv.norm) noise = 0.009f;
  // The errors of the keys add up as their values do, so the output's size is the right unit at any
  // length.
  const float typical = noise * std::sqrt(1 + 2 * score_deviation * score_deviation);
  // One element's error is a product of several random sizes, with a long tail. It is longest for
  // grouped weights, whose zero points make a few rows' queries and keys far larger than the rest.
  // With FP8 KV, a rare key or value on a boundary moves by a whole step.
  const bool fp8_kv = std::get<ToAttention>(qkv.output).fp8_kv.has_value();
  const float share = typical * (fp8_kv ? 100 : grouped ? 30 : 15);
  const int head_dim = std::get<ToAttention>(qkv.output).heads.head_dim;
  Matrix tolerance{output.width};
  for (int row = 0; row < output.rows(); ++row) {
    const std::span<const float> values = RowOf(output, row);
    const float row_size = Rms(values);
    for (int first = 0; first < output.width; first += head_dim) {
      const std::span<const float> head = values.subspan(first, head_dim);
      const float size = std::max(row_size, Rms(head));
      for (const float value : head) {
        tolerance.values.push_back(share * size + 2 * kBf16Error * std::abs(value));
      }
    }
  }
  testing::AssertionResult near = Near(actual, output, tolerance);
  if (!near) return near;
  const double error = RelativeError(actual, output);
  if (error <= 1.5 * typical) return near;
  return testing::AssertionFailure() << absl::StrFormat(
             "no element is far off, but the relative error is %.2g, where %.2g is typical", error,
             typical);
}

}  // namespace parley
