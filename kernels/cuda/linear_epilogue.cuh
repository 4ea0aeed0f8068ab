#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/linear.h"
#include "kernels/cuda/linear_outliers.cuh"

namespace parley::cuda {

// kCount rows, `stride` apart. Those from `end` on do not exist.
template <int kCount>
struct RowBatch {
  int first;
  int stride;
  int end;
  int done = 0;  // How many of the warp's rows came before.

  __device__ bool Exists(int i) const { return first + i * stride < end; }
  // Among the warp's rows.
  __device__ int Index(int i) const { return done + (i == 0 || Exists(i) ? i : 0); }

  // Calls function(i, row) on each. A branch between them would keep their latencies from
  // overlapping, so the first stands in for those that do not exist, and is stored again.
  template <typename Function>
  __device__ void ForAll(Function function) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) function(i, i == 0 || Exists(i) ? first + i * stride : first);
  }
  __device__ RowBatch Next() const { return {first + kCount * stride, stride, end, done + kCount}; }
};

// Calls function(row, pair) on a thread's sums, which are two neighbouring outputs of some rows.
template <int kSums, typename Function>
__device__ void ForEachSumPair(const float (&sums)[kSums], Function function, int first_row = 0,
                               int rows = 2 * kSums) {
#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    if (i * 4 < first_row || i * 4 >= first_row + rows) continue;
    function(i / 2 * 8 + static_cast<int>(threadIdx.x % 4) * 2 + i % 2,
             float2{sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]});
  }
}

__device__ inline int FirstOutputOfPair() { return threadIdx.x / 4 * 2; }

__device__ inline RowGroup LoadGroup(const RowGroups& groups, int entry) {
  if (!groups.is_ready) WaitForKernelAhead();
  const int4 group = LoadFresh<int4>(groups.list + entry);
  return {group.x, group.y, group.z, group.w};
}

// Gives lane i of a warp what multiplies all the sums of the batch's row i.
template <int kCount>
__device__ float RowScales(const LinearEpilogue& epilogue, const RowBatch<kCount>& rows,
                           int matrix) {
  if (epilogue.input_rounding.first.fixed_scale != 0)
    return epilogue.input_rounding.For(matrix).fixed_scale;
  const int lane = threadIdx.x % 32;
  const SplitNorm& norm = epilogue.input_norm;
  if (!norm.squares.data) {
    const int row = rows.first + lane * rows.stride;
    return epilogue.row_scales && row < rows.end ? LoadFresh<float>(epilogue.row_scales + row) : 1;
  }
  float sums[kCount] = {};
#pragma unroll 1
  for (int tile = lane; tile < norm.squares.stride; tile += 32) {
    rows.ForAll([&](int i, int row) {
      sums[i] += LoadFresh<float>(norm.squares.data +
                                  (min(row, rows.end - 1) * norm.squares.stride + tile));
    });
  }
  float own = 0;
  rows.ForAll([&](int i, int) {
    const float sum = ReduceLanes(sums[i], Sum());
    if (lane == i) own = sum;
  });
  return rsqrtf(fmaf(own, norm.inverse_width, norm.epsilon));
}

// Inlined, since a kernel that makes calls can neither trade registers among its warps nor keep its
// addresses in uniform ones.
__device__ __forceinline__ float4 Adapt(const OutputAdapter* adapter, const float* low_rank,
                                        int output, float4 y) {
  const Bf16* up = adapter->up + output;
  for (int first = 0; first < adapter->rank; first += 32) {
    const float own = LoadFresh<float>(low_rank + first + threadIdx.x % 32);
#pragma unroll 4
    for (int i = 0; i < min(32, adapter->rank - first); ++i, up += adapter->outputs) {
      y = Fma(UnpackBf16(*reinterpret_cast<const uint2*>(up)),
              Splat(__shfl_sync(kWholeWarp, own, i)), y);
    }
  }
  return (y + LoadOr(adapter->bias, output, 0)) * LoadOr(adapter->scale, output, 1);
}

