// What follows the sum in a fused all-reduce: adds the residual, applies RMSNorm, and may quantise.
// A block takes a row at a time. docs/numerics.md has the arithmetic, which crates/reduce follows
// too.
#pragma once
#include "memory.cuh"
#include "numbers.cuh"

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

// The same for all threads' first values, followed by all their second ones.
template <class Combine>
__device__ inline float across_block(const float (&values)[2], u32& turn, Combine combine) {
  float* results = warp_results[turn ^= 1];
  const u32 thread = thread_index();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const float result = across_warp(values[half], combine);
    if (thread % WARP == 0) results[half * WARPS + thread / WARP] = result;
  }
  __syncthreads();
  return across_warp(results[thread % WARP], combine);
}

// A row is cut into *sections*, in which each thread has one vector of each half.
template <class Codec, bool Aligned>
struct NormRow {
  static constexpr u32 N = VECTOR / Codec::BYTES, HALF = THREADS * VECTOR, SECTION = 2 * HALF;
  const NormParams& norm;
  u64 row;
  u32 bytes;
  u32& turn;
  uint4 sums[2], residuals[2];  // The section that is next.

  __device__ char* in_row(char* array) const { return array + row * bytes; }
  __device__ static u32 offset(u32 section, int half) {
    return section * SECTION + half * HALF + thread_index() * VECTOR;
  }

  // Elements past the row's end are zero.
  __device__ uint4 load(const char* start, u32 at) const {
    if (at >= bytes) return {};
    return Aligned ? load_aligned<VECTOR>(start + at) : load_vector(start + at, bytes - at);
  }

  __device__ void store(char* start, u32 at, uint4 vector) const {
    if (at >= bytes) return;
    Aligned ? store_aligned<VECTOR>(start + at, vector)
            : store_vector(start + at, vector, bytes - at);
  }

  __device__ static float value(const uint4& vector, int index) {
    return Codec().widen(element<Codec::BYTES>(vector, index));
  }

  __device__ void fetch(u64 from_row, u32 section) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      sums[half] = load(norm.data + from_row * bytes, offset(section, half));
      residuals[half] = load(norm.residual + from_row * bytes, offset(section, half));
    }
  }

  // Updates the fetched section of the residual, which is left in `x`.
  __device__ void add_section(u32 section, uint4 (&x)[2], float (&squares)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float level[N];
#pragma unroll
      for (int i = 0; i < N; i++) level[i] = add(value(sums[half], i), value(residuals[half], i));
      store(in_row(norm.residual), offset(section, half), x[half] = pack(Codec(), level));
#pragma unroll
      for (int i = 0; i < N; i++) level[i] = multiply(value(x[half], i), value(x[half], i));
#pragma unroll
      for (int span = 1; span < N; span *= 2)
#pragma unroll
        for (int i = 0; i < N; i += 2 * span) level[i] = add(level[i], level[i + span]);
      squares[half] = level[0];
    }
  }

  // Fetches the start of `next_row` while this one is at its barrier, unless that is `end` or
  // later.
  __device__ void normalize(u64 next_row, u64 end) {
    const u32 last = (bytes - 1) / SECTION;
    uint4 x[2], weights[2];
#pragma unroll
    for (int half = 0; half < 2; half++) weights[half] = load(norm.weight, offset(last, half));
    float stack[17], total;
    u32 depth = 0;
#pragma unroll 1
    for (u32 section = 0;; section++) {
      float squares[2];
      add_section(section, x, squares);
      if (section < last || next_row < end)
        fetch(section < last ? row : next_row, section < last ? section + 1 : 0);
      total = across_block(squares, turn, [](float a, float b) { return add(a, b); });
#pragma unroll 1
      for (u32 merges = section == last ? depth : __ffs(~section) - 1; merges > 0; merges--)
        total = add(stack[--depth], total);
      if (section == last) break;
      stack[depth++] = total;
    }
    const float mean = __fdiv_rn(total, float(norm.hidden));
    const float factor = __fdiv_rn(1, __fsqrt_rn(add(mean, norm.epsilon)));
    // The last section is still in registers.
#pragma unroll 1
    for (u32 section = last;; section--) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float y[N];
#pragma unroll
        for (int i = 0; i < N; i++)
          y[i] = multiply(multiply(value(x[half], i), factor), value(weights[half], i));
        store(in_row(norm.data), offset(section, half), pack(Codec(), y));
      }
      if (section == 0) return;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        x[half] = load(in_row(norm.residual), offset(section - 1, half));
        weights[half] = load(norm.weight, offset(section - 1, half));
      }
    }
  }

  __device__ float row_scale() const {
    constexpr float LARGEST_E4M3 = 448, MIN_SCALE = 1 / (LARGEST_E4M3 * 512);
    // Magnitudes are ordered as their bits are, with NaN on top.
    const auto larger = [](float a, float b) {
      return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
    };
    float largest[2] = {};
#pragma unroll 1
    for (u32 at = offset(0, 0); at < bytes; at += HALF) {
      const uint4 y = load(in_row(norm.data), at);
#pragma unroll
      for (int i = 0; i < N; i++) largest[0] = larger(largest[0], fabsf(value(y, i)));
    }
    const float quotient = __fdiv_rn(across_block(largest, turn, larger), LARGEST_E4M3);
    const float scale = quotient < MIN_SCALE ? MIN_SCALE : quotient;
    if (thread_index() == 0)
      store_unaligned(norm.scales + 4 * row, make_uint4(Fp32().narrow(scale), 0, 0, 0), 4);
    return scale;
  }

  // Each thread reads back only what it wrote.
  __device__ void quantize() const {
    const float scale =
        norm.per_row ? row_scale() : __uint_as_float(load_unaligned(norm.scales, 4).x);
    const float inverse = __fdiv_rn(1, scale);
#pragma unroll 1
    for (u32 at = offset(0, 0); at < bytes; at += HALF) {
      const uint4 y = load(in_row(norm.data), at);
      float scaled[N];
#pragma unroll
      for (int i = 0; i < N; i++) scaled[i] = multiply(value(y, i), inverse);
      char* to = norm.quantized + (row * bytes + at) / Codec::BYTES;
      const uint4 packed = pack(Fp8(true), scaled);
      Aligned ? store_aligned<N>(to, packed)
              : store_unaligned(to, packed, min((bytes - at) / Codec::BYTES, N));
    }
  }
};

template <class Codec, bool Aligned>
__device__ __noinline__ void normalize_as(const NormParams norm, u64 first, u64 end, u32 stride) {
  u32 turn = 0;
  NormRow<Codec, Aligned> work{norm, first, norm.hidden * Codec::BYTES, turn};
  if (first < end) work.fetch(first, 0);
#pragma unroll 1
  for (; work.row < end; work.row += stride) {
    work.normalize(work.row + stride, end);
    if (norm.quantized) work.quantize();
  }
}

// For the whole block, after a barrier. `Aligned` says that every row is whole, aligned vectors.
template <bool Aligned>
__device__ inline void normalize_rows(const NormParams& norm, u64 first, u64 end, u32 stride) {
  if (norm.data_type == BF16) return normalize_as<Bf16, Aligned>(norm, first, end, stride);
  if (norm.data_type == F16) return normalize_as<Fp16, Aligned>(norm, first, end, stride);
  normalize_as<Fp32, Aligned>(norm, first, end, stride);
}
