// The arithmetic that follows the sum in a fused all-reduce, a vector at a time: RMSNorm and
// quantising. docs/numerics.md specifies it, and crates/reduce follows that too.
#pragma once
#include "memory.cuh"
#include "numbers.cuh"

struct Add {
  __device__ float operator()(float a, float b) const { return add(a, b); }
};

// Magnitudes are ordered as their bits are, with NaN on top.
struct MaxMagnitude {
  __device__ float operator()(float a, float b) const {
    return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
  }
};

// Combines neighbouring lanes, and then their results, as the fixed order does.
template <class Combine>
__device__ inline float across_warp(float value, Combine combine, u32 first_distance = 1) {
#pragma unroll
  for (u32 distance = first_distance; distance < WARP; distance *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// The same for several values at once. A lane gets the result for index `lane % Count`.
template <int Count, class Combine>
__device__ inline float across_warp(const float (&values)[Count], Combine combine,
                                    u32 distance = 1) {
  if constexpr (Count == 1) {
    return across_warp(values[0], combine, distance);
  } else {
    const bool keeps_odd = thread_index() & distance;
    float kept[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; i++) {
      const float even = values[2 * i], odd = values[2 * i + 1];
      kept[i] =
          combine(keeps_odd ? odd : even, __shfl_xor_sync(~0u, keeps_odd ? even : odd, distance));
    }
    return across_warp(kept, combine, 2 * distance);
  }
}

__device__ inline float norm_factor(const NormParams& norm, float squares) {
  return __fdiv_rn(1, __fsqrt_rn(add(__fdiv_rn(squares, float(norm.hidden)), norm.epsilon)));
}

__device__ inline float row_scale(float largest) {
  constexpr float LARGEST_E4M3 = 448, MIN_SCALE = 1 / (LARGEST_E4M3 * 512);
  const float quotient = __fdiv_rn(largest, LARGEST_E4M3);
  return quotient < MIN_SCALE ? MIN_SCALE : quotient;
}

template <class Codec>
struct Norm {
  static constexpr u32 N = VECTOR / Codec::BYTES;

  __device__ static float value(const uint4& vector, int index) {
    return Codec().widen(element<Codec::BYTES>(vector, index));
  }

  __device__ static float squares(const uint4& x) {
    float level[N];
#pragma unroll
    for (int i = 0; i < N; i++) level[i] = multiply(value(x, i), value(x, i));
#pragma unroll
    for (int span = 1; span < N; span *= 2)
#pragma unroll
      for (int i = 0; i < N; i += 2 * span) level[i] = add(level[i], level[i + span]);
    return level[0];
  }

  __device__ static uint4 scale(const uint4& x, float factor, const uint4& weights) {
    float y[N];
#pragma unroll
    for (int i = 0; i < N; i++) y[i] = multiply(multiply(value(x, i), factor), value(weights, i));
    return pack(Codec(), y);
  }

  __device__ static float largest(const uint4& y) {
    float result = 0;
#pragma unroll
    for (int i = 0; i < N; i++) result = MaxMagnitude()(result, fabsf(value(y, i)));
    return result;
  }

  // Fills the first `N` bytes.
  __device__ static uint4 quantize(uint4 y, float inverse_scale) {
    float scaled[N];
#pragma unroll
    for (int i = 0; i < N; i++) scaled[i] = multiply(value(y, i), inverse_scale);
    return pack_e4m3(scaled);
  }
};
