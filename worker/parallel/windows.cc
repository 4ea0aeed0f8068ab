#include "worker/parallel/windows.h"

#include <algorithm>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "worker/model/config.h"
#include "worker/model/kernel_check.h"
#include "worker/parallel/split.h"

namespace parley {
namespace {

using Role = LinearSite::Role;

Span SpanOf(const Share& share, int width = 1, int offset = 0) {
  return {offset + share.first * width, offset + (share.first + share.count) * width};
}

Window Outputs(const Module& module, std::vector<Span> spans) {
  std::ranges::sort(spans, {}, &Span::first);
  Window window = {.inputs = {0, module.inputs}};
  for (const Span& exact : spans) {
    const Span span = exact.Aligned(Window::kAlignment, module.outputs);
    if (!window.outputs.empty() && span.first <= window.outputs.back().end) {
      window.outputs.back().end = std::max(window.outputs.back().end, span.end);
    } else {
      window.outputs.push_back(span);
    }
  }
  return window;
}

Window Inputs(const Module& module, Span span) {
  Window window = module.whole();
  if (module.inputs % Window::kAlignment == 0) {
    window.inputs = span.Aligned(Window::kAlignment, module.inputs);
  }
  return window;
}

// The finest cut matters only for widths that are not worth a window.
Share Features(int total, int rank, int ranks) {
  return total > 32 * ranks ? FeatureShare(total, 1, rank, ranks) : Share{0, total};
}

std::optional<int> ExpertOf(const std::string& name_in_layer) {
  const std::vector<std::string> words = absl::StrSplit(name_in_layer, '.');
  int expert = 0;
  if (words.size() > 2 && words[1] == "experts" && absl::SimpleAtoi(words[2], &expert))
    return expert;
  return std::nullopt;
}

Window EdgeWindow(const ModelConfig& config, const Module& module, int rank, int ranks) {
  const bool is_head = module.name.ends_with("lm_head");
  if (!is_head && !module.name.ends_with(config.names->tokens)) return module.whole();
  std::vector<Span> rows = {SpanOf(Features(module.outputs, rank, ranks))};
  if (rank == 0 && (!is_head || config.tied_head)) {
    for (const int32_t token : ProbeTokens(module.outputs)) rows.push_back({token, token + 1});
  }
  return Outputs(module, rows);
}

Window QkvWindow(const ModelConfig& config, const Module& module, const HeadShare& heads) {
  const auto [query_heads, kv_heads, size] = config.heads;
  if (config.names->qkv.size() == 1) {
    return Outputs(module, {SpanOf(heads.queries, size), SpanOf(heads.kv, size, query_heads * size),
                            SpanOf(heads.kv, size, (query_heads + kv_heads) * size)});
  }
  const bool is_query = NameInLayer(module) == config.names->qkv[0];
  return Outputs(module, {SpanOf(is_query ? heads.queries : heads.kv, size)});
}

// Whatever is not named here is read whole, which is never wrong.
Window WindowOf(const ModelConfig& config, const AdapterSet& adapters, const WeightSource& source,
                const Module& module, int rank, int ranks) {
  const ModuleNames& names = *config.names;
  const std::string name = NameInLayer(module);
  if (name.empty()) {
    return adapters.NeedsWhole(Role::kHead) ? module.whole()
                                            : EdgeWindow(config, module, rank, ranks);
  }
  if (const std::optional<int> expert = ExpertOf(name)) {
    const Span held = SpanOf(ShareOf(config.experts.count, 1, rank, ranks));
    return *expert >= held.first && *expert < held.end ? module.whole() : Outputs(module, {});
  }
  if (ranks > config.heads.query_heads) return module.whole();  // The Sharder will refuse it.
  const HeadShare heads = ShareOfHeads(config.heads, rank, ranks);
  if (std::ranges::count(names.qkv, name) > 0 && !adapters.NeedsWhole(Role::kQkv)) {
    return QkvWindow(config, module, heads);
  }
  if (name == names.attention_out && !adapters.NeedsWhole(Role::kAttentionOut)) {
    return Inputs(module, SpanOf(heads.queries, config.heads.head_dim));
  }

  // With act-order, a rank's share of the MLP is scattered over nearly every word of the files.
  const std::string layer = module.name.substr(0, module.name.size() - name.size());
  if (source.ReordersInputs(layer + std::string(names.mlp_out))) return module.whole();
  const Share share = Features(config.mlp_size, rank, ranks);
  if (name == names.mlp_out && !adapters.NeedsWhole(Role::kMlpOut)) {
    return Inputs(module, SpanOf(share));
  }
  if (std::ranges::count(names.mlp_in, name) > 0 && !adapters.NeedsWhole(Role::kMlpIn)) {
    std::vector<Span> rows = {SpanOf(share)};
    if (module.outputs > config.mlp_size) rows.push_back(SpanOf(share, 1, config.mlp_size));
    return Outputs(module, rows);
  }
  return module.whole();
}

}  // namespace

std::vector<Window> WindowsOf(const ModelConfig& config, const AdapterSet& adapters,
                              const WeightSource& source, const Module& module, int ranks) {
  std::vector<Window> windows(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    windows[rank] = WindowOf(config, adapters, source, module, rank, ranks);
  }
  return windows;
}

}  // namespace parley
