#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/loader.h"
#include "worker/model/scoring.h"

namespace parley {

// The few tokens that CompareKernels uses.
std::vector<int32_t> ProbeTokens(int vocab_size);

// Of the first layer, with a row for each of those tokens.
struct LayerOutputs {
  std::vector<float> attention;
  std::vector<float> activation;  // The MLP's, or the output of its experts.
  bool from_experts = false;
};

// On the CPU's portable kernels, from the model's files.
absl::StatusOr<LayerOutputs> RunPlainKernels(const LoadedModel& model,
                                             const std::optional<PlacedAdapter>& adapter);

// Runs the first layer on the bench, and returns the larger relative error of its two outputs
// against `plain`. NaN if they are not finite.
absl::StatusOr<float> CompareKernels(const LoadedModel& model, const Workbench& bench,
                                     const std::optional<PlacedAdapter>& adapter,
                                     const LayerOutputs& plain);

}  // namespace parley