// Touches what the epilogue will, so that it waits neither for memory nor for address translation.
__device__ inline void PrefetchDestination(const LinearEpilogue& epilogue, const RowPlace* places,
                                           int tile, int first_row, int rows, int thread) {
  if (thread >= rows) return;
  const int row = first_row + thread;
  const PaddedHeads& heads = epilogue.kv.heads;
  if (epilogue.accumulate) {
    for (int i = 0; i < kTileFeatures; i += 32) {
      PrefetchToL2(epilogue.floats.Row(row) + tile * kTileFeatures + i);
    }
  } else if (epilogue.kind == LinearEpilogue::Kind::kAttention &&
             (tile + 1) * kTileFeatures > heads.query_heads * heads.padded_dim) {
    PrefetchToL2(epilogue.kv.Tile(places[row].page, 0, false));
  }
}

// Finishes a tile's rows. A warp takes a row's 128 sums, four to a lane.
template <int kCount>
class RowFinisher {
 public:
  using Batch = RowBatch<kCount>;
  using Values = float4[kCount];

  // `weight_tile` counts through the whole stack, if there is one; `matrix` is -1 if not.
  // `rows` is the warp's first batch.
  __device__ RowFinisher(const LinearEpilogue& epilogue, const RowPlace* places, const Batch& rows,
                         int tile, int weight_tile, int matrix = -1)
      : e_(epilogue),
        places_(places),
        tile_(tile),
        weight_tile_(weight_tile),
        matrix_(matrix),
        lane_(Keep(threadIdx.x % 32)) {
    const int row = rows.first + lane_ * rows.stride;
    if (e_.kind == Kind::kAttention && row < rows.end) {
      own_place_ = *reinterpret_cast<const int2*>(places + row);
    }
  }

  __device__ void LoadConstants() {
    scales_ = LoadOr(e_.output_scales, weight_tile_ * kTileFeatures + lane_ * 4, 1);
    bias_ = LoadOr(e_.bias, Output(), 0);
    gain_ = LoadOr(e_.gain, Output(), 1);
    rounding_ = e_.byte_copy.rounding.For(matrix_);
    if (e_.kv.fp8_scales) {
      const int heads = 2 * e_.kv.heads.kv_heads;
      rounding_.inverse = e_.kv.fp8_scales[heads + min(max(KvHead(), 0), heads - 1)];
    }
  }

  // The residual, or two cosines and sines. Apart from Finish, so that it can be done ahead.
  __device__ void LoadOperands(const Batch& rows, Values& operands) const {
    rows.ForAll([&](int i, int) { operands[i] = Splat(0); });
    if (!rows.Exists(0)) return;
    if (e_.rope) {
      const int padded_dim = e_.kv.heads.padded_dim;
      const float* rope = e_.rope + (Output() & (padded_dim - 1));
      rows.ForAll([&](int i, int row) {
        operands[i] = LoadFresh<float4>(rope + Position(rows, i) * padded_dim);
      });
    } else if (e_.accumulate) {
      rows.ForAll(
          [&](int i, int row) { operands[i] = LoadFresh<float4>(e_.floats.Row(row) + Output()); });
    }
  }

  // Goes through `rows` and the batches after it, up to kRows rows in all. `operands` are the first
  // batch's, `row_scales` come from RowScales, and load_sums(batch, y) gives the sums.
  // add_terms(batch, y) may add to them once they are scaled.
  template <int kRows, typename LoadSums, typename AddTerms = NoTerms>
  __device__ void FinishAll(Batch rows, Values& operands, float row_scales, LoadSums load_sums,
                            AddTerms&& add_terms = NoTerms()) const {
#pragma unroll 1
    for (; rows.Exists(0); rows = rows.Next()) {
      Values y, next_operands = {};
      if constexpr (kRows > kCount) LoadOperands(rows.Next(), next_operands);
      load_sums(rows, y);
      rows.ForAll(
          [&](int i, int) { y[i] = y[i] * __shfl_sync(kWholeWarp, row_scales, rows.Index(i)); });
      add_terms(rows, y);
      Finish(rows, operands, y);
      if constexpr (kRows == kCount) break;
      rows.ForAll([&](int i, int) { operands[i] = next_operands[i]; });
    }
  }

