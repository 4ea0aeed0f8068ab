#pragma once

#include <memory>

#include "worker/checkpoint/formats/format.h"
#include "worker/checkpoint/tensor_set.h"
#include "worker/model/round_to_nearest.h"
#include "worker/model/weight_source.h"

namespace parley {

// `format` is null for a float checkpoint. The layers' float weights become `target`.
std::unique_ptr<WeightSource> MakeCheckpointSource(TensorSet tensors,
                                                   std::unique_ptr<WeightFormat> format,
                                                   TargetKind target);

}  // namespace parley
