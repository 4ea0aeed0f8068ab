#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "common/status.h"
#include "worker/model/adapters/prefix.h"
#include "worker/model/adapters/reader.h"

// LLaMA-Adapter v1 and v2. The files have no config, so their tensors say who wrote them.
namespace parley {
namespace {

using Role = LinearSite::Role;

enum class QkvOrder {
  kStacked,        // [Q; K; V], as at run time.
  kAdjacentPairs,  // The same, but RoPE pairs output 2i of a head with 2i + 1.
  kInterleaved,    // Each KV head's queries, key and value lie together.
};

struct Maker {
  const char* name;
  // By LinearSite::Role: a layer's modules, and the gains of their norms.
  std::array<std::array<const char*, 2>, 4> linears;
  std::array<const char*, 4> gains;
  const char* final_gain;
  QkvOrder order;
  // litgpt stacked its QKV in December 2024, but still cuts the prefix out as if it had not. Its
  // adapters are trained that way, so they must run that way.
  bool cuts_prefix_interleaved = false;
};

constexpr Maker kLitLlama = {
    "lit-llama",
    {{{"attn.c_attn"}, {"attn.c_proj"}, {"mlp.c_fc1", "mlp.c_fc2"}, {"mlp.c_proj"}}},
    {"rms_1.scale", nullptr, "rms_2.scale"},
    "transformer.ln_f.scale",
    QkvOrder::kAdjacentPairs};
constexpr Maker kOldLitgpt = {
    "litgpt before December 2024",
    {{{"attn.attn"}, {"attn.proj"}, {"mlp.fc_1", "mlp.fc_2"}, {"mlp.proj"}}},
    {"norm_1.weight", nullptr, "norm_2.weight"},
    "transformer.ln_f.weight",
    QkvOrder::kInterleaved};
constexpr Maker kLitgpt = {"litgpt since December 2024",
                           {{{"attn.qkv"}, {"attn.proj"}, {"mlp.fc_1", "mlp.fc_2"}, {"mlp.proj"}}},
                           kOldLitgpt.gains,
                           kOldLitgpt.final_gain,
                           QkvOrder::kStacked,
                           /*cuts_prefix_interleaved=*/true};

constexpr char kPrompt[] = "attn.adapter_wte.weight";
constexpr char kGates[] = "attn.gating_factor";

std::string InLayer(int layer, std::string_view name) {
  return absl::StrFormat("transformer.h.%d.%s", layer, name);
}

// Where the maker keeps what is `output` at run time.
int MakersOutput(int output, const HeadShape& heads, QkvOrder order) {
  const auto [query_heads, kv_heads, size] = heads;
  const int head = output / size;
  const int i = output % size;
  if (order == QkvOrder::kAdjacentPairs && head < query_heads + kv_heads) {
    return head * size + 2 * (i % (size / 2)) + i / (size / 2);
  }
  if (order != QkvOrder::kInterleaved) return output;
  const int queries = query_heads / kv_heads;
  const int rest = head - query_heads;
  const int group = rest < 0 ? head / queries : rest % kv_heads;
  const int place = rest < 0 ? head % queries : queries + rest / kv_heads;
  return (group * (queries + 2) + place) * size + i;
}

class LlamaAdapter final : public AdapterReader {
 public:
  LlamaAdapter(const ModelConfig& config, const Maker& maker, int version, int first_layer)
      : config_(config), maker_(maker), version_(version), first_layer_(first_layer) {}

  std::string Kind() const override {
    return absl::StrFormat("LLaMA-Adapter v%d, from %s", version_, maker_.name);
  }

  bool NeedsWhole(Role role, const TensorSet& /*tensors*/) const override {
    return role == Role::kQkv && maker_.cuts_prefix_interleaved;
  }

  absl::StatusOr<LinearAdapter> ReadLinear(const LinearSite& site, TensorSet& tensors) override {
    LinearAdapter adapted;
    if (version_ == 1) return adapted;
    ASSIGN_OR_RETURN(adapted.scale, ReadOutputs(site, ".adapter_scale", tensors));
    ASSIGN_OR_RETURN(adapted.bias, ReadOutputs(site, ".adapter_bias", tensors));
    adapted.norm = site.op.norm;
    if (adapted.norm) {
      const std::string name = site.role == Role::kHead
                                   ? maker_.final_gain
                                   : InLayer(site.layer, maker_.gains[static_cast<int>(site.role)]);
      ASSIGN_OR_RETURN(adapted.norm->gain, tensors.TakeFloats(name, {config_.hidden_size}));
    }
    return adapted;
  }

