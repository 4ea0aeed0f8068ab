#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/row_preparer.cuh"

namespace parley::cuda {
namespace prepare {
namespace {

using NormKind = PrepareArgs::NormKind;
using Slots = PrepareArgs::Slots;
using Target = PrepareArgs::Target;

template <Extra kNeeded>
struct AnyCase {
  static constexpr Extra kExtra = kNeeded;
  __device__ static const PrepareArgs& Narrow(const PrepareArgs& args) { return args; }
};

// A short kernel spends much of its time fetching instructions, so the usual cases have their own:
// an RMS norm, or rounding alone, with no adapter. The arithmetic is the same.
template <Slots kSlots, bool kNorms = true>
struct UsualCase {
  static constexpr Extra kExtra = Extra::kSlots;

  __device__ static PrepareArgs Narrow(PrepareArgs args) {
    args.slots = kSlots;
    args.bias = nullptr;
    if (kSlots != Slots::kNone) args.order = nullptr;
    args.adapters = nullptr;
    args.adapters_only = false;
    args.add_to = {};
    if constexpr (kNorms) {
      __builtin_assume(args.float_input.data != nullptr && args.gain != nullptr);
    } else {
      args.float_input = {};
      args.gain = nullptr;
      args.norm = NormKind::kNone;
    }
    __builtin_assume(args.target != Target::kFloat && args.norm != NormKind::kLayer);
    return args;
  }
};

template <typename Case, int kVectors>
__global__ void __launch_bounds__(kThreads)
    Prepare(const __grid_constant__ PrepareArgs any, const RowSet rows, const bool rehearses) {
  const PrepareArgs& args = Case::Narrow(any);
  LetNextKernelStart();
  if (blockIdx.x > 0 && blockIdx.x >= *rows.count) return;
  AfterRehearsal(rehearses, [&](bool is_real) {
    RowPreparer<kVectors, Case::kExtra>(args, rows, is_real).Run();
  });
}

Grid GridFor(const PrepareArgs& args, int rows) {
  // Only one block may add up a row's experts.
  const int most_blocks = args.slots == Slots::kSum ? 1 : CeilDiv(2 * kMultiprocessors, rows);
  const int blocks_a_row = std::clamp(CeilDiv(args.max_rank, kWarps), 1, most_blocks);
  const bool spreads = args.slots == Slots::kKeep || (args.slots == Slots::kFill && rows <= 16);
  return {.blocks = dim3(rows, blocks_a_row, spreads ? args.routing.groups.per_row : 1),
          .threads = kThreads,
          .shared_bytes = args.order || args.max_rank > 0 ? args.width * 2 : 0};
}

// With the first of these numbers of vectors that holds a row.
template <typename Case, int kVectors, int... kMore>
cudaError_t LaunchCase(const PrepareArgs& args, const Step& step) {
  if constexpr (sizeof...(kMore) > 0) {
    if (args.width > kVectors * kSweep) return LaunchCase<Case, kMore...>(args, step);
  }
  const RowSet rows = step.Rows(args.sample_rows);
  const Grid grid = GridFor(args, rows.capacity);
  // The others start while a product keeps memory busy, which makes a rehearsal too slow.
  const bool rehearses = args.slots == Slots::kFill && HasTimeToRehearse(step, grid.blocks);
  return Launch<Prepare<Case, kVectors>>(step, grid, args, rows, rehearses);
}

}  // namespace
}  // namespace prepare

cudaError_t LaunchPrepare(const PrepareArgs& args, const Step& step) {
  using namespace prepare;
  constexpr int kMost = kMaxPreparedWidth / kSweep;
  if (args.outliers.entries) return LaunchCase<AnyCase<Extra::kOutliers>, 4, 16, kMost>(args, step);

  const bool is_plain = !args.adapters && args.target != Target::kFloat;
  const bool is_rms = args.norm == NormKind::kRms || args.norm == NormKind::kSplitRms;
  if (is_plain && is_rms && args.width <= 8 * kSweep) {
    if (args.slots == Slots::kFill) return LaunchCase<UsualCase<Slots::kFill>, 2, 8>(args, step);
    if (args.slots == Slots::kNone) return LaunchCase<UsualCase<Slots::kNone>, 2, 4, 8>(args, step);
    if (!args.order) return LaunchCase<UsualCase<Slots::kSum>, 2, 8>(args, step);
  }
  if (args.slots != Slots::kNone) {
    return LaunchCase<AnyCase<Extra::kSlots>, 2, 6, kMaxExpertWidth / kSweep>(args, step);
  }
  if (is_plain && args.norm == NormKind::kNone && args.bf16_input.data &&
      args.width <= 16 * kSweep) {
    return LaunchCase<UsualCase<Slots::kNone, false>, 4, 16>(args, step);
  }
  return LaunchCase<AnyCase<Extra::kNone>, 4, 8, 16, kMost>(args, step);
}

}  // namespace parley::cuda
