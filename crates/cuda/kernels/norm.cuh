// What follows the sum in a fused all-reduce: adds the residual, applies RMSNorm, and may quantise.
// A block takes a row at a time. docs/numerics.md has the arithmetic, which crates/reduce follows
// too.
#pragma once
#include "memory.cuh"
#include "numbers.cuh"

// A row is cut into *sections*, in which each thread has one vector of each half. A *short* row is
// one section of whole, aligned vectors, and stays in registers.
constexpr u32 HALF_SECTION = THREADS * VECTOR, SECTION = 2 * HALF_SECTION;
typedef uint4 Section[2];

// Combines neighbouring lanes, and then their results, as the fixed order does.
template <class Combine>
__device__ inline float across_warp(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// Combinations take turns with the two rows, so that each needs only one barrier.
__shared__ float warp_results[2][2 * WARPS];

template <class Codec, bool Short>
struct Norm {
  static constexpr u32 N = VECTOR / Codec::BYTES;
  const NormParams& norm;
  u32 bytes = norm.hidden * Codec::BYTES;
  u32 turn = 0;

  __device__ static u32 offset(u32 section, int half) {
    return section * SECTION + half * HALF_SECTION + thread_index() * VECTOR;
  }

  __device__ static float value(const uint4& vector, int index) {
    return Codec().widen(element<Codec::BYTES>(vector, index));
  }

  // Elements past the row's end are zero.
  __device__ void load(Section& into, const char* row, u32 section = 0) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u32 at = offset(section, half);
      into[half] = at >= bytes ? uint4{}
                   : Short     ? *(const uint4*)(row + at)
                               : load_vector(row + at, bytes - at);
    }
  }

  __device__ void store(char* row, const Section& from, u32 section = 0) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u32 at = offset(section, half);
      if (at >= bytes) continue;
      Short ? void(*(uint4*)(row + at) = from[half])
            : store_vector(row + at, from[half], bytes - at);
    }
  }

  // As `across_warp`, for all threads' first values followed by all their second ones.
  template <class Combine>
  __device__ float across_block(const float (&values)[2], Combine combine) {
    float* results = warp_results[turn ^= 1];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float result = across_warp(values[half], combine);
      if (thread_index() % WARP == 0) results[half * WARPS + thread_index() / WARP] = result;
    }
    __syncthreads();
    return across_warp(results[thread_index() % WARP], combine);
  }

  // Adds the sums to `x`, which is a section of the residual, and stores it. Returns the sum of its
  // squares.
  __device__ float add_residual(u64 row, u32 section, const Section& sums, Section& x) {
    float squares[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float level[N];
#pragma unroll
      for (int i = 0; i < N; i++) level[i] = add(value(sums[half], i), value(x[half], i));
      x[half] = pack(Codec(), level);
#pragma unroll
      for (int i = 0; i < N; i++) level[i] = multiply(value(x[half], i), value(x[half], i));
#pragma unroll
      for (int span = 1; span < N; span *= 2)
#pragma unroll
        for (int i = 0; i < N; i += 2 * span) level[i] = add(level[i], level[i + span]);
      squares[half] = level[0];
    }
    store(norm.residual + row * bytes, x, section);
    return across_block(squares, [](float a, float b) { return add(a, b); });
  }

  __device__ float factor(float squares) const {
    return __fdiv_rn(1, __fsqrt_rn(add(__fdiv_rn(squares, float(norm.hidden)), norm.epsilon)));
  }

  __device__ static void scale(Section& x, float factor, const Section& weights) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float y[N];
#pragma unroll
      for (int i = 0; i < N; i++)
        y[i] = multiply(multiply(value(x[half], i), factor), value(weights[half], i));
      x[half] = pack(Codec(), y);
    }
  }

  // Takes a short row's sums from `sum`, and leaves its result at `to`, which may be in shared
  // memory.
  template <class Sum>
  __device__ void normalize_short(u64 row, char* to, Sum sum) {
    Section x, weights, sums;
    load(x, norm.residual + row * bytes), sum(sums), load(weights, norm.weight);
    scale(x, factor(add_residual(row, 0, sums, x)), weights);
    store(to, x);
  }

  __device__ void normalize_any(u64 row) {
    const u32 last = (bytes - 1) / SECTION;
    char* data = norm.data + row * bytes;
    Section x, other;
    float stack[17], total;
#pragma unroll 1
    for (u32 section = 0, depth = 0; section <= last; section++) {
      load(other, data, section), load(x, norm.residual + row * bytes, section);
      total = add_residual(row, section, other, x);
#pragma unroll 1
      for (u32 merges = section == last ? depth : __ffs(~section) - 1; merges > 0; merges--)
        total = add(stack[--depth], total);
      stack[depth++] = total;
    }
    const float by = factor(total);
#pragma unroll 1
    for (u32 section = 0; section <= last; section++) {
      load(x, norm.residual + row * bytes, section), load(other, norm.weight, section);
      scale(x, by, other);
      store(data, x, section);
    }
  }

  __device__ uint4 read_back(const char* result, u32 at) const {
    return Short ? *(const uint4*)(result + at) : load_vector(result + at, bytes - at);
  }

  __device__ float row_scale(u64 row, const char* result) {
    constexpr float LARGEST_E4M3 = 448, MIN_SCALE = 1 / (LARGEST_E4M3 * 512);
    // Magnitudes are ordered as their bits are, with NaN on top.
    const auto larger = [](float a, float b) {
      return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
    };
    float largest[2] = {};
#pragma unroll 1
    for (u32 at = offset(0, 0); at < bytes; at += HALF_SECTION) {
      const uint4 y = read_back(result, at);
#pragma unroll
      for (int i = 0; i < N; i++) largest[0] = larger(largest[0], fabsf(value(y, i)));
    }
    const float quotient = __fdiv_rn(across_block(largest, larger), LARGEST_E4M3);
    const float scale = quotient < MIN_SCALE ? MIN_SCALE : quotient;
    if (thread_index() == 0)
      store_unaligned(norm.scales + 4 * row, make_uint4(Fp32().narrow(scale), 0, 0, 0), 4);
    return scale;
  }

  // Each thread reads back only the part of `result` that it wrote.
  __device__ void quantize(u64 row, const char* result) {
    if (!norm.quantized) return;
    const float scale =
        norm.per_row ? row_scale(row, result) : __uint_as_float(load_unaligned(norm.scales, 4).x);
    const float inverse = __fdiv_rn(1, scale);
#pragma unroll 1
    for (u32 at = offset(0, 0); at < bytes; at += HALF_SECTION) {
      const uint4 y = read_back(result, at);
      float scaled[N];
#pragma unroll
      for (int i = 0; i < N; i++) scaled[i] = multiply(value(y, i), inverse);
      char* to = norm.quantized + (row * bytes + at) / Codec::BYTES;
      const uint4 packed = pack(Fp8(true), scaled);
      Short ? store_aligned<N>(to, packed)
            : store_unaligned(to, packed, min((bytes - at) / Codec::BYTES, N));
    }
  }
};

// Calls `act` with the codec of a type that has a norm.
template <class Act>
__device__ inline void with_norm_codec(const NormParams& norm, Act act) {
  if (norm.data_type == BF16) return act(Bf16());
  norm.data_type == F16 ? act(Fp16()) : act(Fp32());
}
