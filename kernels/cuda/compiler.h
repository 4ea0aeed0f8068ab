#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/experts.h"
#include "kernels/cuda/program.h"
#include "kernels/cuda/rank_linker.h"
#include "kernels/cuda/weight_loader.h"
#include "kernels/model_shape.h"

namespace parley::cuda {

// One KV page across all layers.
int64_t PageBytes(const ModelShape& shape);

// Turns a model's operations into kernels, fusing across them where it can.
class Compiler {
 public:
  // `shape` has checked each operation before it comes here. The arenas must outlive the program.
  Compiler(const ModelShape& shape, bool portable, DeviceArena& weight_memory,
           DeviceArena& step_memory, cudaStream_t stream);

  // For a rank of several. The collective must outlive the program.
  void UseCollective(Collective& collective) { rank_linker_.emplace(collective, step_memory_); }

  // Packs the operation's weights.
  absl::Status Append(const Op& op);

  // Allocates activations for the shape's limits, and lists the kernels. Call it once.
  absl::StatusOr<Program> Link();

  // What the operations came with. Link leaves adapters to AdapterTables.
  ModelAdapter AppendedAdapter(int32_t index) const;

 private:
  struct LoadedOp {
    Op op;                  // Without its host weights.
    LoadedWeights weights;  // For experts, the router.
    LoadedExperts experts;
    int table_entries = 0;
  };

  absl::Status CheckSupported(const Op& op) const;

  int MaxRows() const { return std::max(shape_.limits().rows, shape_.limits().samples); }
  absl::Status AllocateActivations();
  absl::Status AllocateWorkspaces();
  absl::StatusOr<const float*> RopeTable(const std::shared_ptr<const Rope>& rope);
  absl::Status SetSource(BufferId input, const std::optional<Norm>& norm, PrepareArgs& args);
  // Has the last kernel, if it is a product that can, do the first half of this norm.
  bool SplitNormWithLast(const PrepareArgs& prepare, LinearArgs& args);
  // Has the last kernel, if it is one that can, write this product's input in 8 bits.
  absl::StatusOr<bool> RoundWithLast(const PrepareArgs& prepare, LinearArgs& args);
  // Adds the kernel, as part of the last one if that only sums experts into its input.
  void AddPrepare(PrepareArgs prepare);
  absl::Status LinkInput(const LinearOp& op, const LoadedWeights& weights, LinearArgs& args);
  absl::Status LinkAttentionOutput(const ToAttention& to, const OutputOrder& order,
                                   LinearEpilogue& epilogue);
  // Moves the epilogue of a product whose heads span tiles to a kernel of its own.
  absl::StatusOr<WideHeadArgs> SplitOffHeads(LinearArgs& args);
  void ListGathers();
  absl::Status Link(const EmbedOp& op, const LoadedOp& loaded);
  absl::Status Link(const NormOp& op, const LoadedOp& loaded);
  absl::Status Link(const LinearOp& op, const LoadedOp& loaded);
  absl::Status Link(const AttentionOp& op, const LoadedOp& loaded);
  absl::Status Link(const ExpertsOp& op, const LoadedOp& loaded);
  absl::Status Link(const SumRanksOp& op, const LoadedOp& loaded);

  const ModelShape& shape_;
  DeviceArena& weight_memory_;
  DeviceArena& step_memory_;
  cudaStream_t stream_;
  WeightLoader loader_;
  std::vector<LoadedOp> ops_;
  std::vector<std::pair<std::weak_ptr<const Weights>, LoadedWeights>> embedding_tables_;
  std::map<const Rope*, const float*> rope_tables_;

  Program program_;
  KvLayer last_layer_;
  TiledRows prepared_;
  float* row_scales_ = nullptr;
  float* low_rank_ = nullptr;
  TiledRows gained_;  // The two outputs of a split norm's first half.
  float* squares_ = nullptr;
  std::map<std::pair<int, PrepareArgs::Target>, TiledRows> byte_copies_;  // By width and type.
  std::map<int, OutlierLists> outliers_;                                  // By width.
  FloatRows wide_heads_;
  std::optional<ExpertLinker> expert_linker_;
  std::optional<RankLinker> rank_linker_;
  Bf16* queries_ = nullptr;
  AttentionWorkspace attention_workspace_;
  PartsWorkspace parts_workspace_;
};

}  // namespace parley::cuda
