#pragma once

#include "kernels/cuda/device_plan.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/routing.h"

// Operations that take one row at a time.
namespace parley::cuda {

struct EmbedArgs {
  PackedWeights table;  // BF16
  bool by_position = false;
  int position_offset = 0;
  bool accumulate = false;
  float scale = 1;
  int width = 0;
  FloatRows output;
  const int32_t* drawn_tokens = nullptr;  // Replace the plan's pending tokens, in the plan too.
  int first_token = 0;                    // Of the table. Tokens outside it have rows of zeros.
  int entries = 0;
};

cudaError_t LaunchEmbed(const EmbedArgs& args, const Step& step);

// Moves the row of sample i to row i. No sample's row may be below its own number.
struct GatherArgs {
  FloatRows floats;  // One of these two.
  TiledRows tiled;
  int row_bytes = 0;
};

cudaError_t LaunchGather(const GatherArgs& args, const Step& step);

inline constexpr int kMaxPreparedWidth = 32768;

// One adapter's part in a product's input.
struct InputAdapter {
  const float* gain = nullptr;  // If set, this and `bias` replace the norm's.
  const float* bias = nullptr;
  int rank = 0;
  const Bf16* down = nullptr;  // [rank, width]
};

// Makes a product's input where the kernel before could not: gathers, normalizes and rounds rows.
struct PrepareArgs {
  enum class NormKind {
    kNone,
    kRms,
    kLayer,
    kSplitRms,  // Multiplies by the gain, and leaves 1 / rms in `row_scales` for the product.
  };
  enum class Target { kFloat, kBf16, kFp8, kInt8 };
  // Around a mixture of experts.
  enum class Slots {
    kNone,
    kFill,  // Each row goes to the slots of its choices.
    kKeep,  // From a slot to the same slot.
    kSum,   // First, `float_input` (+)= the weighted sum of each row's slots in `expert_outputs`.
  };

  bool HasFixedScale() const { return rounding.first.fixed_scale != 0; }
  bool IsStaticFp8() const { return target == Target::kFp8 && HasFixedScale(); }

  FloatRows float_input;  // One of these two.
  TiledRows bf16_input;
  int width = 0;
  bool sample_rows = false;  // Output row i comes from the row of sample i.

  NormKind norm = NormKind::kNone;
  float epsilon = 0;
  const float* gain = nullptr;
  const float* bias = nullptr;

  Target target = Target::kBf16;  // kFloat writes over `float_input`.
  FloatRows add_to;               // If set, kFloat adds to this instead.
  TiledRows output;
  const int32_t* order = nullptr;  // For kBf16: the input that each column of the output takes.
  InputRounding rounding;          // For 8 bits.
  float* row_scales = nullptr;
  float outlier_threshold = 0;  // For kInt8 with `outliers`.
  OutlierLists outliers;

  const InputAdapter* adapters =
      nullptr;  // By RowPlace::adapter; null if none changes the product.
  int max_rank = 0;
  float* low_rank = nullptr;  // [rows, kMaxAdapterRank]
  // The output is there already, so only a row whose adapter has its own norm is stored.
  bool adapters_only = false;

  Slots slots = Slots::kNone;
  Routing routing;
  FloatRows expert_outputs;
  bool accumulates = false;
};

cudaError_t LaunchPrepare(const PrepareArgs& args, const Step& step);

}  // namespace parley::cuda
