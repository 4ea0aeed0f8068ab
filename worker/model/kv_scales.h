#pragma once

#include <vector>

#include "worker/model/decoder.h"
#include "worker/model/loader.h"

namespace parley {

// The scales of each layer's FP8 cache: the checkpoint's, or else measured as model.options say.
absl::StatusOr<std::vector<KvScales>> ChooseKvScales(const LoadedModel& model, Decoder& decoder,
                                                     const RankReading& reading);

}  // namespace parley
