#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/routing.cuh"
#include "kernels/cuda/rows.h"
#include "kernels/numeric.h"
#include "kernels/ops.h"

// What a block of the Prepare kernel does with its row.
namespace parley::cuda::prepare {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / 32;
inline constexpr int kSweep = kThreads * 4;
static_assert(kThreads == kMaxExperts);

// Each kReduction may be used once.
template <int kReduction, typename T, typename Combine>
__device__ T ReduceBlock(T value, Combine combine) {
  __shared__ T slots[kWarps];
  value = ReduceLanes(value, combine);
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = value;
  __syncthreads();
  return ReduceLanes(slots[threadIdx.x % kWarps], combine, kWarps);
}

// Each has kernels of its own, so that the others stay short.
enum class Extra { kNone, kSlots, kOutliers };

// Lists the outliers among a warp's run of a row. `before` has the counts of the runs before it.
inline __device__ __noinline__ void ListOutliers(float4 v, int column, float threshold,
                                                 const int* before, int runs, uint32_t* list) {
  const int lane = threadIdx.x % 32;
  int place = 0;
  for (int i = lane; i < runs; i += 32) place += before[i];
  place = 1 + __reduce_add_sync(kWholeWarp, place);
  for (const float value : {v.x, v.y, v.z, v.w}) {
    place += __popc(__ballot_sync(kWholeWarp, fabsf(value) >= threshold) & ((1u << lane) - 1));
  }
  for (const float value : {v.x, v.y, v.z, v.w}) {
    if (fabsf(value) >= threshold) list[place++] = PackBf16(0, value) | column;
    ++column;
  }
}

// A block takes a row, and each thread holds kVectors runs of four of its values. Where there are
// several blocks to a row, they share out an adapter's ranks and the first stores the row. Blocks
// along z share out its slots.
template <int kVectors, Extra kExtra>
class RowPreparer {
 public:
  __device__ RowPreparer(const PrepareArgs& args, const RowSet& rows, bool is_real)
      : args_(args), is_real_(is_real), row_(blockIdx.x) {
    place_ = args.sample_rows || args.adapters ? rows.places[row_] : RowPlace{.row = row_};
    if (args.adapters && place_.adapter >= 0) adapter_ = args.adapters[place_.adapter];
  }

  __device__ void Run() {
    const float* gain = adapter_.gain ? adapter_.gain : args_.gain;
    // Where registers allow, the gains come from memory while the kernel ahead ends.
    float4 gains[kVectors] = {};
    constexpr bool kHoldsGains = kVectors <= 8;
    if constexpr (kHoldsGains)
      ForEach([&](int i, int column) { gains[i] = LoadOr(gain, column, 1); });
    if (args_.order) ForEach([&](int, int column) { PrefetchToL2(args_.order + column); });
    if (Is(Slots::kSum)) LoadChoices();
    if (is_real_) WaitForKernelAhead();
    const bool stores = blockIdx.y == 0 && (!args_.adapters_only || adapter_.gain);
    const bool shrinks = blockIdx.y * kWarps < adapter_.rank;
    if (!stores && !shrinks) return;

    if (Is(Slots::kKeep)) ChooseSlots();
    if (Is(Slots::kKeep) && !EnterSlot(blockIdx.z)) return;
    if (!Is(Slots::kSum) || args_.accumulates) Load();
    if (Is(Slots::kFill)) ChooseSlots();
    if (Is(Slots::kSum)) AddSlots();
    float row_scale = 1;
    if (args_.norm != NormKind::kNone) {
      row_scale = Normalize(
          [&](int i, int column) { return kHoldsGains ? gains[i] : LoadOr(gain, column, 1); });
    }
    if (shrinks || args_.order) {
      ForEach([&](int i, int column) { Store(SharedMemory() + column * 2, PackBf16(values_[i])); });
      __syncthreads();
    }
    if (shrinks) Shrink(row_scale);
    if (!stores) return;

    const bool fills = Is(Slots::kFill);
#pragma unroll 1
    for (int i = blockIdx.z; i < (fills ? args_.routing.groups.per_row : blockIdx.z + 1);
         i += gridDim.z) {
      if (!fills || EnterSlot(i)) StoreRow(row_scale);
    }
  }

 private:
  using NormKind = PrepareArgs::NormKind;
  using Target = PrepareArgs::Target;
  using Slots = PrepareArgs::Slots;

  __device__ bool Is(Slots slots) const { return kExtra == Extra::kSlots && args_.slots == slots; }

  template <typename T>
  __device__ void Put(void* global, T value) const {
    if (is_real_) Store(global, value);
  }

  __device__ void StoreRow(float row_scale) {
    if (args_.target == Target::kFloat) {
      StoreFloats();
    } else if (args_.target == Target::kBf16) {
      StoreBf16();
    } else {
      if constexpr (kExtra == Extra::kOutliers) TakeOutliers();
      row_scale = StoreBytes();
    }
    if (args_.row_scales && threadIdx.x == 0) Put(args_.row_scales + row_, row_scale);
  }

