#include "kernels/cuda/experts.h"

#include "common/status.h"

namespace parley::cuda {

absl::StatusOr<LoadedExperts> LoadExperts(const ExpertsOp& op, WeightLoader& loader) {
  LoadedExperts experts = {
      .routing = {.renormalize = op.renormalize,
                  .groups = {.matrices = op.router->outputs, .per_row = op.experts_per_token}}};
  std::vector<const Weights*> gate_up;
  std::vector<const Weights*> down;
  for (size_t expert = 0; expert < op.gate_up.size(); ++expert) {
    if (!op.gate_up[expert]) continue;
    experts.routing.held[expert / 32] |= 1u << expert % 32;
    gate_up.push_back(op.gate_up[expert].get());
    down.push_back(op.down[expert].get());
  }
  experts.inner_width = down[0]->inputs;
  ASSIGN_OR_RETURN(experts.gate_up, loader.LoadStack(gate_up, GatedOrder(gate_up[0]->outputs)));
  ASSIGN_OR_RETURN(experts.down, loader.LoadStack(down, PlainOrder(down[0]->outputs)));
  return experts;
}

absl::StatusOr<ExpertLinker::Scratch> ExpertLinker::ScratchFor(const LoadedExperts& experts,
                                                               int width) {
  const RowGroups& groups = experts.routing.groups;
  // Padding must stay finite, so rows of another width or type never share memory.
  Scratch& scratch = scratch_[{groups.matrices, groups.per_row, width, experts.inner_width,
                               static_cast<int>(experts.down.input.target)}];
  if (scratch.choices) return scratch;
  const int slots = rows_ * groups.per_row + (kFewestGroupRows - 1) * groups.matrices;
  ASSIGN_OR_RETURN(scratch.logits, memory_.Floats(rows_, groups.matrices));
  ASSIGN_OR_RETURN(scratch.choices, memory_.Zeros<ExpertChoice>(rows_ * groups.per_row));
  ASSIGN_OR_RETURN(scratch.groups, memory_.Zeros<RowGroup>(MaxGroupEntries(groups, rows_)));
  ASSIGN_OR_RETURN(scratch.finished, memory_.Zeros<unsigned>(1));
  ASSIGN_OR_RETURN(scratch.inputs, memory_.Tiled(slots, width));
  ASSIGN_OR_RETURN(scratch.input_scales, memory_.Zeros<float>(slots));
  ASSIGN_OR_RETURN(scratch.activations, memory_.Tiled(slots, experts.inner_width));
  ASSIGN_OR_RETURN(scratch.rounded_activations, memory_.Tiled(slots, experts.inner_width));
  ASSIGN_OR_RETURN(scratch.activation_scales, memory_.Zeros<float>(slots));
  ASSIGN_OR_RETURN(scratch.outputs, memory_.Floats(slots, width));
  return scratch;
}

absl::Status ExpertLinker::Link(const ExpertsOp& op, const LoadedExperts& experts,
                                LinearArgs router, const PrepareArgs& source, FloatRows output,
                                std::vector<Program::Kernel>& kernels) {
  using Slots = PrepareArgs::Slots;
  ASSIGN_OR_RETURN(const Scratch scratch, ScratchFor(experts, source.width));
  Routing routing = experts.routing;
  routing.logits = router.epilogue.floats = scratch.logits;
  routing.choices = scratch.choices;
  routing.groups.list = scratch.groups;
  routing.finished = scratch.finished;
  // Not shared, since the next layer may look at its own before this one's is cleared.
  ASSIGN_OR_RETURN(routing.groups.announced, memory_.Zeros<int32_t>(kMaxExpertsPerRow));
  kernels.emplace_back(router);
  kernels.emplace_back(routing);

  PrepareArgs copy = source;
  copy.output = scratch.inputs;
  copy.row_scales = scratch.input_scales;
  copy.slots = Slots::kFill;
  copy.routing = routing;
  kernels.emplace_back(copy);

  LinearArgs gate_up = {.weights = experts.gate_up.packed,
                        .input = scratch.inputs,
                        .groups = routing.groups,
                        .epilogue = {.kind = LinearEpilogue::Kind::kGated,
                                     .row_scales = scratch.input_scales,
                                     .output_scales = experts.gate_up.output_scales,
                                     .tiled = scratch.activations,
                                     .activation = op.activation}};
  LinearArgs down = {
      .weights = experts.down.packed,
      .input = scratch.activations,
      .groups = routing.groups,
      .epilogue = {.output_scales = experts.down.output_scales, .floats = scratch.outputs}};
  down.groups.is_ready = true;
  down.groups.announced = nullptr;
  PrepareArgs round = experts.down.input;
  const bool rounds = round.target != PrepareArgs::Target::kBf16;
  if (rounds) down.input = scratch.rounded_activations;
  if (round.IsStaticFp8()) {
    gate_up.epilogue.byte_copy = {down.input, round.rounding};
    down.epilogue.input_rounding = round.rounding;
  }
  kernels.emplace_back(gate_up);
  if (rounds && !round.IsStaticFp8()) {
    round.bf16_input = scratch.activations;
    round.width = experts.inner_width;
    round.output = down.input;
    down.epilogue.row_scales = round.row_scales = scratch.activation_scales;
    round.slots = Slots::kKeep;
    round.routing = routing;
    kernels.emplace_back(round);
  }
  kernels.emplace_back(down);

  kernels.emplace_back(PrepareArgs{.float_input = output,
                                   .width = source.width,
                                   .target = PrepareArgs::Target::kFloat,
                                   .slots = Slots::kSum,
                                   .routing = routing,
                                   .expert_outputs = scratch.outputs,
                                   .accumulates = op.output.accumulate});
  return absl::OkStatus();
}

}  // namespace parley::cuda
