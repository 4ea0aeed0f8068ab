#pragma once

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/softmax.cuh"

namespace parley::cuda {

// A thread's two queries, `half` 0 and 1, on their way through an item's tiles. Of each it has the
// scores and kOwnDim values that wgmma.cuh describes. All attention kernels share this arithmetic.
// With kHalves of 1, only the first exists.
template <int kOwnDim, int kHalves = 2>
class QueryPair {
 public:
  using Scores = float[kPageTokens / 2];
  using Weights = uint32_t[kPageTokens / 16][4];
  using Values = float[kOwnDim / 2];

  // The thread's warpgroup has the item's queries from `first` on.
  __device__ QueryPair(const AttentionLaunch& launch, const AttentionItem& item, int kv_head,
                       int first = 0)
      : launch_(launch),
        args_(launch.args),
        item_(item),
        kv_head_(kv_head),
        first_(first),
        group_(launch.group),
        group_inverse_(launch.group_inverse),
        first_position_(PositionOf(0)),
        last_position_(PositionOf(item.num_queries - 1)),
        window_(WindowOf(args_)),
        scale_(args_.scale * kLog2E * KvScale(args_, kv_head, false)),
        positions_{PositionOf(Query(0)), PositionOf(Query(1))} {}

  __device__ int FirstTile() const {
    return max(item_.first_tile, FirstVisibleTile(args_, first_position_));
  }
  __device__ int Keys() const { return last_position_ + 1; }
  __device__ int Query(int half) const {
    return first_ + threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 32 / 4 + half * 8;
  }
  // Of any query of the item.
  __device__ const Bf16* Source(int query) const {
    const PaddedHeads& heads = args_.kv.heads;
    return args_.queries + (RowOf(query) * heads.query_heads + HeadOf(query)) * heads.padded_dim;
  }

  // Makes a tile's scores into weights. `factors` must then multiply the segment's values so far.
  __device__ void Weigh(int tile, Scores& scores, float (&factors)[2]) {
    Mask(tile, scores);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < kPageTokens / 8; ++i) {
        largest = fmaxf(largest, fmaxf(scores[i * 4 + half * 2], scores[i * 4 + half * 2 + 1]));
      }
      Softmax& softmax = segment_[half];
      largest = fmaxf(softmax.largest, ReduceLanes(largest, Max(), 4) * scale_);
      factors[half] = Exp2(softmax.largest - largest);
      softmax = {largest, softmax.sum * factors[half]};
#pragma unroll
      for (int i = 0; i < kPageTokens / 8; ++i) {
        float& even = scores[i * 4 + half * 2];
        float& odd = scores[i * 4 + half * 2 + 1];
        even = Exp2(fmaf(even, scale_, -largest));
        odd = Exp2(fmaf(odd, scale_, -largest));
        softmax.sum += even + odd;
      }
    }
  }

  __device__ static void Pack(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < kPageTokens / 4; ++i) {
      weights[i / 4][i % 4] = i % 2 < kHalves ? PackBf16(scores[2 * i], scores[2 * i + 1]) : 0;
    }
  }

  __device__ static void Rescale(Values& values, const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kOwnDim / 2; ++i) {
      if (i / 2 % 2 < kHalves) values[i] *= factors[i / 2 % 2];
    }
  }

  // These two halves of a merge are apart, so that the next segment can begin between them.
  __device__ void EndSegment(Merge (&merges)[2]) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      merges[half] = Merge(total_[half], TakeSegment(half));
  }
  __device__ void AddSegment(const Values& values, const Merge (&merges)[2]) {
#pragma unroll
    for (int i = 0; i < kOwnDim / 2; ++i) {
      if (i / 2 % 2 < kHalves) totals_[i] = merges[i / 2 % 2](totals_[i], values[i]);
    }
  }

  // Ends a segment that another kernel will merge. `Columns` says where a thread's values lie.
  template <typename Columns>
  __device__ void StoreSegment(int segment, const Values& values, int first_column) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Softmax softmax = TakeSegment(half);
      if (Query(half) >= item_.num_queries) continue;
      const int partial = PartialIndex(
          args_, item_.first_partial + segment * item_.num_queries + Query(half), kv_head_);
      if (first_column + Column() == 0) Store(args_.workspace.weights + partial * 2, softmax);
      float* to = args_.workspace.values + partial * args_.kv.heads.padded_dim + first_column;
#pragma unroll
      for (int i = 0; i < kOwnDim / 8; ++i) {
        Store(to + Columns::PairColumn(i),
              float2{values[i * 4 + half * 2], values[i * 4 + half * 2 + 1]});
      }
    }
  }

  template <typename Columns>
  __device__ void StoreTotals(int first_column) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const bool exists = Query(half) < item_.num_queries;
      if (!__any_sync(kWholeWarp, exists)) continue;
      const float factor = KvScale(args_, kv_head_, true) / total_[half].sum;
      uint2 fours[kOwnDim / 16];
