#pragma once

#include "kernels/cuda/device_plan.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/row_groups.h"
#include "kernels/ops.h"

namespace parley::cuda {

// An RMS norm whose two halves are in the products on either side of it. The one that writes the
// residual also writes residual * gain and each tile's sum of squares; the next one multiplies its
// results by 1 / rms.
struct SplitNorm {
  FloatRows squares;  // [rows, tiles]; null where there is no such norm.
  float inverse_width = 0;
  float epsilon = 0;
};

// One adapter's part in a product, in the order of the packed outputs. Any may be null.
struct OutputAdapter {
  int rank = 0;
  int outputs = 0;
  const Bf16* up = nullptr;  // [rank, outputs]
  const float* bias = nullptr;
  const float* scale = nullptr;
};

// What becomes of the sums. Vectors are in the order of the packed outputs, and may be null.
struct LinearEpilogue {
  enum class Kind {
    kFloat,       // To `floats`; with `next_norm`, also times `gain` to `tiled`.
    kActivation,  // To `tiled`.
    kGated,       // To `tiled`. Outputs come in fours: two gates, then their two values.
    kAttention,   // Q to `queries`, K and V to `kv`; `gain` is that of the Q and K norms.
  };
  Kind kind = Kind::kFloat;

  SplitNorm input_norm;
  const float* row_scales = nullptr;
  InputRounding input_rounding;  // Gives the scale of inputs that came as a ByteCopy.
  const float* output_scales = nullptr;
  const float* bias = nullptr;
  const float* gain = nullptr;

  const OutputAdapter* adapters = nullptr;  // By RowPlace::adapter; null if none changes it.
  const float* low_rank = nullptr;          // [rows, kMaxAdapterRank]: the inputs times `down`.

  FloatRows floats;
  bool accumulate = false;
  SplitNorm next_norm;

  TiledRows tiled;
  ByteCopy byte_copy;
  Activation activation = Activation::kSilu;

  Bf16* queries = nullptr;  // [rows, query_heads, padded_dim]
  KvLayer kv;
  const float* rope = nullptr;  // [positions, padded_dim / 2] of cosine and sine
  float query_epsilon = 0;
  float key_epsilon = 0;
  unsigned long long* clipped = nullptr;  // Counts values beyond FP8's range.
};

// Where the portable kernel's blocks leave their parts of a sum.
struct PartsWorkspace {
  static constexpr int kRows = 64;
  static constexpr int kFloats = 2 * kMultiprocessors * kRows * kTileFeatures;

  float* sums = nullptr;
  unsigned* finished = nullptr;  // [kMultiprocessors]; zero between launches.
};

struct LinearArgs {
  PackedWeights weights;
  TiledRows input;  // FP8 or INT8 for plain weights of that type, BF16 otherwise.
  OutlierLists outliers;
  bool sample_rows = false;  // There is a row for each sample, not for each token.
  RowGroups groups;          // With no list, all rows meet one matrix.
  LinearEpilogue epilogue;
  PartsWorkspace workspace;
};

cudaError_t LaunchPlainLinear(const LinearArgs& args, const Step& step);
cudaError_t LaunchGroupedLinear(const LinearArgs& args, const Step& step);
cudaError_t LaunchPersistentLinear(const LinearArgs& args, const Step& step);
cudaError_t LaunchListedLinear(const LinearArgs& args, const Step& step);
cudaError_t LaunchPortableLinear(const LinearArgs& args, const Step& step);  // Takes no kFp8.

// The norm of a head that is wider than a tile needs a kernel of its own after the product.
struct WideHeadArgs {
  FloatRows input;          // In the order of the packed outputs.
  LinearEpilogue epilogue;  // kAttention, with the gains as `output_scales`.
};

cudaError_t LaunchWideHeads(const WideHeadArgs& args, const Step& step);

}  // namespace parley::cuda
