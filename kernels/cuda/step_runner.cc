#include "kernels/cuda/step_runner.h"

#include <algorithm>
#include <bit>

#include "common/status.h"
#include "kernels/cuda/attention_items.h"
#include "kernels/cuda/output_order.h"
#include "kernels/cuda/plan_writer.h"

namespace parley::cuda {
namespace {

// A larger step runs for longer than the host needs to launch its kernels one by one.
constexpr int kMaxGraphSize = 512;
// Bounds the device memory that graphs take.
constexpr size_t kMaxGraphs = 192;

int RoundCount(int count) {
  return count == 0 ? 0 : static_cast<int>(std::bit_ceil<unsigned>(count));
}

// Never adds a whole tile of rows, which would have nothing to do.
int RoundRows(int rows) { return rows <= 128 ? RoundCount(rows) : RoundUp(rows, 128); }

bool IsPlainGreedy(const SampleRequest& sample) {
  return !sample.needs_logprob && sample.params.temperature == 0 && sample.forced_token < 0 &&
         sample.top_logprobs == 0 && sample.num_penalties == 0 && !sample.penalize_input;
}

// Ranks join their logits before the masks come.
bool NeedsOnlyLargest(const StepPlan& plan, const ModelShape& model) {
  return (plan.num_masks == 0 || model.rank_outputs().empty()) &&
         std::ranges::all_of(plan.samples, IsPlainGreedy);
}

// A step of fewer rows is bound by its weights either way.
bool DropsRows(const StepPlan& plan) {
  constexpr int kFewestDropped = 128;
  return !plan.keeps_buffers && plan.tokens.size() >= plan.samples.size() + kFewestDropped &&
         std::ranges::adjacent_find(plan.samples, {}, &SampleRequest::row) == plan.samples.end();
}

}  // namespace

absl::StatusOr<std::unique_ptr<StepRunner>> StepRunner::Create(const ModelShape& model,
                                                               const Program& program,
                                                               cudaStream_t stream) {
  std::unique_ptr<StepRunner> runner(new StepRunner(model, program, stream));
  const int max_items =
      model.num_layers() > 0 ? MaxAttentionItems(model.limits(), PadHeads(model.heads())) : 0;
  const int64_t plan_bytes = MaxPlanBytes(model, max_items);
  ASSIGN_OR_RETURN(runner->device_plan_, AllocateDevice(plan_bytes));
  for (Slot& slot : runner->slots_) {
    ASSIGN_OR_RETURN(slot.plan, AllocatePinned(plan_bytes));
    ASSIGN_OR_RETURN(slot.results,
                     AllocatePinned(std::max(1, model.limits().samples) * sizeof(SampleResult)));
    ASSIGN_OR_RETURN(slot.ended, MakeEvent());
  }
  const int64_t mask_bytes =
      sizeof(uint32_t) * model.limits().chunks * std::max(1, MaskWords(model.vocab_size()));
  ASSIGN_OR_RETURN(runner->host_masks_, AllocatePinned(mask_bytes));
  ASSIGN_OR_RETURN(runner->device_masks_, AllocateDevice(mask_bytes));
  ASSIGN_OR_RETURN(runner->mask_stream_, MakeStream());
  ASSIGN_OR_RETURN(runner->masks_arrived_, MakeEvent());
  return runner;
}

absl::StatusOr<GraphExec> StepRunner::Capture(const Step& step, bool adapted) const {
  RETURN_IF_CUDA_ERROR(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
  const absl::Status launched = program_.Launch(step, adapted);
  cudaGraph_t captured = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(stream_, &captured);
  const Graph graph(captured);
  RETURN_IF_ERROR(launched);
  RETURN_IF_ERROR(ToStatus(ended, "capturing a step"));
  cudaGraphExec_t executable = nullptr;
  RETURN_IF_CUDA_ERROR(cudaGraphInstantiate(&executable, graph.get()));
  return GraphExec(executable);
}

void StepRunner::ForgetAdaptedGraphs() {
  std::erase_if(graphs_, [](const auto& entry) { return entry.first.second; });
}

StepShape StepRunner::PlanAttentionOf(const StepPlan& plan, const HeadShape& heads, bool rounded,
                                      AttentionWork& work) const {
  if (model_.num_layers() == 0) return {};
  PlanAttention(plan.chunks, PadHeads(heads), program_.portable, model_.fp8_kv(), work);
  const auto count = [&](int exact) { return rounded ? RoundCount(exact) : exact; };
  return {.attention_items = count(std::ssize(work.items) - work.narrow_items - work.wide_items),
          .attention_merges = count(std::ssize(work.merges)),
          .narrow_items = count(work.narrow_items),
          .wide_items = count(work.wide_items),
          .has_few_queries = work.has_few_queries};
}

// NCCL needs all ranks to capture a graph together, even those whose own shape has not changed.
std::vector<StepShape> StepRunner::ShapesOnAllRanks(const StepShape& own, const StepPlan& plan) {
  std::vector<StepShape> shapes = {own};
  for (const HeadShape& heads : model_.other_heads()) {
    shapes.push_back(PlanAttentionOf(plan, heads, /*rounded=*/true, others_attention_));
  }
  if (!model_.rank_outputs().empty()) {  // Only the larger parts may have a rough head.
    shapes.push_back({.only_largest = NeedsOnlyLargest(plan, model_)});
  }
  return shapes;
}

absl::Status StepRunner::Replay(const Step& step, const StepPlan& plan, bool adapted) {
  const std::pair key(ShapesOnAllRanks(step.shape, plan), adapted);

  auto found = graphs_.find(key);
  if (found == graphs_.end()) {
    if (graphs_.size() == kMaxGraphs) graphs_.clear();  // One that is running ends first.
    ASSIGN_OR_RETURN(GraphExec graph, Capture(step, adapted));
    found = graphs_.emplace(key, std::move(graph)).first;
  }
  RETURN_IF_CUDA_ERROR(cudaGraphLaunch(found->second.get(), stream_));
  return absl::OkStatus();
}

absl::Status StepRunner::Launch(const StepPlan& plan) {
  if (launched_ - waited_ == 2) return absl::FailedPreconditionError("two steps are in flight");
  const int rows = static_cast<int>(plan.tokens.size());
  const int samples = static_cast<int>(plan.samples.size());
  const bool replays = std::max(rows, samples) <= kMaxGraphSize;
  StepShape shape = PlanAttentionOf(plan, model_.heads(), replays, attention_);
  shape.rows = replays ? RoundRows(rows) : rows;
  shape.samples = replays ? RoundRows(samples) : samples;
  shape.drops_rows = model_.num_layers() > 0 && DropsRows(plan);
  shape.keeps_buffers = plan.keeps_buffers;
  shape.masked = plan.num_masks > 0;
  const bool adapted =
      std::ranges::any_of(plan.chunks, [](const auto& chunk) { return chunk.adapter >= 0; });
  shape.only_largest = program_.HasRoughHead(adapted) && shape.samples <= kMaxShortlistRows &&
                       NeedsOnlyLargest(plan, model_);

  Slot& slot = slots_[launched_++ % 2];
  slot.samples = static_cast<int>(plan.samples.size());
  const int64_t bytes =
      WritePlan(plan, attention_, shape, reinterpret_cast<SampleResult*>(slot.results.get()),
                slot.plan.get());
  RETURN_IF_CUDA_ERROR(
      cudaMemcpyAsync(device_plan_.get(), slot.plan.get(), bytes, cudaMemcpyHostToDevice, stream_));
  latest_ = {.shape = shape, .plan = LocatePlan(device_plan_.get(), shape), .stream = stream_};

  RETURN_IF_ERROR(replays ? Replay(latest_, plan, adapted) : program_.Launch(latest_, adapted));
  if (!shape.masked) RETURN_IF_CUDA_ERROR(cudaEventRecord(slot.ended.get(), stream_));
  return absl::OkStatus();
}

absl::Status StepRunner::SetMasks(std::span<const TokenMask> masks) {
  // Every earlier step has ended, so nothing reads the masks that these replace.
  PackMasks(masks, model_.vocab_size(), reinterpret_cast<uint32_t*>(host_masks_.get()));
  RETURN_IF_CUDA_ERROR(
      cudaMemcpyAsync(device_masks_.get(), host_masks_.get(),
                      masks.size() * MaskWords(model_.vocab_size()) * sizeof(uint32_t),
                      cudaMemcpyHostToDevice, mask_stream_.get()));
  RETURN_IF_CUDA_ERROR(cudaEventRecord(masks_arrived_.get(), mask_stream_.get()));
  RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(stream_, masks_arrived_.get()));
  latest_.plan.masks = reinterpret_cast<const uint32_t*>(device_masks_.get());
  latest_.overlap = false;
  RETURN_IF_ERROR(program_.LaunchSampler(latest_));
  RETURN_IF_CUDA_ERROR(cudaEventRecord(slots_[waited_ % 2].ended.get(), stream_));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<SampleResult>> StepRunner::Wait() {
  RETURN_IF_ERROR(model_.CheckWait(in_flight()));
  const Slot& slot = slots_[waited_++ % 2];
  RETURN_IF_ERROR(ToStatus(cudaEventSynchronize(slot.ended.get()), "running a step"));
  const auto* results = reinterpret_cast<const SampleResult*>(slot.results.get());
  return std::vector<SampleResult>(results, results + slot.samples);
}

}  // namespace parley::cuda
