#pragma once

#include <cfloat>

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/sampler.h"
#include "kernels/numeric.h"

// A team of blocks takes a row, each a slice of it, and passes over it a few times. Nothing is
// sorted. `Team` says where a slice is kept and how its blocks reach each other.
namespace parley::cuda {

inline constexpr int kSlotBytes = 2048;

using Wide = unsigned long long;

// The largest rank has the largest value and, among equals, the lowest token.
__device__ inline Wide Rank(float value, int token) {
  return Wide{OrderedBits(value)} << 32 | static_cast<uint32_t>(~token);
}
__device__ inline int TokenOf(Wide rank) { return ~static_cast<int>(rank); }
__device__ inline float ValueOf(Wide rank) { return FromOrderedBits(rank >> 32); }
inline constexpr Wide kNotFinite = ~Wide{0};

__host__ __device__ inline int SliceTokens(int vocabulary, int blocks) {
  return RoundUp(CeilDiv(vocabulary, blocks), 4);
}

template <typename Team>
class RowSampler {
 public:
  __device__ RowSampler(const SamplerArgs& args, const DevicePlan& plan)
      : args_(args),
        plan_(plan),
        request_(plan.samples[blockIdx.y]),
        params_(plan.samples[blockIdx.y].params),
        slice_(SliceTokens(args.vocabulary, Team::kBlocks)),
        first_(blockIdx.x * slice_),
        count_(min(slice_, args.vocabulary - first_)),
        logits_(Team::Slice(args)) {}

  __device__ void Run() {
    SampleResult& result = plan_.header->results[blockIdx.y];
    const bool reports = blockIdx.x == 0 && threadIdx.x == 0;
    Team::Gather();
    WaitForKernelAhead();
    Load();
    const Wide best = Best([](float logit, int token) {
      return fabsf(logit) <= FLT_MAX ? Rank(logit, token) : kNotFinite;
    });
    TokenLogprob chosen;
    if (best != kNotFinite) {
      const float largest = ValueOf(best);
      const bool scores = request_.needs_logprob || request_.top_logprobs > 0;
      const float log_sum =
          scores ? logf(Total([&](float logit) { return __expf(logit - largest); })) : 0;
      const auto score = [&](float logit) { return (logit - largest) - log_sum; };
      Wide next = best;
      for (int i = 0; i < min(request_.top_logprobs, args_.vocabulary); ++i) {
        if (i > 0) {
          next = Best([&](float logit, int token) {
            return Rank(logit, token) < next ? Rank(logit, token) : 0;
          });
        }
        if (reports) result.top[i] = {TokenOf(next), score(ValueOf(next))};
      }
      chosen.token = request_.forced_token >= 0 ? request_.forced_token : Draw(best);
      chosen.logprob = score(chosen.token == TokenOf(best)
                                 ? largest
                                 : LoadFresh<float>(args_.logits.Row(blockIdx.y) + chosen.token));
    }
    if (reports) {
      args_.drawn_tokens[blockIdx.y] = chosen.token;
      result.chosen = chosen;
      result.finite = best != kNotFinite;
    }
  }

 private:
  static constexpr int kThreads = Team::kThreads;
  static constexpr int kTeamWarps = Team::kBlocks * kThreads / 32;
  static_assert(2 * kTeamWarps * sizeof(Wide) <= kSlotBytes);

  __device__ void Load() {
    const float* row = args_.logits.Row(blockIdx.y) + first_;
#pragma unroll 8
    for (int i = threadIdx.x * 4; i < count_; i += kThreads * 4) {
      Store(logits_ + i, LoadFresh<float4>(row + i));
    }
    __syncthreads();
  }

  // Every thread of the team gets the result. Slots alternate, so one barrier is enough.
  template <typename T, typename Combine>
  __device__ T Reduce(T value, Combine combine) {
    T* slots = reinterpret_cast<T*>(SharedMemory() + round_++ % 2 * kSlotBytes / 2);
    const int lane = threadIdx.x % 32;
    value = ReduceLanes(value, combine);
    if (lane < Team::kBlocks)
      Team::InBlock(slots, lane)[(blockIdx.x * kThreads + threadIdx.x) / 32] = value;
    Team::Sync();
    value = slots[lane];
    for (int i = 32; i < kTeamWarps; i += 32) value = combine(value, slots[lane + i]);
    return ReduceLanes(value, combine);
  }

  template <typename Function>
  __device__ Wide Best(Function rank_of) {
    Wide best = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count_; i += kThreads) {
      best = max(best, Wide{rank_of(logits_[i], first_ + i)});
    }
    return Reduce(best, Max());
  }