  template <typename Function>
  __device__ static void ForEachBelow(int width, Function function) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int column = (i * kThreads + threadIdx.x) * 4;
      if (column < width) function(i, column);
    }
  }
  template <typename Function>
  __device__ void ForEach(Function function) const {
    ForEachBelow(args_.width, function);
  }
  // The scratch rows serve inputs of every width, so their padding is written each time.
  template <typename Function>
  __device__ void ForEachPadded(Function function) const {
    ForEachBelow(RoundUp(args_.width, kTileFeatures), function);
  }

  __device__ void Load() {
    if (args_.float_input.data) {
      const float* row = args_.float_input.Row(place_.row);
      ForEach([&](int i, int column) { values_[i] = LoadFresh<float4>(row + column); });
    } else {
      ForEach([&](int i, int column) {
        values_[i] = UnpackBf16(LoadFresh<uint2>(args_.bf16_input.At(place_.row, column * 2)));
      });
    }
  }

  // Gives lane i of each warp the row's i-th choice.
  __device__ void ChooseSlots() {
    const Routing& routing = args_.routing;
    const int lane = threadIdx.x % 32;
    if (Is(Slots::kFill) && gridDim.x == 1) {
      // One row needs no sorting, which saves a kernel.
      own_choice_ = ChooseExpertsTogether(routing, [&](int choice, int expert) {
        if (blockIdx.z == 0) Put(routing.groups.announced + choice, expert + kAnnouncedOffset);
      });
      own_choice_.slot = lane * kFewestGroupRows;
      if (threadIdx.x == blockIdx.z) {
        const int expert = own_choice_.expert;
        Put(routing.choices + lane, own_choice_);
        Put(routing.groups.list + lane, RowGroup{expert, own_choice_.slot, expert >= 0});
      }
    } else if (lane < routing.groups.per_row) {
      own_choice_ = LoadChoice(routing, row_, lane);
    }
    own_rounding_ = args_.rounding.For(own_choice_.expert);
  }

  // Makes that choice's slot this block's row. Returns false if another rank holds the expert.
  __device__ bool EnterSlot(int choice) {
    const auto of_choice = [&](auto own) { return __shfl_sync(kWholeWarp, own, choice); };
    place_.row = row_ = of_choice(own_choice_.slot);
    rounding_ = {of_choice(own_rounding_.fixed_scale), of_choice(own_rounding_.limit),
                 of_choice(own_rounding_.zero), 0};
    return of_choice(own_choice_.expert) >= 0;
  }

  // The experts' first product has waited for the choices.
  __device__ void LoadChoices() {
#pragma unroll
    for (int i = 0; i < kMaxExpertsPerRow; ++i) {
      if (i < args_.routing.groups.per_row) choices_[i] = LoadChoice(args_.routing, row_, i);
    }
  }

  // Two vectors at a time, with no branch between their loads, so that they overlap.
  __device__ void AddSlots() {
#pragma unroll
    for (int first = 0; first < kVectors; first += 2) {
      float4 outputs[2][kMaxExpertsPerRow] = {};
#pragma unroll
      for (int i = 0; i < 2 * kMaxExpertsPerRow; ++i) {
        const int column = ((first + i % 2) * kThreads + threadIdx.x) * 4;
        const ExpertChoice& choice = choices_[i / 2];
        if (column < args_.width && choice.expert >= 0) {
          outputs[i % 2][i / 2] = LoadFresh<float4>(args_.expert_outputs.Row(choice.slot) + column);
        }
      }
      float4 sums[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * kMaxExpertsPerRow; ++i) {
        sums[i % 2] = Fma(outputs[i % 2][i / 2], Splat(choices_[i / 2].weight), sums[i % 2]);
      }
      values_[first] = values_[first] + sums[0];
      values_[first + 1] = values_[first + 1] + sums[1];
    }
    if (row_ == 0 && threadIdx.x < kMaxExpertsPerRow)
      Put(args_.routing.groups.announced + threadIdx.x, 0);
    if (args_.target != Target::kFloat) StoreFloats();
  }

  __device__ void StoreFloats() {
    const bool adds = args_.add_to.data;
    float* row = (adds ? args_.add_to : args_.float_input).Row(row_);
    if (adds)
      ForEach(
          [&](int i, int column) { values_[i] = LoadFresh<float4>(row + column) + values_[i]; });
    ForEach([&](int i, int column) { Put(row + column, values_[i]); });
  }

  // Returns what must still multiply the row.
  template <typename GainAt>
  __device__ float Normalize(GainAt gain_at) {
    const float inverse_width = 1.0f / args_.width;
    if (args_.norm == NormKind::kLayer) {
      float sum = 0;
      ForEach([&](int i, int) { sum += SumOf(values_[i]); });
      const float mean = ReduceBlock<0>(sum, Sum()) * inverse_width;
      ForEach([&](int i, int) { values_[i] = values_[i] + Splat(-mean); });
    }
    float squares = 0;
    ForEach([&](int i, int column) {
      squares += SumOfSquares(values_[i]);
      values_[i] = values_[i] * gain_at(i, column);
    });
    const float scale = rsqrtf(fmaf(ReduceBlock<1>(squares, Sum()), inverse_width, args_.epsilon));
    if (args_.norm == NormKind::kSplitRms) return scale;
    const float* bias = adapter_.gain ? adapter_.bias : args_.bias;
    ForEach([&](int i, int column) {
      values_[i] = Fma(values_[i], Splat(scale), LoadOr(bias, column, 0));
    });
    return 1;
  }

  // A warp takes a rank.
  __device__ void Shrink(float row_scale) const {
    const auto* inputs = reinterpret_cast<const uint4*>(SharedMemory());
    for (int rank = blockIdx.y * kWarps + threadIdx.x / 32; rank < adapter_.rank;
         rank += gridDim.y * kWarps) {
      const auto* down = reinterpret_cast<const uint4*>(adapter_.down + rank * args_.width);
      float4 sums = Splat(0);
#pragma unroll 4
      for (int i = threadIdx.x % 32; i < args_.width / 8; i += 32) {
        const uint4 x = inputs[i], w = down[i];
        sums = Fma(UnpackBf16({x.x, x.y}), UnpackBf16({w.x, w.y}), sums);
        sums = Fma(UnpackBf16({x.z, x.w}), UnpackBf16({w.z, w.w}), sums);
      }
      const float sum = ReduceLanes(SumOf(sums), Sum());
      if (threadIdx.x % 32 == 0) args_.low_rank[row_ * kMaxAdapterRank + rank] = sum * row_scale;
    }
  }

  __device__ void StoreBf16() const {
    const auto* staged = reinterpret_cast<const uint16_t*>(SharedMemory());
    ForEachPadded([&](int i, int column) {
      uint2 packed = PackBf16(values_[i]);
      if (args_.order && column < args_.width) {
        const int4 from = *reinterpret_cast<const int4*>(args_.order + column);
        packed = {staged[from.x] | uint32_t{staged[from.y]} << 16,
                  staged[from.z] | uint32_t{staged[from.w]} << 16};
      }
      Put(args_.output.At(row_, column * 2), packed);
    });
  }

  // Moves them from the row to its list. Infinity stays too, so that the row's scale becomes NaN.
  __device__ void TakeOutliers() {
    __shared__ int counts[kVectors * kWarps];
    const float threshold = args_.outlier_threshold;
    const int warp = threadIdx.x / 32;
    uint32_t* list = args_.outliers.Row(row_);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 v = values_[i];
      int count = 0;
      for (const float value : {v.x, v.y, v.z, v.w}) count += fabsf(value) >= threshold;
      counts[i * kWarps + warp] = __reduce_add_sync(kWholeWarp, count);
    }
    __syncthreads();
    if (warp == 0) {
      int total = 0;
      for (int i = threadIdx.x; i < kVectors * kWarps; i += 32) total += counts[i];
      list[0] = __reduce_add_sync(kWholeWarp, total);
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int run = i * kWarps + warp;
      if (counts[run] == 0) continue;
      float4& v = values_[i];
      ListOutliers(v, (i * kThreads + threadIdx.x) * 4, threshold, counts, run, list);
      const auto rest = [&](float x) { return fabsf(x) >= threshold ? x * 0 : x; };
      v = {rest(v.x), rest(v.y), rest(v.z), rest(v.w)};
    }
  }

  // Returns the row's scale, which is NaN if the row is not finite: integers would lose that.
  __device__ float StoreBytes() const {
    const bool is_int8 = args_.target == Target::kInt8;
    float scale = rounding_.fixed_scale;
    if (scale == 0 || is_int8) {
      uint32_t bits = 0;  // As integers, NaN's are the largest.
      ForEach([&](int i, int) {
        const float4 v = values_[i];
        for (const float value : {v.x, v.y, v.z, v.w})
          bits = max(bits, __float_as_uint(value) & 0x7FFFFFFF);
      });
      const float largest = __uint_as_float(ReduceBlock<2>(bits, Max()));
      if (scale == 0)
        scale = fmaxf(fminf(largest, rounding_.limit) / (is_int8 ? 127 : kFp8Max), 1e-30f);
      if (!isfinite(largest)) scale = NAN;
    }
    const float inverse = 1 / scale;
    ForEachPadded([&](int i, int column) {
      const float4 v = values_[i] * inverse;
      Put(args_.output.At(row_, column), is_int8 ? PackInt8(v, rounding_.zero) : PackFp8(v));
    });
    return scale;
  }
  const PrepareArgs& args_;
  const bool is_real_;
  int row_;
  RowPlace place_;
  ExpertChoice own_choice_;
  ByteRounding own_rounding_;
  ByteRounding rounding_ = args_.rounding.first;
  ExpertChoice choices_[kMaxExpertsPerRow];
  InputAdapter adapter_;
  float4 values_[kVectors] = {};
};

}  // namespace parley::cuda::prepare
