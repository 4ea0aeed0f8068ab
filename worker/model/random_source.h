#pragma once

#include <memory>

#include "worker/checkpoint/settings.h"
#include "worker/model/round_to_nearest.h"
#include "worker/model/weight_source.h"

namespace parley {

struct RandomKind {
  // The kinds that only a checkpoint can hold, each made from the target that it names.
  enum class Variant {
    kNone,
    kActOrder,   // kInt4
    kTable,      // kInt4
    kFp8Blocks,  // kFp8
  };

  TargetKind target = TargetKind::kBf16;
  Variant variant = Variant::kNone;
  bool static_input_scales = false;
};

// What a checkpoint with this quantization_config would hold. Refusals go to its status.
RandomKind ReadRandomKind(const Settings& declared);

// Bell-shaped weights for benchmarks, the same on every run and in every layer. They are scaled so
// that a product keeps the size of its input.
std::unique_ptr<WeightSource> MakeRandomSource(RandomKind kind);

}  // namespace parley