 private:
  using Kind = LinearEpilogue::Kind;

  __device__ void Finish(const Batch& rows, const Values& operands, Values& y) const {
    rows.ForAll([&](int i, int) { y[i] = Fma(y[i], scales_, bias_); });
    if (e_.adapters) [[unlikely]] {
      rows.ForAll([&](int i, int row) {
        const int adapter = places_[row].adapter;
        if (adapter < 0) return;
        y[i] = Adapt(e_.adapters + adapter, e_.low_rank + row * kMaxAdapterRank, Output(), y[i]);
      });
    }
    if (e_.kind == Kind::kFloat) {
      StoreFloats(rows, operands, y);
    } else if (e_.kind == Kind::kAttention) {
      StoreHeads(rows, operands, y);
    } else {
      StoreActivated(rows, y);
    }
  }

  __device__ int Output() const { return tile_ * kTileFeatures + lane_ * 4; }

  // Counts the keys' heads, then the values'. Negative for a query.
  __device__ int KvHead() const {
    return (Output() >> (__ffs(e_.kv.heads.padded_dim) - 1)) - e_.kv.heads.query_heads;
  }
  __device__ int Position(const Batch& rows, int i) const {
    return __shfl_sync(kWholeWarp, own_place_.x, rows.Index(i));
  }

  __device__ static float TimesSigmoid(float x, float of) {
    return x * Reciprocal(1 + Exp2(of * -1.44269504f));
  }