  absl::StatusOr<AttentionAdapter> ReadPrefix(const LinearSite& qkv, const LinearAdapter& adapted,
                                              TensorSet& tensors) override {
    if (qkv.layer < first_layer_) return AttentionAdapter();
    const std::string prompt_name = InLayer(qkv.layer, kPrompt);
    ASSIGN_OR_RETURN(const Tensor* stored, tensors.Take(prompt_name));
    if (stored->shape.size() != 2 || stored->size() == 0 || stored->shape[0] > kMaxPrefixTokens) {
      return InvalidArgument("tensor %s is %s; it must be [1 to %d, %d]", prompt_name,
                             ShapeText(stored->shape), kMaxPrefixTokens, config_.hidden_size);
    }
    ASSIGN_OR_RETURN(const std::vector<float> prompt,
                     tensors.TakeFloats(prompt_name, {stored->shape[0], config_.hidden_size}));

    // The first files have one gate for all heads.
    const std::string gates_name = InLayer(qkv.layer, kGates);
    const int heads = config_.heads.query_heads;
    ASSIGN_OR_RETURN(std::vector<float> gates,
                     tensors.TakeFloats(gates_name, {tensors.SizeOf(gates_name) == 1 ? 1 : heads}));
    gates.resize(heads, gates.front());
    return ProjectPrefix(prompt, qkv.op, adapted,
                         maker_.cuts_prefix_interleaved ? PrefixOutputs::Interleaved(config_.heads)
                                                        : PrefixOutputs::Stacked(config_.heads),
                         std::move(gates));
  }

 private:
  // One value for each output of the product, in the order of run time.
  absl::StatusOr<std::vector<float>> ReadOutputs(const LinearSite& site, const char* suffix,
                                                 TensorSet& tensors) const {
    const int outputs = site.op.weights->outputs;
    if (site.role == Role::kHead) {
      return tensors.TakeFloats(std::string("lm_head") + suffix, {outputs});
    }
    const auto& modules = maker_.linears[static_cast<int>(site.role)];
    const int count = modules[1] == nullptr ? 1 : 2;
    std::vector<float> stored;
    for (int i = 0; i < count; ++i) {
      ASSIGN_OR_RETURN(
          const std::vector<float> part,
          tensors.TakeFloats(InLayer(site.layer, modules[i]) + suffix, {outputs / count}));
      stored.insert(stored.end(), part.begin(), part.end());
    }
    if (site.role != Role::kQkv) return stored;
    std::vector<float> values(outputs);
    for (int i = 0; i < outputs; ++i) {
      values[i] = stored[MakersOutput(i, config_.heads, maker_.order)];
    }
    return values;
  }

  const ModelConfig& config_;
  const Maker& maker_;
  const int version_;
  const int first_layer_;
};

// Null for a v1 file.
const Maker* MakerOfV2(std::span<const std::string> names) {
  for (const Maker* maker : {&kLitLlama, &kOldLitgpt, &kLitgpt}) {
    const std::string stem = absl::StrFormat(".%s.adapter_", maker->linears[0][0]);
    const auto is_its = [&](const std::string& name) { return absl::StrContains(name, stem); };
    if (std::any_of(names.begin(), names.end(), is_its)) return maker;
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<std::unique_ptr<AdapterReader>> OpenLlamaAdapter(const TensorSet& tensors,
                                                                const ModelConfig& config,
                                                                bool old_litgpt) {
  const int layers = static_cast<int>(config.layers.size());
  int first = 0;
  while (first < layers && tensors.Find(InLayer(first, kPrompt)) == nullptr &&
         tensors.Find(InLayer(first, kGates)) == nullptr) {
    ++first;
  }
  if (first == layers) {
    return InvalidArgument(
        "it is neither PEFT's, whose tensors start with %s, nor a LLaMA-Adapter for this model, "
        "which would have %s",
        kPeftPrefix, InLayer(layers - 1, kPrompt));
  }
  if (config.layers[0].rope == nullptr) {
    return InvalidArgument("LLaMA-Adapter is not supported on %s models", config.family);
  }
  if (const Maker* maker = MakerOfV2(tensors.Untaken())) {
    if (old_litgpt && maker != &kOldLitgpt) {
      return InvalidArgument("old-litgpt: does not apply, since it is from %s", maker->name);
    }
    return std::make_unique<LlamaAdapter>(config, *maker, 2, first);
  }
  // Only litgpt's gates are [1, 1, heads, 1].
  const Tensor* gates = tensors.Find(InLayer(first, kGates));
  const bool from_litgpt = gates != nullptr && gates->shape.size() == 4 && gates->shape[2] > 1;
  const Maker& maker = old_litgpt ? kOldLitgpt : from_litgpt ? kLitgpt : kLitLlama;
  return std::make_unique<LlamaAdapter>(config, maker, 1, first);
}

}  // namespace parley
