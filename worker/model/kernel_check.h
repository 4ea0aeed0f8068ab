#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/loader.h"
#include "worker/model/scoring.h"

namespace parley {

// The few tokens that CompareKernels uses.
std::vector<int32_t> ProbeTokens(int vocab_size);

// A decoder's input operations, with the table cut down to those.
std::vector<Op> CutToProbeTokens(std::vector<Op> input_ops);

// Runs the first layer on the bench and on the CPU's portable kernels, and returns the larger
// relative error of its attention output and its MLP activations, or its experts' output. NaN if
// they are not finite.
absl::StatusOr<float> CompareKernels(const LoadedModel& model, const Workbench& bench,
                                     const std::optional<PlacedAdapter>& adapter);

}  // namespace parley