#pragma unroll
      for (int i = 0; i < kOwnDim / 16; ++i) {
        const float* v = totals_ + i * 8 + half * 2;
        fours[i] = Columns::JoinPairs(PackBf16(float4{v[0], v[1], v[4], v[5]} * factor));
      }
      if (exists) StoreFours(Query(half), first_column + Columns::FourColumn(), fours);
    }
  }

 private:
  __device__ static int Column() { return threadIdx.x % 4 * 2; }
  __device__ int TokenOf(int query) const {
    return __umulhi(2 * (item_.first_query + query), group_inverse_);
  }
  __device__ int RowOf(int query) const { return item_.chunk.first_row + TokenOf(query); }
  __device__ int PositionOf(int query) const { return item_.chunk.first_position + TokenOf(query); }
  __device__ int HeadOf(int query) const {
    return (kv_head_ - TokenOf(query)) * group_ + item_.first_query + query;
  }

  __device__ void StoreFours(int query, int first, uint2 (&fours)[kOwnDim / 16]) const {
    if (args_.kv.heads.head_dim % 4 == 0) {
      StoreHead(args_, RowOf(query), HeadOf(query), [&](auto store) {
#pragma unroll
        for (int i = 0; i < kOwnDim / 16; ++i) store(first + i * 16, fours[i]);
      });
      return;
    }
#pragma unroll 1
    for (int column = first; column < first + kOwnDim; column += 16) {
      StoreHead(args_, RowOf(query), HeadOf(query), [&](auto store) {
        store(column, fours[0].x);
        store(column + 2, fours[0].y);
      });
#pragma unroll
      for (int i = 1; i < kOwnDim / 16; ++i) fours[i - 1] = fours[i];
    }
  }

  __device__ Softmax TakeSegment(int half) {
    const Softmax whole = {segment_[half].largest, ReduceLanes(segment_[half].sum, Sum(), 4)};
    segment_[half] = Softmax();
    return whole;
  }

  __device__ void Mask(int tile, Scores& scores) const {
    const int first_key = tile * kPageTokens;
    if (first_key + kPageTokens - 1 > first_position_ || last_position_ - first_key >= window_) {
#pragma unroll
      for (int i = 0; i < kPageTokens / 2; ++i) {
        const unsigned age = positions_[i / 2 % 2] - (first_key + Column() + i / 4 * 8 + i % 2);
        if (age >= window_) scores[i] = -INFINITY;  // A key from the future is very old.
      }
    }
    if (item_.chunk.first_hidden >= 0) {
      const int32_t* hidden_from =
          launch_.plan.lists + launch_.plan.header->first_hidden + item_.chunk.first_hidden;
      uint32_t hidden = 0;
#pragma unroll 8
      for (int i = 0; i < kPageTokens / 2; ++i) {
        const int key = min(last_position_, first_key + Column() + i / 4 * 8 + i % 2);
        hidden |= uint32_t{(i & 2 ? positions_[1] : positions_[0]) >= hidden_from[key]} << i;
      }
#pragma unroll
      for (int i = 0; i < kPageTokens / 2; ++i) scores[i] = hidden >> i & 1 ? -INFINITY : scores[i];
    }
  }

  const AttentionLaunch& launch_;
  const AttentionArgs& args_;
  const AttentionItem& item_;
  const int kv_head_;
  const int first_;
  const int group_;
  const uint32_t group_inverse_;
  const int first_position_;
  const int last_position_;
  const int window_;
  const float scale_;
  const int positions_[2];

  Softmax segment_[2];
  Softmax total_[2];
  Values totals_ = {};
};

// Where a thread's pairs of queries and of results lie in a head, as the tensor cores have them.
struct PairColumns {
  __device__ static int PairColumn(int i) { return i * 8 + threadIdx.x % 4 * 2; }
  // Trades its two pairs of 16 columns with a neighbour, for the four from FourColumn on.
  __device__ static uint2 JoinPairs(uint2 pairs) {
    const bool is_odd = threadIdx.x % 2;
    const uint32_t other = __shfl_xor_sync(kWholeWarp, is_odd ? pairs.x : pairs.y, 1);
    return is_odd ? uint2{other, pairs.y} : uint2{pairs.x, other};
  }
  __device__ static int FourColumn() { return threadIdx.x % 2 * 8 + (threadIdx.x & 2) * 2; }
};

}  // namespace parley::cuda
