#include "kernels/cuda/adapter_tables.h"

#include <algorithm>
#include <utility>

#include "common/status.h"

namespace parley::cuda {
namespace {

absl::StatusOr<InputAdapter> UploadInput(const LinearAdapter& adapter, DeviceArena& arena) {
  InputAdapter input = {.rank = adapter.rank};
  ASSIGN_OR_RETURN(input.down, arena.Copy(adapter.down));
  if (!adapter.norm) return input;
  ASSIGN_OR_RETURN(input.gain, arena.Copy(adapter.norm->gain));
  ASSIGN_OR_RETURN(input.bias, arena.Copy(adapter.norm->bias));
  return input;
}

absl::StatusOr<OutputAdapter> UploadOutput(const LinearAdapter& adapter, const OutputOrder& order,
                                           DeviceArena& arena) {
  OutputAdapter output = {.rank = adapter.rank, .outputs = static_cast<int>(order.size())};
  ASSIGN_OR_RETURN(output.up, arena.Copy(Reorder(adapter.up, order, adapter.rank)));
  ASSIGN_OR_RETURN(output.bias, arena.Copy(Reorder(adapter.bias, order)));
  ASSIGN_OR_RETURN(output.scale, arena.Copy(Reorder(adapter.scale, order)));
  return output;
}

absl::StatusOr<AttentionPrefix> UploadPrefix(const AttentionAdapter& adapter,
                                             const PaddedHeads& heads, DeviceArena& arena) {
  if (heads.head_dim > kTileFeatures) {
    return Error(absl::StatusCode::kUnimplemented,
                 "the head size is %d; with an adapter's prefix, the CUDA kernels take at most %d",
                 heads.head_dim, kTileFeatures);
  }
  const OutputOrder key_order = HeadOrder(heads, heads.kv_heads, heads.kv_heads);
  const OutputOrder value_order = HeadOrder(heads, heads.kv_heads, 0);
  AttentionPrefix prefix = {.length = adapter.length};
  ASSIGN_OR_RETURN(prefix.keys, arena.Copy(Reorder(adapter.keys, key_order, adapter.length)));
  ASSIGN_OR_RETURN(prefix.values, arena.Copy(Reorder(adapter.values, value_order, adapter.length)));
  ASSIGN_OR_RETURN(prefix.gates, arena.Copy(adapter.gates));
  return prefix;
}

std::vector<AttentionArgs*> AttentionsOf(Program& program) {
  std::vector<AttentionArgs*> attentions;
  for (Program::Kernel& kernel : program.kernels) {
    if (auto* attention = std::get_if<AttentionArgs>(&kernel)) attentions.push_back(attention);
  }
  return attentions;
}

}  // namespace

absl::StatusOr<AdapterTables::Loaded> AdapterTables::Load(const ModelAdapter& adapter,
                                                          Program& program) const {
  Loaded loaded = {std::make_unique<DeviceArena>(stream_)};
  for (size_t i = 0; i < adapter.products.size(); ++i) {
    if (!adapter.products[i]) continue;
    ASSIGN_OR_RETURN(EntryAt(loaded.inputs, i), UploadInput(*adapter.products[i], *loaded.memory));
    ASSIGN_OR_RETURN(EntryAt(loaded.outputs, i),
                     UploadOutput(*adapter.products[i], program.products[i].order, *loaded.memory));
  }
  const std::vector<AttentionArgs*> attentions = AttentionsOf(program);
  for (size_t i = 0; i < adapter.attentions.size(); ++i) {
    if (!adapter.attentions[i] || adapter.attentions[i]->length == 0) continue;
    ASSIGN_OR_RETURN(EntryAt(loaded.prefixes, i),
                     UploadPrefix(*adapter.attentions[i], attentions[i]->kv.heads, *loaded.memory));
  }
  return loaded;
}

template <typename Entry>
std::vector<Entry> AdapterTables::Table(std::vector<Entry> Loaded::* list,
                                        size_t operations) const {
  std::vector<Entry> table(operations * loaded_.size());
  for (size_t adapter = 0; adapter < loaded_.size(); ++adapter) {
    const std::vector<Entry>& entries = loaded_[adapter].*list;
    for (size_t i = 0; i < entries.size(); ++i) table[i * loaded_.size() + adapter] = entries[i];
  }
  return table;
}

absl::Status AdapterTables::Bind(Program& program) {
  const std::vector<AttentionArgs*> attentions = AttentionsOf(program);
  const std::vector<InputAdapter> inputs = Table(&Loaded::inputs, program.products.size());
  const std::vector<OutputAdapter> outputs = Table(&Loaded::outputs, program.products.size());
  const std::vector<AttentionPrefix> prefixes = Table(&Loaded::prefixes, attentions.size());
  auto memory = std::make_unique<DeviceArena>(stream_);
  ASSIGN_OR_RETURN(const InputAdapter* device_inputs, memory->Copy(inputs));
  ASSIGN_OR_RETURN(const OutputAdapter* device_outputs, memory->Copy(outputs));
  ASSIGN_OR_RETURN(const AttentionPrefix* device_prefixes, memory->Copy(prefixes));
  RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream_), "loading an adapter"));
  table_memory_ = std::move(memory);

  const size_t count = loaded_.size();
  for (size_t i = 0; i < program.products.size(); ++i) {
    auto& prepare = std::get<PrepareArgs>(program.kernels[program.products[i].prepare]);
    auto& linear = std::get<LinearArgs>(program.kernels[program.products[i].prepare + 1]);
    prepare.adapters = nullptr;
    prepare.max_rank = 0;
    linear.epilogue.adapters = nullptr;
    for (size_t at = i * count; at < (i + 1) * count; ++at) {
      if (inputs[at].rank > 0 || inputs[at].gain) prepare.adapters = device_inputs + i * count;
      if (outputs[at].outputs > 0) linear.epilogue.adapters = device_outputs + i * count;
      prepare.max_rank = std::max(prepare.max_rank, inputs[at].rank);
    }
  }
  for (size_t i = 0; i < attentions.size(); ++i) {
    const bool any = std::ranges::any_of(std::span(prefixes).subspan(i * count, count),
                                         [](const auto& prefix) { return prefix.length > 0; });
    attentions[i]->prefixes = any ? device_prefixes + i * count : nullptr;
  }
  return absl::OkStatus();
}

absl::Status AdapterTables::Set(int32_t index, const ModelAdapter& adapter, Program& program) {
  ASSIGN_OR_RETURN(Loaded other, Load(adapter, program));
  std::swap(other, EntryAt(loaded_, index));
  absl::Status bound = Bind(program);
  if (!bound.ok()) std::swap(other, loaded_[index]);
  return bound;
}

int64_t AdapterTables::bytes() const {
  int64_t bytes = 0;
  for (const Loaded& loaded : loaded_) bytes += loaded.memory ? loaded.memory->bytes() : 0;
  return bytes;
}

}  // namespace parley::cuda
