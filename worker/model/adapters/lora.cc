#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/status.h"
#include "kernels/dequantize.h"
#include "worker/checkpoint/parallel.h"
#include "worker/model/adapters/lora_config.h"
#include "worker/model/adapters/reader.h"

namespace parley {
namespace {

constexpr int kOutputsPerTask = 16;

// One module of a fused product.
struct Part {
  std::string Tensor(const char* suffix) const { return kPeftPrefix + module.name + suffix; }

  const LinearOp& op;
  const Module& module;
  int first_output = 0;
};

struct LowRank {
  int rank = 0;
  std::vector<float> a;  // [rank, inputs]
  std::vector<float> b;  // [outputs, rank], with the factor in it
};

void AddScaled(float factor, const float* values, std::span<float> sum) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * values[i];
}

// Of each of the part's rows of W + B * A.
std::vector<float> RowNorms(const Part& part, const LowRank& update) {
  const size_t inputs = part.module.inputs;
  std::vector<float> norms(part.module.outputs);
  ForEachRange(part.module.outputs, kOutputsPerTask, [&](int64_t begin, int64_t end) {
    std::vector<float> row(inputs);
    for (int64_t output = begin; output < end; ++output) {
      Dequantize(*part.op.weights, static_cast<int>(part.first_output + output), row);
      for (int r = 0; r < update.rank; ++r) {
        AddScaled(update.b[output * update.rank + r], &update.a[r * inputs], row);
      }
      norms[output] = std::sqrt(std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0f));
    }
  });
  return norms;
}

// The part's own stretch of one of the adapter's vectors, which is made on first use.
std::span<float> StretchOf(const Part& part, std::vector<float>& values, float neutral) {
  values.resize(part.op.weights->outputs, neutral);
  return std::span(values).subspan(part.first_output, part.module.outputs);
}

void Stack(const Part& part, const LowRank& update, LinearAdapter& adapted) {
  const size_t outputs = part.op.weights->outputs;
  for (const float value : update.a) adapted.down.push_back(ToBf16(value));
  adapted.up.resize((adapted.rank + update.rank) * outputs, ToBf16(0.0f));
  for (int r = 0; r < update.rank; ++r, ++adapted.rank) {
    Bf16* row = &adapted.up[adapted.rank * outputs + part.first_output];
    for (size_t i = 0; i < part.module.outputs; ++i) row[i] = ToBf16(update.b[i * update.rank + r]);
  }
}