  // Of each row's first two values.
  __device__ void Activate(const Batch& rows, Values& y) const {
    const auto apply = [&](auto function) {
      rows.ForAll([&](int i, int) { y[i].x = function(y[i].x), y[i].y = function(y[i].y); });
    };
    if (e_.activation == Activation::kSilu) {
      apply([](float x) { return TimesSigmoid(x, x); });
    } else if (e_.activation == Activation::kGeluTanh) {
      apply([](float x) { return TimesSigmoid(x, 1.59576912f * fmaf(0.044715f * x * x, x, x)); });
    } else if (e_.activation == Activation::kGelu) {
      apply([](float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); });
    } else {
      apply([](float x) { return x < 0 ? 0 : x; });  // fmaxf would hide a NaN.
    }
  }

  __device__ void StoreActivated(const Batch& rows, Values& y) const {
    Activate(rows, y);
    if (e_.kind == Kind::kGated) {
      StoreRounded(e_.tiled, e_.byte_copy, rounding_, [&](auto store) {
        rows.ForAll([&](int i, int row) {
          store(row, Output() / 2, PackBf16(y[i].x * y[i].z, y[i].y * y[i].w));
        });
      });
      return;
    }
    rows.ForAll([&](int i, int) { y[i] = {y[i].z, y[i].w, y[i].x, y[i].y}; });
    Activate(rows, y);
    StoreRounded(e_.tiled, e_.byte_copy, rounding_, [&](auto store) {
      rows.ForAll([&](int i, int row) {
        store(row, Output(), PackBf16(float4{y[i].z, y[i].w, y[i].x, y[i].y}));
      });
    });
  }

  __device__ void StoreFloats(const Batch& rows, const Values& residuals, Values& y) const {
    rows.ForAll([&](int i, int) { y[i] = y[i] + residuals[i]; });
    rows.ForAll([&](int i, int row) { Store(e_.floats.Row(row) + Output(), y[i]); });
    if (!e_.next_norm.squares.data) return;
    rows.ForAll(
        [&](int i, int row) { Store(e_.tiled.At(row, Output() * 2), PackBf16(y[i] * gain_)); });
    float squares[kCount];
    rows.ForAll([&](int i, int) { squares[i] = ReduceLanes(SumOfSquares(y[i]), Sum()); });
    if (lane_ == 0) {
      rows.ForAll([&](int i, int row) { e_.next_norm.squares.Row(row)[tile_] = squares[i]; });
    }
  }

  __device__ void StoreHeads(const Batch& rows, const Values& turns, Values& y) const {
    const PaddedHeads& heads = e_.kv.heads;
    const int kv_head = KvHead();
    const bool is_query = kv_head < 0;
    const bool is_value = kv_head >= heads.kv_heads;
    if (e_.gain) {
      const float epsilon = is_query ? e_.query_epsilon : e_.key_epsilon;
      rows.ForAll([&](int i, int) {
        const float half = ReduceLanes(SumOfSquares(y[i]), Sum(), 16);
        const float other = __shfl_xor_sync(kWholeWarp, half, 16);
        const float squares = half + (heads.padded_dim > 64 ? other : 0);
        const float scale = rsqrtf(fmaf(squares, Reciprocal(heads.head_dim), epsilon));
        y[i] = y[i] * (is_value ? 1 : scale) * gain_;
      });
    }
    if (e_.rope && !is_value) {
      rows.ForAll([&](int i, int) {
        const float4 v = y[i], turn = turns[i];
        y[i] = {fmaf(v.x, turn.x, -v.y * turn.y), fmaf(v.y, turn.x, v.x * turn.y),
                fmaf(v.z, turn.z, -v.w * turn.w), fmaf(v.w, turn.z, v.z * turn.w)};
      });
    }
    int2 places[kCount];
    rows.ForAll([&](int i, int) {
      places[i] = {Position(rows, i), __shfl_sync(kWholeWarp, own_place_.y, rows.Index(i))};
    });
    if (is_query) {
      rows.ForAll([&](int i, int row) {
        Store(e_.queries + row * heads.query_heads * heads.padded_dim + Output(), PackBf16(y[i]));
      });
    } else if (kv_head < 2 * heads.kv_heads) {
      StoreKv(rows, kv_head, places, y);
    }
  }

  __device__ void StoreKv(const Batch& rows, int head, const int2 (&places)[kCount],
                          const Values& y) const {
    const PaddedHeads& heads = e_.kv.heads;
    const bool is_value = head >= heads.kv_heads;
    const int column = Output() & (heads.padded_dim - 1);

    const auto slot = [&](int i) { return places[i].x & (kPageTokens - 1); };
    const auto tile = [&](int i) {
      return e_.kv.Tile(places[i].y, head - (is_value ? heads.kv_heads : 0), is_value);
    };
    if (!e_.kv.fp8_scales) {
      rows.ForAll([&](int i, int) {
        Store(TiledRows{tile(i), kPageTokens}.At(slot(i), column * 2), PackBf16(y[i]));
      });
      return;
    }

    const unsigned head_lanes = heads.padded_dim > 64 ? kWholeWarp : 0xFFFFu << (lane_ & 16);
    int clipped = 0;
    rows.ForAll([&](int i, int) {
      const unsigned nans = __ballot_sync(head_lanes, isnan(SumOf(y[i] * 0)));
      const float4 v = nans ? Splat(NAN) : y[i] * rounding_.inverse;
      for (const float value : {v.x, v.y, v.z, v.w})
        clipped += rows.Exists(i) && fabsf(value) > kFp8Max;
      Store(tile(i) + slot(i) * heads.padded_dim + column, PackFp8({v.x, v.z, v.y, v.w}));
    });
    if (clipped > 0) atomicAdd(e_.clipped, clipped);
  }

  const LinearEpilogue& e_;
  const RowPlace* places_;
  int tile_;
  int weight_tile_;
  int matrix_;
  int lane_;
  ByteRounding rounding_;  // Of the byte copy, or the cache.
  int2 own_place_ = {};    // Lane i has the position and page of the warp's row i.
  float4 scales_;
  float4 bias_;
  float4 gain_;
};

}  // namespace parley::cuda
