#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/ptx.cuh"

namespace parley::cuda {

__device__ inline uint32_t PackBf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline uint2 PackBf16(float4 v) { return {PackBf16(v.x, v.y), PackBf16(v.z, v.w)}; }

__device__ inline float4 UnpackBf16(uint2 v) {
  return {__uint_as_float(v.x << 16), __uint_as_float(v.x & 0xFFFF0000), __uint_as_float(v.y << 16),
          __uint_as_float(v.y & 0xFFFF0000)};
}

// Saturates at ±448.
__device__ inline uint32_t PackFp8(float4 v) {
  return __nv_cvt_float2_to_fp8x2({v.x, v.y}, __NV_SATFINITE, __NV_E4M3) |
         uint32_t{__nv_cvt_float2_to_fp8x2({v.z, v.w}, __NV_SATFINITE, __NV_E4M3)} << 16;
}

// Rounds to even, and saturates.
__device__ inline uint32_t PackInt8(float4 v, int zero) {
  const auto whole = [&](float x) { return __float2int_rn(fminf(fmaxf(x, -1024), 1024)) + zero; };
  uint32_t packed;
  asm("{ .reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0;\n"
      "cvt.pack.sat.s8.s32.b32 %0, %2, %1, high; }"
      : "=r"(packed)
      : "r"(whole(v.x)), "r"(whole(v.y)), "r"(whole(v.z)), "r"(whole(v.w)));
  return packed;
}

// Integers that are ordered as the floats are, with -0 equal to 0.
__device__ inline uint32_t OrderedBits(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}
__device__ inline float FromOrderedBits(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key);
}

__device__ inline __nv_bfloat162 AsPair(uint32_t bits) {
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}
__device__ inline uint32_t AsBits(__nv_bfloat162 pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

// Bytes 1 and 3, or 0 and 2, of four FP8 values, as BF16 times 2^-120.
__device__ inline __nv_bfloat162 ShiftFp8(uint32_t values, bool odd) {
  uint32_t extended;  // Each byte with its sign repeated above it.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(values), "r"(odd ? 0xB391 : 0xA280));
  return AsPair(extended * 16 & 0x87F087F0);
}

__device__ inline float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float Reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float4 Splat(float x) { return {x, x, x, x}; }
__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}
__device__ inline float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
__device__ inline float4 operator*(float4 a, float b) { return a * Splat(b); }
__device__ inline float4 Fma(float4 a, float4 b, float4 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}
__device__ inline float SumOf(float4 v) { return (v.x + v.y) + (v.z + v.w); }
__device__ inline float SumOfSquares(float4 v) {
  return fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
}

// Reads past L1, which may still hold what was there before an overlapping kernel wrote it.
template <typename T>
__device__ inline T LoadFresh(const void* global) {
  return __ldcg(static_cast<const T*>(global));
}

// Four values of a constant vector that may be absent.
__device__ inline float4 LoadOr(const float* vector, int index, float absent) {
  return vector ? *reinterpret_cast<const float4*>(vector + index) : Splat(absent);
}

template <typename T>
__device__ inline void Store(void* address, T value) {
  *static_cast<T*>(address) = value;
}

// Stores BF16 values, their 8-bit copy, or both. for_each(store) must call
// store(row, column, values) with two or four neighbours at a time.
template <typename ForEach>
__device__ void StoreRounded(const TiledRows& rows, const ByteCopy& copy, ByteRounding rounding,
                             ForEach for_each) {
  if (rows.data) {
    for_each([&](int row, int column, auto values) { Store(rows.At(row, column * 2), values); });
  }
  if (!copy.rows.data) return;
  const float inverse = rounding.inverse;
  const auto store_bytes = [&](auto round) {
    for_each([&](int row, int column, auto values) {
      if constexpr (sizeof(values) == sizeof(uint2)) {
        Store(copy.rows.At(row, column), round(row, UnpackBf16(values) * inverse));
      } else {
        Store<uint16_t>(copy.rows.At(row, column), round(row, UnpackBf16({values, 0}) * inverse));
      }
    });
  };
  if (!copy.int8_results.data) return store_bytes([](int, float4 v) { return PackFp8(v); });
  bool is_finite = true;
  store_bytes([&](int, float4 v) {
    is_finite &= isfinite(SumOf(v));
    return PackInt8(v, rounding.zero);
  });
  if (is_finite) [[likely]]
    return;
  store_bytes([&](int row, float4 v) {
    if (!isfinite(SumOf(v))) *copy.int8_results.Row(row) = NAN;
    return PackInt8(v, rounding.zero);
  });
}

// Whether this is the last of `blocks` blocks to get here; it then sees what they all stored. The
// count wraps to zero for the next launch.
__device__ inline bool IsLastBlock(unsigned* finished, unsigned blocks) {
  if (blocks > 1) __threadfence();
  __syncthreads();
  if (blocks == 1) return true;
  const bool is_last =
      __syncthreads_or(threadIdx.x == 0 && atomicInc(finished, blocks - 1) == blocks - 1);
  __threadfence();
  return is_last;
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Combines each aligned run of `lanes` lanes, in a fixed order, and gives them all the result.
template <typename T, typename Combine>
__device__ inline T ReduceLanes(T value, Combine combine, int lanes = 32) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

}  // namespace parley::cuda