// DoRA scales the product but not its bias, and LinearAdapter scales both.
absl::Status ReadMagnitudes(const Part& part, const LowRank& update, TensorSet& tensors,
                            LinearAdapter& adapted) {
  const std::string name = part.Tensor(".lora_magnitude_vector");
  ASSIGN_OR_RETURN(const std::vector<float> magnitudes,
                   tensors.TakeFloats(name, {part.module.outputs}));
  const std::vector<float> norms = RowNorms(part, update);
  const std::span<float> scale = StretchOf(part, adapted.scale, 1);
  for (size_t i = 0; i < scale.size(); ++i) {
    scale[i] = magnitudes[i] / norms[i];
    bool finite = std::isfinite(scale[i]);
    if (!part.op.bias.empty()) {
      const float base = part.op.bias[part.first_output + i];
      float& extra = StretchOf(part, adapted.bias, 0)[i];
      extra = (base + extra) / scale[i] - base;
      finite = finite && std::isfinite(extra);
    }
    if (!finite) {
      return InvalidArgument("tensor %s gives output %d the magnitude %g, over a norm of %g", name,
                             i, magnitudes[i], norms[i]);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadTrainedBias(const Part& part, bool targeted, TensorSet& tensors,
                             LinearAdapter& adapted) {
  const std::string name = part.Tensor(targeted ? ".base_layer.bias" : ".bias");
  if (part.op.bias.empty() || tensors.Find(name) == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<float> bias, tensors.TakeFloats(name, {part.module.outputs}));
  const std::span<float> extra = StretchOf(part, adapted.bias, 0);
  AddScaled(1, bias.data(), extra);
  AddScaled(-1, &part.op.bias[part.first_output], extra);
  return absl::OkStatus();
}

// PEFT saves a copy of an output head that it adapts, whether or not that was changed.
absl::Status CheckSavedHead(const Part& part, TensorSet& tensors) {
  const std::string name = part.Tensor(".base_layer.weight");
  if (tensors.Find(name) == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Tensor* saved,
                   tensors.Take(name, std::nullopt, {part.module.outputs, part.module.inputs}));
  const auto same = [](float a, float b) { return ToFloat(ToBf16(a)) == b; };
  std::vector<float> theirs(part.module.inputs);
  std::vector<float> ours(part.module.inputs);
  for (int output = 0; output < part.module.outputs; ++output) {
    Dequantize(*part.op.weights, output, ours);
    if (!ToFloats(*saved, output * std::ssize(theirs), theirs) ||
        !std::equal(theirs.begin(), theirs.end(), ours.begin(), same)) {
      return InvalidArgument(
          "tensor %s differs from the model's in row %d, and an adapter cannot replace the head",
          name, output);
    }
  }
  return absl::OkStatus();
}

class Lora final : public AdapterReader {
 public:
  explicit Lora(LoraConfig config) : config_(std::move(config)) {}

  std::string Kind() const override {
    const char* method = config_.dora ? "DoRA" : config_.rank_stabilized ? "rsLoRA" : "LoRA";
    return absl::StrFormat("%s, from PEFT", method);
  }

  bool ReadsWeights(const TensorSet& tensors) const override {
    return config_.dora || NeedsWhole(LinearSite::Role::kHead, tensors);
  }

  bool NeedsWhole(LinearSite::Role role, const TensorSet& tensors) const override {
    if (role != LinearSite::Role::kHead) return config_.dora;
    const auto has = [&](const char* name) {
      return tensors.Find(std::string(kPeftPrefix) + name) != nullptr;
    };
    return has("lm_head.base_layer.weight") || has("lm_head.lora_magnitude_vector");
  }

  absl::StatusOr<LinearAdapter> ReadLinear(const LinearSite& site, TensorSet& tensors) override {
    LinearAdapter adapted;
    int first_output = 0;
    for (const Module& module : site.parts) {
      const Part part = {site.op, module, first_output};
      first_output += module.outputs;
      const bool targeted = config_.Targets(module.name, site.layer);
      if (config_.trained_biases) {
        RETURN_IF_ERROR(ReadTrainedBias(part, targeted, tensors, adapted));
      }
      if (!targeted) continue;
      RETURN_IF_ERROR(ReadPart(part, tensors, adapted));
      if (site.role == LinearSite::Role::kHead) RETURN_IF_ERROR(CheckSavedHead(part, tensors));
    }
    if (adapted.rank > kMaxAdapterRank) {
      return InvalidArgument(
          "%s to %s run as one product, and their ranks add up to %d; the limit is %d",
          site.parts.front().name, site.parts.back().name, adapted.rank, kMaxAdapterRank);
    }
    const std::string norm_bias = kPeftPrefix + site.norm + ".bias";
    if (config_.trained_biases && site.op.norm && !site.op.norm->bias.empty() &&
        tensors.Find(norm_bias) != nullptr) {
      ASSIGN_OR_RETURN(adapted.norm.emplace(*site.op.norm).bias,
                       tensors.TakeFloats(norm_bias, {site.op.weights->inputs}));
    }
    return adapted;
  }

 private:
  absl::Status ReadPart(const Part& part, TensorSet& tensors, LinearAdapter& adapted) const {
    const Module& module = part.module;
    LowRank update = {.rank = config_.Rank(module.name)};
    ASSIGN_OR_RETURN(
        update.a, tensors.TakeFloats(part.Tensor(".lora_A.weight"), {update.rank, module.inputs}));
    ASSIGN_OR_RETURN(
        update.b, tensors.TakeFloats(part.Tensor(".lora_B.weight"), {module.outputs, update.rank}));
    const auto factor = static_cast<float>(config_.Factor(module.name));
    for (float& value : update.b) value *= factor;
    Stack(part, update, adapted);
    if (config_.own_bias) {
      ASSIGN_OR_RETURN(const std::vector<float> bias,
                       tensors.TakeFloats(part.Tensor(".lora_B.bias"), {module.outputs}));
      AddScaled(factor, bias.data(), StretchOf(part, adapted.bias, 0));
    }
    return config_.dora ? ReadMagnitudes(part, update, tensors, adapted) : absl::OkStatus();
  }

  const LoraConfig config_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<AdapterReader>> OpenLora(const PeftConfig& peft) {
  ASSIGN_OR_RETURN(LoraConfig config, LoraConfig::Read(peft));
  return std::make_unique<Lora>(std::move(config));
}

}  // namespace parley