  template <typename Function>
  __device__ auto Total(Function term) {
    decltype(term(0.0f)) total = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count_; i += kThreads) total += term(logits_[i]);
    return Reduce(total, Sum());
  }

  __device__ void PenalizeToken(int token, int times_generated) {
    if (token < first_ || token >= first_ + count_) return;
    float& logit = logits_[token - first_];
    logit = fminf(fmaxf(Penalize(logit, times_generated, params_), -FLT_MAX), FLT_MAX);
  }

  __device__ void ApplyPenalties() {
    const auto* entries =
        reinterpret_cast<const PenaltyEntry*>(plan_.lists + plan_.header->first_penalty) +
        request_.first_penalty;
    const int input = request_.penalize_input ? LoadFresh<int>(plan_.tokens + request_.row) : -1;
    bool listed = false;
    for (int i = threadIdx.x; i < request_.num_penalties; i += kThreads) {
      const PenaltyEntry entry = entries[i];
      listed |= entry.token == input;
      PenalizeToken(entry.token, entry.times_generated + (entry.token == input));
    }
    if (!__syncthreads_or(listed) && threadIdx.x == 0) PenalizeToken(input, 1);
    __syncthreads();
  }

  __device__ void ApplyMask() {
    const uint32_t* mask = plan_.masks + int64_t{request_.mask} * CeilDiv(args_.vocabulary, 32);
#pragma unroll 8
    for (int i = threadIdx.x; i < count_; i += kThreads) {
      const int token = first_ + i;
      if ((__ldg(mask + token / 32) >> token % 32 & 1) == 0) logits_[i] = -INFINITY;
    }
  }

  // A key that exactly the top_k largest logits reach, with their ties. Each pass settles two bits,
  // by counting for three candidates at once.
  __device__ uint32_t TopKFloor() {
    uint32_t floor = 0;
    for (int shift = 30; shift >= 0; shift -= 2) {
      const Wide counts = Total([&](float logit) {
        const uint32_t key = OrderedBits(logit);
        const uint32_t steps = key < floor ? 0 : (key - floor) >> shift;
        return Wide{steps >= 1} | Wide{steps >= 2} << 20 | Wide{steps >= 3} << 40;
      });
      for (int i = 0; i < 3; ++i) {
        const int count = counts >> 20 * i & 0xFFFFF;
        if (count < params_.top_k) break;
        floor += 1u << shift;
        if (count == params_.top_k) return floor;
      }
    }
    return floor;
  }

  __device__ int Draw(Wide best) {
    const bool penalizes = request_.num_penalties > 0 || request_.penalize_input;
    if (penalizes) ApplyPenalties();
    if (request_.mask >= 0) ApplyMask();
    if (penalizes || request_.mask >= 0) {
      best = Best([](float logit, int token) { return Rank(logit, token); });
    }
    if (params_.temperature == 0) return TokenOf(best);

    const float largest = ValueOf(best);
    const auto scaled = [&](float logit) { return (logit - largest) / params_.temperature; };
    const auto weight_from = [&](uint32_t floor) {
      return Total(
          [&](float logit) { return OrderedBits(logit) >= floor ? __expf(scaled(logit)) : 0; });
    };
    uint32_t floor = params_.top_k > 0 && params_.top_k < args_.vocabulary ? TopKFloor() : 0;
    const float allowed_weight = params_.top_p < 1 ? params_.top_p * weight_from(floor) : 0;
    // The noise adds between -2.9 and 16.7, so a token further down than this cannot win.
    const float lowest = fmaxf(-20, logf(params_.min_p));

    // If top_p excludes the winner, it excludes all below it too, so draw again among those above.
    // That ends at the winner among the tokens that stay, mostly in the first round.
    while (true) {
      const int winner = TokenOf(Best([&](float logit, int token) -> Wide {
        const float z = scaled(logit);
        if (OrderedBits(logit) < floor || z < lowest) return 0;
        return Rank(z - logf(-logf(UniformNoise(params_.seed, request_.position, token))), token);
      }));
      if (params_.top_p >= 1 || winner == TokenOf(best)) return winner;
      const float logit = *Team::InBlock(logits_ + winner % slice_, winner / slice_);
      floor = OrderedBits(logit) + 1;
      if (weight_from(floor) < allowed_weight || logit == largest) return winner;
    }
  }

  const SamplerArgs& args_;
  const DevicePlan& plan_;
  const SampleRequest request_;
  const SamplingParams params_;
  const int slice_;
  const int first_;
  const int count_;
  float* const logits_;
  int round_ = 0;
};

template <typename Team>
__global__ void __launch_bounds__(Team::kThreads, 1536 / Team::kThreads)
    Sample(const __grid_constant__ SamplerArgs args, const __grid_constant__ DevicePlan plan) {
  if (blockIdx.y < plan.header->samples) RowSampler<Team>(args, plan).Run();
}

}  // namespace parley::cuda
