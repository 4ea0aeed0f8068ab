#include "worker/model/random_source.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "kernels/sampling.h"
#include "worker/checkpoint/parallel.h"
#include "worker/checkpoint/simd.h"
#include "worker/checkpoint/weight_storage.h"

namespace parley {
namespace {

using Variant = RandomKind::Variant;

constexpr int kOutputsPerTask = 64;
constexpr int kTableGroupSize = 64;
constexpr int kFp8BlockSize = 128;
constexpr float kLargestInput = 16;

// The sum of a hash's four bytes is nearly normal.
PARLEY_SIMD_CLONES void FillNormal(uint32_t seed, float deviation, std::span<float> values) {
  constexpr int kMeanSum = 510;
  constexpr float kSumDeviation = 147.8f;
  const float scale = deviation / kSumDeviation;
  for (int i = 0; i < static_cast<int>(values.size()); ++i) {
    uint32_t bits = (static_cast<uint32_t>(i) ^ seed) * 0x9E3779B1;
    bits = (bits ^ bits >> 15) * 0x85EBCA77 + seed;
    bits = (bits ^ bits >> 13) * 0xC2B2AE3D;
    bits ^= bits >> 16;
    const uint32_t pairs = (bits & 0x00FF00FF) + (bits >> 8 & 0x00FF00FF);
    values[i] =
        static_cast<float>(static_cast<int>((pairs & 0xFFFF) + (pairs >> 16)) - kMeanSum) * scale;
  }
}

void ShuffleInputs(Weights& weights) {
  std::vector<int32_t>& order = std::get<GroupedWeights>(weights.data).input_order;
  order.resize(weights.inputs);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(weights.inputs));
}

void UseTable(Weights& weights) {
  auto& grouped = std::get<GroupedWeights>(weights.data);
  grouped.code = GroupedWeights::Code::kTable4;
  grouped.zeros.clear();
  grouped.table.resize(16);
  std::iota(grouped.table.begin(), grouped.table.end(), -7.5f);
}

void UseFp8Blocks(Weights& weights) {
  const Fp8Weights rows = std::get<Fp8Weights>(std::move(weights.data));
  GroupedWeights& blocks = MakeGrouped(weights, kFp8BlockSize, GroupedWeights::Code::kFp8);
  std::memcpy(blocks.codes.data(), rows.values.data(), blocks.codes.size());
  const size_t in_row = blocks.scales.size() / rows.scales.size();
  for (size_t i = 0; i < blocks.scales.size(); ++i) blocks.scales[i] = rows.scales[i / in_row];
}

void Convert(RandomKind kind, Weights& weights) {
  if (kind.variant == Variant::kActOrder) ShuffleInputs(weights);
  if (kind.variant == Variant::kTable) UseTable(weights);
  if (kind.variant == Variant::kFp8Blocks) UseFp8Blocks(weights);
  if (!kind.static_input_scales) return;
  if (auto* fp8 = std::get_if<Fp8Weights>(&weights.data)) {
    fp8->input_scale = kLargestInput / kFp8Max;
  } else if (auto* int8 = std::get_if<Int8Weights>(&weights.data)) {
    int8->input_scale = kLargestInput / 127;
  }
}

class RandomSource final : public WeightSource {
 public:
  explicit RandomSource(RandomKind kind) : kind_(kind) {}

  bool Has(const std::string& /*module*/) const override { return true; }

  bool HasOwnHead(const Module& /*head*/, const Module& /*table*/) override { return false; }

  absl::StatusOr<std::vector<float>> Gain(const std::string& /*module*/, int size) override {
    return std::vector<float>(size, 1);
  }

  absl::StatusOr<std::vector<float>> Bias(const std::string& /*module*/, int size,
                                          bool expected) override {
    std::vector<float> bias(expected ? size : 0);
    FillNormal(size, 0.02f, bias);
    return bias;
  }

  absl::StatusOr<std::shared_ptr<const Weights>> Matrix(std::span<const Module> parts,
                                                        Use use) override {
    std::shared_ptr<Weights> weights = recycler_.Next(parts, use);
    const auto* dense = std::get_if<DenseWeights>(&weights->data);
    if (dense == nullptr || !dense->values.empty()) return weights;  // An earlier layer's values.

    const RandomKind kind = use == Use::kLayer ? kind_ : RandomKind();
    PrepareTarget(kind.target, *weights);
    if (kind.variant == Variant::kTable) MakeGrouped(*weights, kTableGroupSize);
    // Layers share their values, but for routers: each layer must spread tokens in its own way.
    uint64_t seed = 0;
    for (const char letter : use == Use::kEdge ? parts[0].name : NameInLayer(parts[0]))
      seed = MixBits(seed + letter);
    const float deviation = 1 / std::sqrt(static_cast<float>(weights->inputs));
    ForEachRange(weights->outputs, kOutputsPerTask, [&](int64_t begin, int64_t end) {
      std::vector<float> values(weights->inputs);
      for (int64_t output = begin; output < end; ++output) {
        FillNormal(static_cast<uint32_t>(MixBits(seed + output)), deviation, values);
        StoreOutput(values, static_cast<int>(output), *weights);
      }
    });
    Convert(kind, *weights);
    return weights;
  }

  absl::StatusOr<std::optional<KvScales>> StoredKvScales(const std::string& /*attention*/,
                                                         int kv_heads) override {
    const std::vector<float> scales(kv_heads, kLargestInput / kFp8Max);
    return KvScales{scales, scales};
  }

  absl::Status Finish(Digest& fingerprint) override {
    fingerprint.Add(format());
    return absl::OkStatus();
  }

  std::string format() const override { return "random"; }

 private:
  const RandomKind kind_;
  WeightRecycler recycler_;
};

}  // namespace

RandomKind ReadRandomKind(const Settings& declared) {
  const std::string method = declared["quant_method"].Text();
  const bool is_static = declared["activation_scheme"].Text("dynamic") == "static";
  if (method == "gptq" || method == "awq") {
    const bool act_order = declared["desc_act"].Flag(false);
    return {TargetKind::kInt4, act_order ? Variant::kActOrder : Variant::kNone};
  }
  if (method == "fp8") {
    const bool blocks = declared["weight_block_size"].present();
    return {TargetKind::kFp8, blocks ? Variant::kFp8Blocks : Variant::kNone, is_static};
  }
  if (method == "smoothquant") return {TargetKind::kInt8, Variant::kNone, is_static};
  if (method == "bitsandbytes") {
    if (declared["load_in_4bit"].Flag(false)) return {TargetKind::kInt4, Variant::kTable};
    return {TargetKind::kLlmInt8};
  }
  declared["quant_method"].Refuse("with random weights, name the kind with --quantization");
  return {};
}

std::unique_ptr<WeightSource> MakeRandomSource(RandomKind kind) {
  return std::make_unique<RandomSource>(kind);
}

}  // namespace parley
