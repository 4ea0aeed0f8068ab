#include "kernels/cuda/program.h"

#include "kernels/cuda/linear_tiling.h"
#include "kernels/cuda/runtime.h"

namespace parley::cuda {
namespace {

struct Launcher {
  const Step& step;
  bool adapted = false;

  // Only adapters and checks read BF16 rows that have an 8-bit copy.
  bool IsEnough(const ByteCopy& copy) const {
    return copy.rows.data && !adapted && !step.shape.keeps_buffers;
  }

  cudaError_t operator()(const EmbedArgs& args) const { return LaunchEmbed(args, step); }
  cudaError_t operator()(PrepareArgs args) const {
    if (!adapted) {
      args.adapters = nullptr;
      args.max_rank = 0;
    }
    return args.adapters_only && !args.adapters ? cudaSuccess : LaunchPrepare(args, step);
  }
  cudaError_t operator()(AttentionArgs args) const {
    if (!adapted) args.prefixes = nullptr;
    if (IsEnough(args.byte_copy)) args.output = {};
    return LaunchAttention(args, step);
  }
  cudaError_t operator()(const WideHeadArgs& args) const { return LaunchWideHeads(args, step); }
  cudaError_t operator()(const Routing& args) const { return LaunchRouting(args, step); }
  cudaError_t operator()(const ShortlistArgs& args) const { return LaunchShortlist(args, step); }
  cudaError_t operator()(const SumRanksArgs& args) const { return LaunchSumRanks(args, step); }
  cudaError_t operator()(const GatherLogitsArgs& args) const {
    return LaunchGatherLogits(args, step);
  }
  cudaError_t operator()(LinearArgs args) const {
    if (!adapted) args.epilogue.adapters = nullptr;
    if (IsEnough(args.epilogue.byte_copy)) args.epilogue.tiled = {};
    if (step.portable) return LaunchPortableLinear(args, step);
    if (args.groups.list) return LaunchListedLinear(args, step);
    if (NeedsPersistentBlocks(args.weights, step.Rows(args.sample_rows).capacity)) {
      return LaunchPersistentLinear(args, step);
    }
    return IsGrouped(args.weights.format) ? LaunchGroupedLinear(args, step)
                                          : LaunchPlainLinear(args, step);
  }
  cudaError_t operator()(const SamplerArgs& args) const {
    return step.portable ? LaunchPortableSampler(args, step) : LaunchHopperSampler(args, step);
  }
};

}  // namespace

void Program::BindPool(uint8_t* pool) {
  for (Kernel& kernel : kernels) {
    if (auto* linear = std::get_if<LinearArgs>(&kernel)) linear->epilogue.kv.pool = pool;
    if (auto* heads = std::get_if<WideHeadArgs>(&kernel)) heads->epilogue.kv.pool = pool;
    if (auto* attention = std::get_if<AttentionArgs>(&kernel)) attention->kv.pool = pool;
  }
}

bool Program::HasRoughHead(bool adapted) const {
  return !rough_head.empty() && !(adapted && std::get<LinearArgs>(kernels[head]).epilogue.adapters);
}

absl::Status Program::Launch(Step step, bool adapted) const {
  const bool samples = step.shape.samples > 0;
  step.portable = portable;

  const bool drops = step.shape.drops_rows;
  const size_t end = samples ? kernels.size() : drops ? last_attention : kernels_before_logits;
  Step rest = step;
  for (size_t i = 0; i < end; ++i) {
    rest.overlap = i > 0;
    if (drops && i == last_attention + 1) {
      for (const GatherArgs& gather : gathers) RETURN_IF_CUDA_ERROR(LaunchGather(gather, rest));
      rest = rest.OfGatheredRows();
    }
    std::span<const Kernel> run(&kernels[i], 1);
    if (step.shape.only_largest && i == head) {
      run = std::span(rough_head).first(step.shape.masked ? 1 : rough_head.size());
    }
    for (const Kernel& kernel : run)
      RETURN_IF_CUDA_ERROR(std::visit(Launcher{rest, adapted}, kernel));
  }
  return samples && !step.shape.masked ? LaunchSampler(step) : absl::OkStatus();
}

absl::Status Program::LaunchSampler(Step step) const {
  step.portable = portable;
  if (step.shape.only_largest && step.shape.masked) {
    for (const Kernel& kernel : std::span(rough_head).subspan(1)) {
      RETURN_IF_CUDA_ERROR(std::visit(Launcher{step}, kernel));
      step.overlap = true;
    }
  }
  return ToStatus(Launcher{step}(sampler), "launching the sampler");
}

}  // namespace parley::cuda
