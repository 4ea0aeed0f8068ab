#include "worker/model/layout_check.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/dequantize.h"
#include "kernels/sampling.h"

namespace parley {
namespace {

// Real sound layers measure up to about 1.1 and mostly over 4 against these.
constexpr double kLargestMisfitRatio = 1.25;
constexpr double kClearAlignment = 2.5;

constexpr int kRectangles = 4096;
constexpr int kFewestScales = 1024;  // Fewer could fit another layout by chance.
constexpr int kFewestGroups = 3;
constexpr int kNeurons = 64;
constexpr int kMostChannels = 2048;

// The outputs of a product that a file may hold as one tensor.
struct Part {
  const char* name;
  const Weights* weights;
  int first = 0;
  int count = 0;
  int head_dim = 0;  // If its outputs are heads.
};

// A trained scale is about the product of a factor for its output and one for its group. This is
// how far the corners of random rectangles are from that, in octaves. `place` gives where an entry
// of the row-major [outputs, groups] array is. The rectangles have any height, or join two
// neighbouring runs of the one given. NaN if most have two corners alike: copies, as in blocks or
// repeated heads, are no evidence.
template <typename Place>
double Misfit(std::span<const float> scales, int64_t groups, Place place, int64_t height = 0) {
  constexpr double kOctave = 1 << 23;  // A float's bits are nearly its logarithm.
  const int64_t outputs = std::ssize(scales) / groups;
  const auto level = [&](int64_t output, int64_t group) {
    return std::bit_cast<int32_t>(std::abs(scales[place(output * groups + group)])) / kOctave;
  };
  double sum = 0;
  int count = 0;
  for (int i = 0; i < kRectangles; ++i) {
    const auto pick = [&](int corner, int64_t limit) {
      return static_cast<int64_t>((MixBits(4 * i + corner + 1) >> 32) * limit >> 32);
    };
    const int64_t a = pick(0, outputs);
    const int64_t b =
        height > 0 ? ((a / height ^ 1) * height + a % height) % outputs : pick(1, outputs);
    const int64_t c = pick(2, groups);
    const int64_t d = pick(3, groups);
    const double upper = level(a, c) - level(a, d);
    const double lower = level(b, c) - level(b, d);
    if (upper == 0 || lower == 0) continue;
    sum += std::min(1.0, std::abs(upper - lower));  // A few dead groups must not outweigh the rest.
    ++count;
  }
  return count > kRectangles / 2 ? sum / count : NAN;
}

std::string FindTransposedScales(const Part& part) {
  const auto* grouped = std::get_if<GroupedWeights>(&part.weights->data);
  if (grouped == nullptr) return "";
  const int64_t outputs = part.count;
  const int64_t groups = CeilDiv(part.weights->inputs, grouped->group_size);
  if (std::min(outputs, groups) < kFewestGroups || outputs * groups < kFewestScales) return "";
  const auto scales = std::span(grouped->scales).subspan(part.first * groups, outputs * groups);
  // Blocks have far fewer scales than they seem to.
  if (std::ranges::equal(scales.first(groups), scales.subspan(groups, groups))) return "";
  const auto as_read = [](int64_t i) { return i; };
  const double own = Misfit(scales, groups, as_read);
  // Formats store them one way round or the other, so the mistake has two forms. Undoing the second
  // also suits sound weights in which a run of rows, such as a head, favours some groups. Rows that
  // are near each other then fit as they are, unless the run is too short to tell.
  const double first =
      own / Misfit(scales, groups, [&](int64_t i) { return i % groups * outputs + i / groups; });
  const double second =
      std::min(own, Misfit(scales, groups, as_read, /*height=*/groups)) /
      Misfit(scales, groups, [&](int64_t i) { return i % outputs * groups + i / outputs; });
  const bool short_heads = part.head_dim > 0 && part.head_dim < 4 * groups;
  const double ratio = short_heads ? first : std::fmax(first, second);
  if (!(ratio > kLargestMisfitRatio)) return "";
  return absl::StrFormat(
      "the scales of the %s product look transposed: they stray %.2f times as far from a pattern "
      "of rows and columns as they would the other way round",
      part.name, ratio);
}

struct WordOrder {
  const char* name;
  std::array<int, 8> places;

