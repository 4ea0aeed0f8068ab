#include "kernels/cuda/compiler.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/cuda/rough_head.h"
#include "kernels/rope_table.h"

namespace parley::cuda {
namespace {

absl::Status CheckAtMost(const char* what, int value, int limit) {
  if (value <= limit) return absl::OkStatus();
  return Error(absl::StatusCode::kUnimplemented, "%s is %d; the CUDA kernels take at most %d", what,
               value, limit);
}

}  // namespace

int64_t PageBytes(const ModelShape& shape) {
  const PaddedHeads heads = PadHeads(shape.heads());
  return int64_t{shape.num_layers()} * heads.kv_heads * 2 * kPageTokens * heads.padded_dim *
         (shape.fp8_kv() ? 1 : 2);
}

Compiler::Compiler(const ModelShape& shape, bool portable, DeviceArena& weight_memory,
                   DeviceArena& step_memory, cudaStream_t stream)
    : shape_(shape),
      weight_memory_(weight_memory),
      step_memory_(step_memory),
      stream_(stream),
      loader_(weight_memory, stream, /*fp8_products=*/!portable),
      program_{.portable = portable} {}

absl::Status Compiler::CheckSupported(const Op& op) const {
  const int head_dim = shape_.heads().head_dim;
  if (head_dim % 2 != 0) return InvalidArgument("the head size is %d; it must be even", head_dim);
  RETURN_IF_ERROR(CheckAtMost("the head size", head_dim, 256));
  RETURN_IF_ERROR(CheckAtMost("the vocabulary", shape_.vocab_size(), kMaxVocabulary));
  if (const auto* experts = std::get_if<ExpertsOp>(&op)) {
    RETURN_IF_ERROR(CheckAtMost("the number of experts", experts->router->outputs, kMaxExperts));
    RETURN_IF_ERROR(CheckAtMost("the number of experts for a token", experts->experts_per_token,
                                kMaxExpertsPerRow));
    for (const auto& down : experts->down) {
      RETURN_IF_ERROR(CheckAtMost(
          "an expert's width", down ? std::max(down->inputs, down->outputs) : 0, kMaxExpertWidth));
    }
  }
  const auto* linear = std::get_if<LinearOp>(&op);
  return CheckAtMost("a layer's width", linear ? linear->weights->inputs : 0, kMaxPreparedWidth);
}

absl::Status Compiler::Append(const Op& op) {
  RETURN_IF_ERROR(CheckSupported(op));
  LoadedOp& loaded = ops_.emplace_back(LoadedOp{.op = op});
  if (auto* embed = std::get_if<EmbedOp>(&loaded.op)) {
    const std::shared_ptr<const Weights> table = std::move(embed->table);
    ASSIGN_OR_RETURN(loaded.weights, loader_.Load(*table, PlainOrder(table->outputs)));
    embedding_tables_.emplace_back(table, loaded.weights);
    loaded.table_entries = table->outputs;
  } else if (auto* linear = std::get_if<LinearOp>(&loaded.op)) {
    OutputOrder order = OrderFor(*linear);
    const std::shared_ptr<const Weights> weights = std::move(linear->weights);
    for (const auto& [table, packed] : embedding_tables_) {
      if (table.lock() != weights || packed.order != order) continue;
      loaded.weights = packed;
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(loaded.weights, loader_.Load(*weights, std::move(order)));
  } else if (auto* experts = std::get_if<ExpertsOp>(&loaded.op)) {
    ASSIGN_OR_RETURN(loaded.experts, LoadExperts(*experts, loader_));
    const std::shared_ptr<const Weights> router = std::move(experts->router);
    ASSIGN_OR_RETURN(loaded.weights, loader_.Load(*router, PlainOrder(router->outputs)));
    experts->gate_up.clear();
    experts->down.clear();
  }
  return absl::OkStatus();
}

absl::Status Compiler::AllocateActivations() {
  const int64_t rows = MaxRows();
  expert_linker_.emplace(step_memory_, rows);
  int widest = 1;
  int widest_float = 1;
  for (const auto [type, width] : shape_.buffers()) {
    Program::Buffer& buffer = program_.buffers.emplace_back();
    widest = std::max(widest, width);
    if (type == BufferType::kBf16) {
      ASSIGN_OR_RETURN(buffer.tiled, step_memory_.Tiled(rows, width));
      continue;
    }
    widest_float = std::max(widest_float, width);
    ASSIGN_OR_RETURN(buffer.floats, step_memory_.Floats(rows + RankLinker::kSlackRows, width));
  }
  if (rank_linker_) RETURN_IF_ERROR(rank_linker_->Allocate(shape_, widest_float));
  ASSIGN_OR_RETURN(prepared_, step_memory_.Tiled(rows, widest));
  ASSIGN_OR_RETURN(row_scales_, step_memory_.Zeros<float>(rows));
  ASSIGN_OR_RETURN(low_rank_, step_memory_.Zeros<float>(rows * kMaxAdapterRank));
  ASSIGN_OR_RETURN(gained_, step_memory_.Tiled(rows, widest_float));
  ASSIGN_OR_RETURN(squares_,
                   step_memory_.Zeros<float>(rows * CeilDiv(widest_float, kTileFeatures)));
  const PaddedHeads heads = PadHeads(shape_.heads());
  ASSIGN_OR_RETURN(queries_, step_memory_.Zeros<Bf16>(rows * heads.query_heads * heads.padded_dim));
  return absl::OkStatus();
}

absl::Status Compiler::AllocateWorkspaces() {
  const int64_t samples = shape_.limits().samples;
  SamplerArgs& sampler = program_.sampler;
  sampler.vocabulary = shape_.vocab_size();
  sampler.scratch.stride = sampler.logits.stride = RoundUp(shape_.vocab_size(), kTileFeatures);
  ASSIGN_OR_RETURN(sampler.drawn_tokens, step_memory_.Zeros<int32_t>(samples));
  ASSIGN_OR_RETURN(sampler.logits.data, step_memory_.Zeros<float>(samples * sampler.logits.stride));
  if (program_.portable) {
    ASSIGN_OR_RETURN(sampler.scratch.data,
                     step_memory_.Zeros<float>(samples * sampler.logits.stride));
    ASSIGN_OR_RETURN(parts_workspace_.sums, step_memory_.Zeros<float>(PartsWorkspace::kFloats));
    ASSIGN_OR_RETURN(parts_workspace_.finished, step_memory_.Zeros<unsigned>(kMultiprocessors));
  }
  const int64_t partials = shape_.num_layers() > 0 ? AttentionWorkspace::kPartials : 0;
  ASSIGN_OR_RETURN(attention_workspace_.values,
                   step_memory_.Zeros<float>(partials * PadHeads(shape_.heads()).padded_dim));
  ASSIGN_OR_RETURN(attention_workspace_.weights, step_memory_.Zeros<float>(partials * 2));
  ASSIGN_OR_RETURN(program_.clipped_kv_values,
                   step_memory_.Zeros<unsigned long long>(shape_.fp8_kv() ? 1 : 0));
  return absl::OkStatus();
}

absl::StatusOr<const float*> Compiler::RopeTable(const std::shared_ptr<const Rope>& rope) {
  const float*& table = rope_tables_[rope.get()];
  if (rope && !table) {
    Rope padded = *rope;
    padded.frequencies.resize(PadHeads(shape_.heads()).padded_dim / 2);
    ASSIGN_OR_RETURN(const Rotation* rotations,
                     step_memory_.Copy(MakeRopeTable(padded, shape_.limits().max_context)));
    table = &rotations->cos;
  }
  return table;
}

absl::Status Compiler::SetSource(BufferId input, const std::optional<Norm>& norm,
                                 PrepareArgs& args) {
  args.float_input = program_.buffer(input).floats;
  args.bf16_input = program_.buffer(input).tiled;
  args.width = shape_.buffer(input).width;
  if (!norm) return absl::OkStatus();
  using enum PrepareArgs::NormKind;
  const bool can_split = args.target == PrepareArgs::Target::kBf16;
  args.norm = norm->kind == Norm::Kind::kLayer ? kLayer : can_split ? kSplitRms : kRms;
  args.epsilon = norm->epsilon;
  // Padded, so that a product's epilogue can read the gain too.
  ASSIGN_OR_RETURN(args.gain, weight_memory_.Copy(Reorder(norm->gain, PlainOrder(args.width))));
  ASSIGN_OR_RETURN(args.bias, weight_memory_.Copy(norm->bias));
  return absl::OkStatus();
}

bool Compiler::SplitNormWithLast(const PrepareArgs& prepare, LinearArgs& args) {
  if (prepare.norm != PrepareArgs::NormKind::kSplitRms || program_.kernels.empty()) return false;
  const auto split = [&](auto& first_half) {
    if (first_half.floats.data != prepare.float_input.data) return false;
    first_half.gain = prepare.gain;
    args.input = first_half.tiled = gained_;
    args.epilogue.input_norm =
        first_half.next_norm = {.squares = {squares_, CeilDiv(prepare.width, kTileFeatures)},
                                .inverse_width = 1.0f / prepare.width,
                                .epsilon = prepare.epsilon};
    return true;
  };
  if (auto* sum = std::get_if<SumRanksArgs>(&program_.kernels.back())) return split(*sum);
  auto* last = std::get_if<LinearArgs>(&program_.kernels.back());
  return last && last->input.data != gained_.data && split(last->epilogue);
}

absl::StatusOr<bool> Compiler::RoundWithLast(const PrepareArgs& prepare, LinearArgs& args) {
  const uint8_t* input = prepare.bf16_input.data;
  if (!input || !prepare.HasFixedScale() || args.sample_rows || program_.kernels.empty())
    return false;
  auto* linear = std::get_if<LinearArgs>(&program_.kernels.back());
  auto* attention = std::get_if<AttentionArgs>(&program_.kernels.back());
  ByteCopy* copy = linear && linear->epilogue.tiled.data == input ? &linear->epilogue.byte_copy
                   : attention && attention->output.data == input ? &attention->byte_copy
                                                                  : nullptr;
  TiledRows& rows = byte_copies_[{prepare.width, prepare.target}];
  const bool is_int8 = prepare.target == PrepareArgs::Target::kInt8;
  if (!copy || (is_int8 && !args.epilogue.accumulate) ||
      (linear && linear->input.data == rows.data))
    return false;
  if (!rows.data) {
    ASSIGN_OR_RETURN(rows, step_memory_.Tiled(MaxRows(), prepare.width));
  }
  *copy = {rows, prepare.rounding, is_int8 ? args.epilogue.floats : FloatRows()};
  args.input = rows;
  args.epilogue.input_rounding = prepare.rounding;
  return true;
}

void Compiler::AddPrepare(PrepareArgs prepare) {
  const auto* last =
      program_.kernels.empty() ? nullptr : std::get_if<PrepareArgs>(&program_.kernels.back());
  if (last && last->slots == PrepareArgs::Slots::kSum &&
      last->target == PrepareArgs::Target::kFloat &&
      last->float_input.data == prepare.float_input.data && !prepare.sample_rows &&
      !prepare.outliers.entries) {
    prepare.slots = last->slots;
    prepare.routing = last->routing;
    prepare.expert_outputs = last->expert_outputs;
    prepare.accumulates = last->accumulates;
    program_.kernels.pop_back();
  }
  program_.kernels.emplace_back(prepare);
}

// Adapters never change the base model's path, so loading one changes none of its bits.
absl::Status Compiler::LinkInput(const LinearOp& op, const LoadedWeights& weights,
                                 LinearArgs& args) {
  PrepareArgs prepare = weights.input;
  RETURN_IF_ERROR(SetSource(op.input, op.norm, prepare));
  prepare.sample_rows = args.sample_rows;
  args.epilogue.low_rank = prepare.low_rank = low_rank_;
  if (prepare.outlier_threshold > 0) {
    OutlierLists& lists = outliers_[prepare.width];
    if (!lists.entries) {
      lists.stride = RoundUp(prepare.width + 1, 32);
      ASSIGN_OR_RETURN(lists.entries,
                       step_memory_.Zeros<uint32_t>(int64_t{MaxRows()} * lists.stride));
    }
    args.outliers = prepare.outliers = lists;
  }

  const bool takes_rows_as_stored =
      !args.sample_rows && !prepare.order && prepare.target == PrepareArgs::Target::kBf16;
  args.input = prepare.bf16_input;
  ASSIGN_OR_RETURN(const bool is_rounded, RoundWithLast(prepare, args));
  prepare.adapters_only =
      is_rounded || (takes_rows_as_stored && (args.input.data || SplitNormWithLast(prepare, args)));
  if (!prepare.adapters_only) {
    args.input = prepared_;
    args.epilogue.row_scales = prepare.row_scales = row_scales_;
  }
  prepare.output = args.input;
  AddPrepare(prepare);
  return absl::OkStatus();
}

absl::Status Compiler::LinkAttentionOutput(const ToAttention& to, const OutputOrder& order,
                                           LinearEpilogue& epilogue) {
  last_layer_ = {.page_bytes = PageBytes(shape_), .layer = to.layer, .heads = PadHeads(to.heads)};
  if (to.fp8_kv) {
    std::vector<float> scales = to.fp8_kv->keys;
    scales.insert(scales.end(), to.fp8_kv->values.begin(), to.fp8_kv->values.end());
    for (size_t i = 0, count = scales.size(); i < count; ++i) scales.push_back(1 / scales[i]);
    ASSIGN_OR_RETURN(last_layer_.fp8_scales, weight_memory_.Copy(scales));
  }
  epilogue.kind = LinearEpilogue::Kind::kAttention;
  epilogue.queries = queries_;
  epilogue.kv = last_layer_;
  epilogue.clipped = program_.clipped_kv_values;
  ASSIGN_OR_RETURN(epilogue.rope, RopeTable(to.rope));
  if (!to.query_norm) return absl::OkStatus();

  std::vector<float> gains;
  for (int head = 0; head < to.heads.query_heads + 2 * to.heads.kv_heads; ++head) {
    const Norm& norm = head < to.heads.query_heads ? *to.query_norm : *to.key_norm;
    if (head < to.heads.query_heads + to.heads.kv_heads)
      gains.insert(gains.end(), norm.gain.begin(), norm.gain.end());
    gains.resize((head + 1) * to.heads.head_dim, 1);
  }
  ASSIGN_OR_RETURN(epilogue.gain, weight_memory_.Copy(Reorder(gains, order)));
  epilogue.query_epsilon = to.query_norm->epsilon;
  epilogue.key_epsilon = to.key_norm->epsilon;
  return absl::OkStatus();
}

absl::StatusOr<WideHeadArgs> Compiler::SplitOffHeads(LinearArgs& args) {
  if (!wide_heads_.data) {
    ASSIGN_OR_RETURN(wide_heads_,
                     step_memory_.Floats(MaxRows(), args.weights.tiles * kTileFeatures));
  }
  LinearEpilogue& product = args.epilogue;
  const LinearEpilogue heads = {.kind = std::exchange(product.kind, LinearEpilogue::Kind::kFloat),
                                .output_scales = std::exchange(product.gain, nullptr),
                                .queries = product.queries,
                                .kv = product.kv,
                                .rope = std::exchange(product.rope, nullptr),
                                .query_epsilon = product.query_epsilon,
                                .key_epsilon = product.key_epsilon,
                                .clipped = product.clipped};
  product.floats = wide_heads_;
  return WideHeadArgs{wide_heads_, heads};
}

absl::Status Compiler::Link(const LinearOp& op, const LoadedOp& loaded) {
  const LoadedWeights& weights = loaded.weights;
  LinearArgs args = {.weights = weights.packed,
                     .sample_rows = std::holds_alternative<ToLogits>(op.output),
                     .workspace = parts_workspace_};
  LinearEpilogue& epilogue = args.epilogue;
  if (const auto* residual = std::get_if<ToResidual>(&op.output)) {
    epilogue.floats = program_.buffer(residual->output).floats;
    epilogue.accumulate = residual->accumulate;
  }
  RETURN_IF_ERROR(LinkInput(op, weights, args));
  program_.products.push_back({program_.kernels.size() - 1, weights.order});
  epilogue.output_scales = weights.output_scales;
  ASSIGN_OR_RETURN(epilogue.bias, weight_memory_.Copy(Reorder(op.bias, weights.order)));
  if (const auto* activation = std::get_if<ToActivation>(&op.output)) {
    epilogue.kind =
        activation->gated ? LinearEpilogue::Kind::kGated : LinearEpilogue::Kind::kActivation;
    epilogue.tiled = program_.buffer(activation->output).tiled;
    epilogue.activation = activation->activation;
  } else if (const auto* attention = std::get_if<ToAttention>(&op.output)) {
    RETURN_IF_ERROR(LinkAttentionOutput(*attention, weights.order, epilogue));
    if (attention->query_norm && attention->heads.head_dim > kTileFeatures) {
      ASSIGN_OR_RETURN(const WideHeadArgs heads, SplitOffHeads(args));
      program_.kernels.insert(program_.kernels.end(), {args, heads});
      return absl::OkStatus();
    }
  } else if (args.sample_rows) {
    program_.head = program_.kernels.size();
    const bool is_part = !shape_.rank_outputs().empty();
    epilogue.floats = is_part ? rank_linker_->own_logits() : program_.sampler.logits;
    const int outputs = is_part ? rank_linker_->own_outputs() : shape_.vocab_size();
    if (!program_.portable) {
      ASSIGN_OR_RETURN(
          program_.rough_head,
          LinkRoughHead(args, outputs, shape_.buffer(op.input).width, weight_memory_, stream_));
    }
  }
  program_.kernels.emplace_back(args);
  return absl::OkStatus();
}

absl::Status Compiler::Link(const EmbedOp& op, const LoadedOp& loaded) {
  program_.kernels.emplace_back(EmbedArgs{.table = loaded.weights.packed,
                                          .by_position = op.position_offset.has_value(),
                                          .position_offset = op.position_offset.value_or(0),
                                          .accumulate = op.accumulate,
                                          .scale = op.scale,
                                          .width = shape_.buffer(op.output).width,
                                          .output = program_.buffer(op.output).floats,
                                          .drawn_tokens = program_.sampler.drawn_tokens,
                                          .first_token = op.part ? op.part->first_token : 0,
                                          .entries = loaded.table_entries});
  return absl::OkStatus();
}

absl::Status Compiler::Link(const NormOp& op, const LoadedOp& /*loaded*/) {
  PrepareArgs args = {.target = PrepareArgs::Target::kFloat};
  if (op.add_to) args.add_to = program_.buffer(*op.add_to).floats;
  RETURN_IF_ERROR(SetSource(op.buffer, op.norm, args));
  program_.kernels.emplace_back(args);
  return absl::OkStatus();
}

absl::Status Compiler::Link(const ExpertsOp& op, const LoadedOp& loaded) {
  LinearArgs router = {.weights = loaded.weights.packed, .workspace = parts_workspace_};
  RETURN_IF_ERROR(LinkInput({.input = op.input, .norm = op.norm}, loaded.weights, router));
  PrepareArgs source = loaded.experts.gate_up.input;
  RETURN_IF_ERROR(SetSource(op.input, op.norm, source));
  return expert_linker_->Link(op, loaded.experts, router, source,
                              program_.buffer(op.output.output).floats, program_.kernels);
}

absl::Status Compiler::Link(const AttentionOp& op, const LoadedOp& /*loaded*/) {
  program_.last_attention = program_.kernels.size();
  program_.kernels.emplace_back(AttentionArgs{.queries = queries_,
                                              .kv = last_layer_,
                                              .scale = op.scale,
                                              .window = op.window,
                                              .output = program_.buffer(op.output).tiled,
                                              .workspace = attention_workspace_});
  return absl::OkStatus();
}

ModelAdapter Compiler::AppendedAdapter(int32_t index) const {
  ModelAdapter adapter;
  for (const LoadedOp& loaded : ops_) adapter.Gather(loaded.op, index);
  return adapter;
}

absl::Status Compiler::Link(const SumRanksOp& op, const LoadedOp& /*loaded*/) {
  program_.kernels.emplace_back(rank_linker_->Sum(program_.buffer(op.buffer).floats));
  return absl::OkStatus();
}

void Compiler::ListGathers() {
  for (size_t i = 0; i < program_.buffers.size(); ++i) {
    const auto [floats, tiled] = program_.buffers[i];
    program_.gathers.push_back({floats, tiled, shape_.buffers()[i].width * (floats.data ? 4 : 2)});
  }
  const auto& last = std::get<AttentionArgs>(program_.kernels[program_.last_attention]);
  const int width = last.kv.heads.query_heads * last.kv.heads.head_dim;

  if (last.byte_copy.rows.data) program_.gathers.push_back({{}, last.byte_copy.rows, width});
}

absl::StatusOr<Program> Compiler::Link() {
  RETURN_IF_ERROR(AllocateActivations());
  RETURN_IF_ERROR(AllocateWorkspaces());
  for (const LoadedOp& loaded : ops_) {
    RETURN_IF_ERROR(std::visit([&](const auto& op) { return Link(op, loaded); }, loaded.op));
    const auto* linear = std::get_if<LinearArgs>(&program_.kernels.back());
    if (!linear || !linear->sample_rows) program_.kernels_before_logits = program_.kernels.size();
  }
  if (!shape_.rank_outputs().empty()) {
    program_.kernels.emplace_back(rank_linker_->GatherInto(program_.sampler.logits));
  }
  if (shape_.num_layers() > 0) ListGathers();
  return std::move(program_);
}

}  // namespace parley::cuda
