#include "worker/model/adapters/adapter_set.h"

#include <algorithm>

#include "common/status.h"
#include "worker/checkpoint/weight_files.h"
#include "worker/model/partial_rotary.h"

namespace parley {
namespace {

using Role = LinearSite::Role;

absl::Status Blame(const absl::Status& status, const AdapterOption& option) {
  return WithContext(status, absl::StrFormat("adapter \"%s\" (%s)", option.name, option.path));
}

LinearSite LayerSite(const LinearOp& op, Role role, int layer, const ModelConfig& config) {
  const ModuleNames& names = *config.names;
  const auto full = [&](std::string_view name) {
    return absl::StrFormat("%s%s.%d.%s", names.base, names.layers, layer, name);
  };
  const std::span<const std::string_view> by_role[] = {
      names.qkv, {&names.attention_out, 1}, names.mlp_in, {&names.mlp_out, 1}};
  const std::span<const std::string_view> modules = by_role[static_cast<int>(role)];
  LinearSite site = {.op = op, .role = role, .layer = layer};
  site.norm = full(role == Role::kQkv ? names.attention_norm : names.mlp_norm);
  for (size_t i = 0; i < modules.size(); ++i) {
    int outputs = op.weights->outputs / static_cast<int>(modules.size());
    if (role == Role::kQkv && modules.size() > 1) {
      outputs = (i == 0 ? config.heads.query_heads : config.heads.kv_heads) * config.heads.head_dim;
    }
    site.parts.push_back({full(modules[i]), outputs, op.weights->inputs});
  }
  return site;
}

LinearSite EdgeSite(const LinearOp& op, bool at_input, const ModelConfig& config) {
  const ModuleNames& names = *config.names;
  const auto full = [&](std::string_view name) { return std::string(names.base).append(name); };
  const bool is_head = std::holds_alternative<ToLogits>(op.output);
  const std::string name =
      is_head ? "lm_head" : full(at_input ? names.project_in : names.project_out);
  return {.op = op,
          .role = is_head ? Role::kHead : Role::kProjection,
          .parts = {{name, op.weights->outputs, op.weights->inputs}},
          .norm = full(names.final_norm)};
}

// `attention` is null but for a QKV product. `order` leads from the site's outputs to those of
// `op`.
absl::Status AttachOne(AdapterFiles& files, const LinearSite& site, const std::vector<int>& order,
                       LinearOp& op, AttentionOp* attention) {
  ASSIGN_OR_RETURN(LinearAdapter adapted, files.reader->ReadLinear(site, files.tensors));
  if (attention != nullptr) {
    ASSIGN_OR_RETURN(AttentionAdapter prefix,
                     files.reader->ReadPrefix(site, adapted, files.tensors));
    attention->adapters.push_back(
        prefix.length > 0 ? std::make_shared<AttentionAdapter>(std::move(prefix)) : nullptr);
  }
  ReorderOutputs(order, adapted);
  const bool changes =
      adapted.norm || adapted.rank > 0 || !adapted.bias.empty() || !adapted.scale.empty();
  op.adapters.push_back(changes ? std::make_shared<LinearAdapter>(std::move(adapted)) : nullptr);
  files.tensors.ReleaseTaken();
  return absl::OkStatus();
}

absl::Status CheckAllUsed(const TensorSet& tensors) {
  const std::vector<std::string> unused = tensors.Untaken();
  if (unused.empty()) return absl::OkStatus();
  return InvalidArgument(
      "%d of its tensors are for another model, or for what adapters cannot change, such as the "
      "embeddings and experts: %s",
      unused.size(), SomeNames(unused));
}

}  // namespace

absl::StatusOr<AdapterSet> AdapterSet::Open(std::span<const AdapterOption> options,
                                            const ModelConfig& config) {
  AdapterSet set(config);
  for (const AdapterOption& option : options) {
    absl::StatusOr<AdapterFiles> files = OpenAdapterFiles(option.path, config);
    RETURN_IF_ERROR(Blame(files.status(), option));
    set.entries_.push_back({option, *std::move(files)});
  }
  return set;
}

bool AdapterSet::ReadsWeights() const {
  return !RotaryOrder(*config_).empty() || std::ranges::any_of(entries_, [](const Entry& entry) {
    return entry.files.reader->ReadsWeights(entry.files.tensors);
  });
}

bool AdapterSet::NeedsWhole(Role role) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.files.reader->NeedsWhole(role, entry.files.tensors);
  });
}

absl::Status AdapterSet::Attach(std::span<Op> ops) {
  if (entries_.empty()) return absl::OkStatus();
  int layer = -1;
  int products = 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    auto* linear = std::get_if<LinearOp>(&ops[i]);
    if (linear == nullptr) continue;
    AttentionOp* attention = nullptr;
    if (const auto* qkv = std::get_if<ToAttention>(&linear->output)) {
      layer = qkv->layer;
      attention = &std::get<AttentionOp>(ops[i + 1]);
    }
    const std::vector<int> order =
        attention != nullptr ? RotaryOrder(*config_) : std::vector<int>();
    LinearOp as_stored = *linear;
    ReorderOutputs(Inverse(order), as_stored);
    const LinearSite site =
        layer < 0 ? EdgeSite(as_stored, std::holds_alternative<EmbedOp>(ops[0]), *config_)
                  : LayerSite(as_stored, static_cast<Role>(products++), layer, *config_);
    for (Entry& entry : entries_) {
      RETURN_IF_ERROR(Blame(AttachOne(entry.files, site, order, *linear, attention), entry.option));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<LoadedAdapter>> AdapterSet::Finish() const {
  std::vector<LoadedAdapter> adapters;
  for (const auto& [option, files] : entries_) {
    RETURN_IF_ERROR(Blame(CheckAllUsed(files.tensors), option));
    Digest digest = files.tensors.digest();
    digest.Add(files.settings);
    adapters.push_back({option.name, files.reader->Kind(), digest.Hex()});
  }
  return adapters;
}

}  // namespace parley