  int operator()(int index) const { return index / 8 * 8 + places[index % 8]; }
};

constexpr WordOrder kOrders[] = {{"", {0, 1, 2, 3, 4, 5, 6, 7}},
                                 {"swapped in pairs", {1, 0, 3, 2, 5, 4, 7, 6}},
                                 {"reversed", {7, 6, 5, 4, 3, 2, 1, 0}},
                                 {"big-endian", {6, 7, 4, 5, 2, 3, 0, 1}},
                                 {"big-endian", {3, 2, 1, 0, 7, 6, 5, 4}},
                                 {"interleaved, as AWQ's are", {0, 2, 4, 6, 1, 3, 5, 7}},
                                 {"interleaved, as AWQ's are", {0, 4, 1, 5, 2, 6, 3, 7}}};

// [kNeurons, channels]: what the MLP's first neurons read from the residual stream, or write to it.
// Each channel is brought to one size, since a few are huge, and smoothing rescales them all.
using Directions = std::vector<std::vector<float>>;

Directions ReadDirections(const Part& part, int channels, bool neurons_are_outputs) {
  const Weights& weights = *part.weights;
  const auto& grouped = std::get<GroupedWeights>(weights.data);
  std::vector<int> columns(weights.inputs);
  std::iota(columns.begin(), columns.end(), 0);
  for (int i = 0; i < std::ssize(grouped.input_order); ++i) columns[grouped.input_order[i]] = i;
  Directions directions(kNeurons, std::vector<float>(channels));
  for (int channel = 0; channel < channels; ++channel) {
    float size = 0;
    for (int neuron = 0; neuron < kNeurons; ++neuron) {
      const int output = part.first + (neurons_are_outputs ? neuron : channel);
      const int input = neurons_are_outputs ? channel : neuron;
      directions[neuron][channel] = GroupedWeight(grouped, weights.inputs, output, columns[input]);
      size += std::abs(directions[neuron][channel]);
    }
    for (std::vector<float>& direction : directions) direction[channel] /= size > 0 ? size : 1;
  }
  return directions;
}

// A trained neuron writes along what it reads, or against it. This is how much more it does so than
// it does for a stranger's: about 1 where the two are out of step.
double Alignment(const Directions& reads, const Directions& writes, const WordOrder& neurons,
                 const WordOrder& channels) {
  const auto overlap = [&](int reader, int writer) {
    float sum = 0;
    for (int i = 0; i < std::ssize(reads[reader]); ++i) {
      sum += reads[reader][channels(i)] * writes[writer][i];
    }
    return std::abs(sum);
  };
  double own = 0;
  double strangers = 0;
  for (int neuron = 0; neuron < kNeurons; ++neuron) {
    own += overlap(neuron, neurons(neuron));
    strangers += overlap(neuron, (neuron + kNeurons / 2 + 3) % kNeurons);
  }
  return strangers > 0 ? own / strangers : 1;
}

std::string FindScrambledCodes(const Part& up, const Part& down) {
  const int channels = std::min(up.weights->inputs, kMostChannels);
  if (!std::holds_alternative<GroupedWeights>(up.weights->data) ||
      !std::holds_alternative<GroupedWeights>(down.weights->data) ||
      std::min(up.count, channels) < kNeurons) {
    return "";
  }
  const Directions reads = ReadDirections(up, channels, /*neurons_are_outputs=*/true);
  const Directions writes = ReadDirections(down, channels, /*neurons_are_outputs=*/false);
  const WordOrder& plain = kOrders[0];
  const double own = Alignment(reads, writes, plain, plain);
  if (own >= kClearAlignment) return "";
  const WordOrder* likeliest = &plain;
  double best = own;
  for (const WordOrder& order : std::span(kOrders).subspan(1)) {
    // The mistake is in both products, or in one.
    const double other =
        std::max({Alignment(reads, writes, order, order), Alignment(reads, writes, order, plain),
                  Alignment(reads, writes, plain, order)});
    if (other <= best) continue;
    likeliest = &order;
    best = other;
  }
  if (best < std::max(kClearAlignment, 2 * own)) return "";
  return absl::StrFormat(
      "the MLP's packed codes look %s: with that undone, its two products line up %.1f times as "
      "well as by chance, and now %.1f times",
      likeliest->name, best, own);
}

Part Whole(const char* name, const Weights& weights) {
  return {name, &weights, 0, weights.outputs};
}

// Ends with the MLP's `up` and `down`. Of a mixture, the first expert stands for all.
std::vector<Part> ListParts(std::span<const Op> layer) {
  std::vector<Part> parts;
  const auto add_mlp_input = [&](const Weights& weights, bool gated) {
    parts.push_back(Whole("MLP's first", weights));
    const int half = weights.outputs / 2;
    if (gated)
      parts.insert(parts.end(), {{"gate", &weights, 0, half}, {"up", &weights, half, half}});
  };
  bool in_mlp = false;
  for (const Op& op : layer) {
    if (const auto* experts = std::get_if<ExpertsOp>(&op)) {
      const auto held = [](const auto& weights) { return weights != nullptr; };
      add_mlp_input(**std::ranges::find_if(experts->gate_up, held), /*gated=*/true);
      parts.push_back(Whole("down", **std::ranges::find_if(experts->down, held)));
    }
    const auto* linear = std::get_if<LinearOp>(&op);
    if (linear == nullptr) continue;
    const Weights& weights = *linear->weights;
    if (const auto* attention = std::get_if<ToAttention>(&linear->output)) {
      const int head_dim = attention->heads.head_dim;
      const int keys = attention->heads.kv_heads * head_dim;
      const int queries = weights.outputs - 2 * keys;
      parts.insert(parts.end(), {{"QKV", &weights, 0, weights.outputs, head_dim},
                                 {"query", &weights, 0, queries, head_dim},
                                 {"key", &weights, queries, keys, head_dim},
                                 {"value", &weights, queries + keys, keys, head_dim}});
    } else if (const auto* activation = std::get_if<ToActivation>(&linear->output)) {
      add_mlp_input(weights, activation->gated);
      in_mlp = true;
    } else {
      parts.push_back(Whole(in_mlp ? "down" : "attention's output", weights));
    }
  }
  return parts;
}

}  // namespace

std::string FindScrambledLayout(std::span<const Op> layer) {
  const std::vector<Part> parts = ListParts(layer);
  for (const Part& part : parts) {
    if (std::string found = FindTransposedScales(part); !found.empty()) return found;
  }
  return FindScrambledCodes(parts[parts.size() - 2], parts.back());
}

}  // namespace parley
