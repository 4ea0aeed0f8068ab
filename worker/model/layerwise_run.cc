#include "worker/model/layerwise_run.h"

#include <numeric>

#include "common/status.h"
#include "kernels/devices.h"
#include "worker/model/scoring.h"

namespace parley {

std::vector<Op> CutToTokens(std::vector<Op> input_ops, std::span<const int32_t> tokens) {
  std::shared_ptr<const Weights>& table = std::get<EmbedOp>(input_ops.front()).table;
  const std::vector<Bf16>& values = std::get<DenseWeights>(table->data).values;
  DenseWeights cut;
  for (const int64_t token : tokens) {
    const auto row = values.begin() + token * table->inputs;
    cut.values.insert(cut.values.end(), row, row + table->inputs);
  }
  table = std::make_shared<Weights>(
      Weights{static_cast<int>(tokens.size()), table->inputs, std::move(cut)});
  return input_ops;
}

// The residual stream comes in as two tables, with a row for each token, whose sum has 16 bits of
// precision.
absl::StatusOr<LayerwiseRun::Stage> LayerwiseRun::OpenStage() const {
  Stage stage;
  ASSIGN_OR_RETURN(stage.backend, OpenBackend({.device = Device::kCpu}));
  stage.buffers = decoder_.AddBuffers(*stage.backend);
  if (residual_.empty()) return stage;
  std::vector<float> rest = residual_;
  for (const bool accumulate : {false, true}) {
    DenseWeights part;
    for (float& value : rest) value -= ToFloat(part.values.emplace_back(ToBf16(value)));
    const auto table = std::make_shared<Weights>(
        Weights{static_cast<int>(tokens_.size()), decoder_.config().hidden_size, std::move(part)});
    RETURN_IF_ERROR(stage.backend->Append(
        EmbedOp{.table = table, .output = stage.buffers.residual, .accumulate = accumulate}));
  }
  return stage;
}

absl::Status LayerwiseRun::Run(const Stage& stage, std::span<const Op> ops, bool with_logits) {
  const auto rows = static_cast<int>(tokens_.size());
  Backend& backend = *stage.backend;
  RETURN_IF_ERROR(AppendAll(ops, backend));
  RETURN_IF_ERROR(ReserveOneSequence(backend, rows, rows).status());
  RETURN_IF_ERROR(
      RunChunk(backend, tokens_, 0, std::vector<int32_t>(with_logits ? rows : 0)).status());
  ASSIGN_OR_RETURN(residual_, backend.ReadBuffer(stage.buffers.residual, rows));
  return absl::OkStatus();
}

absl::Status LayerwiseRun::RunInput() {
  ASSIGN_OR_RETURN(const Stage stage, OpenStage());
  ASSIGN_OR_RETURN(std::vector<Op> ops, decoder_.InputOps(stage.buffers));
  ops = CutToTokens(std::move(ops), tokens_);
  std::iota(tokens_.begin(), tokens_.end(), 0);
  return Run(stage, ops, /*with_logits=*/false);
}

absl::StatusOr<std::vector<Op>> LayerwiseRun::RunLayer(int layer) {
  ASSIGN_OR_RETURN(const Stage stage, OpenStage());
  ASSIGN_OR_RETURN(std::vector<Op> ops, decoder_.LayerOps(layer, stage.buffers));
  std::get<ToAttention>(std::get<LinearOp>(ops.front()).output).layer = 0;
  RETURN_IF_ERROR(Run(stage, ops, /*with_logits=*/false));
  return ops;
}

absl::StatusOr<std::vector<float>> LayerwiseRun::RunOutput() {
  ASSIGN_OR_RETURN(const Stage stage, OpenStage());
  ASSIGN_OR_RETURN(const std::vector<Op> ops, decoder_.OutputOps(stage.buffers));
  RETURN_IF_ERROR(Run(stage, ops, /*with_logits=*/true));
  return stage.backend->ReadLogits(static_cast<int>(tokens_.size()));
}

}  // namespace parley
