// The norm of a chunk of whole rows, which stays in a block's registers. A row is up to 32
// segments, so one warp can add their totals.
#pragma once
#include "norm.cuh"

struct SegmentState {
  float value;  // The segment's total, and then its row's result.
  u32 index;    // In its row.
};

__shared__ SegmentState segment_states[MAX_STRIPES * WARPS];

// This warp's segment of a stripe.
__device__ inline SegmentState& own_segment(u32 stripe) {
  return segment_states[stripe * WARPS + thread_index() / WARP];
}

// Combines the threads' values for their vectors into each segment's total. Complete after the next
// barrier.
template <int Stripes, class Combine>
__device__ inline void total_segments(const float (&values)[Stripes], Combine combine) {
  const u32 lane = thread_index() % WARP;
  const float total = across_warp(values, combine);
  if (lane < Stripes) own_segment(lane).value = total;
}

struct ChunkRows {
  u32 first, count;
  u32 segments;  // In each.

  // Combines the totals of each row's segments. All lanes of one warp then call `finish` with that
  // and the row's number, and it returns the row's result.
  template <class Combine, class Finish>
  __device__ void combine(Combine combine, Finish finish) const {
    const u32 lane = thread_index() % WARP;
#pragma unroll 1
    for (u32 row = thread_index() / WARP; row < count; row += WARPS) {
      SegmentState* states = segment_states + row * segments;
      const float total = across_warp(lane < segments ? states[lane].value : 0, combine);
      const float result = finish(total, first + row);
      if (lane < segments) states[lane] = {result, lane};
    }
    __syncthreads();
  }
};

// A thread's vectors of a chunk, one in each stripe. All arrays are aligned.
template <class Codec, int Stripes>
struct ChunkVectors {
  typedef Norm<Codec> Typed;

  u64 start;  // Of the thread's first vector.
  int left;   // The chunk's bytes from there on.
  uint4 x[Stripes];

  __device__ ChunkVectors(u64 chunk_start, u32 bytes) {
    const u32 at = thread_index() * VECTOR;
    start = chunk_start + at, left = bytes - at;
  }

  __device__ bool has(int stripe) const { return stripe * int(STRIPE) < left; }

  // These take the address of the thread's first vector.
  __device__ uint4 read(const char* at, int stripe, Access access = {}) const {
    return has(stripe) ? access.load(at + stripe * STRIPE) : uint4{};
  }

  __device__ void load(const char* at, Access access) {
#pragma unroll
    for (int i = 0; i < Stripes; i++) x[i] = read(at, i, access);
  }

  __device__ void store(char* at, Access access = {}) const {
#pragma unroll
    for (int i = 0; i < Stripes; i++)
      if (has(i)) access.store(at + i * STRIPE, x[i]);
  }

  // Stores the new residual, and totals its squares. Complete after the next barrier.
  __device__ void store_residual(const NormParams& norm, Access access) const {
    float squares[Stripes] = {};
#pragma unroll
    for (int i = 0; i < Stripes; i++) {
      if (!has(i)) continue;
      access.store(norm.residual + start + i * STRIPE, x[i]);
      squares[i] = Typed::squares(x[i]);
    }
    total_segments(squares, Add());
  }

  // Turns it into the result, which it stores if `stores_result`. The weights are in dynamic shared
  // memory.
  __device__ void normalize(const NormParams& norm, const ChunkRows& rows, Access access,
                            bool stores_result) {
    rows.combine(Add(), [&](float total, u32) { return norm_factor(norm, total); });
#pragma unroll
    for (int i = 0; i < Stripes; i++) {
      if (!has(i)) continue;
      const SegmentState segment = own_segment(i);
      const uint4 weights = dynamic_shared()[segment.index * WARP + thread_index() % WARP];
      x[i] = Typed::scale(x[i], segment.value, weights);
      if (stores_result) access.store(norm.data + start + i * STRIPE, x[i]);
    }
  }

  // Stores the result as fp8, if the call asks for that.
  __device__ void quantize(const NormParams& norm, const ChunkRows& rows) const {
    if (!norm.quantized) return;
    float* scales = (float*)norm.scales;
    if (norm.per_row) {
      float largest[Stripes];
#pragma unroll
      for (int i = 0; i < Stripes; i++) largest[i] = has(i) ? Typed::largest(x[i]) : 0;
      total_segments(largest, MaxMagnitude());
      __syncthreads();
      rows.combine(MaxMagnitude(), [&](float magnitude, u32 row) {
        const float scale = row_scale(magnitude);
        if (thread_index() % WARP == 0) scales[row] = __uint_as_float(Fp32().narrow(scale));
        return __fdiv_rn(1, scale);
      });
    }
    const float given = norm.per_row ? 0 : __fdiv_rn(1, *scales);
#pragma unroll
    for (int i = 0; i < Stripes; i++) {
      if (!has(i)) continue;
      const uint4 packed = Typed::quantize(x[i], norm.per_row ? own_segment(i).value : given);
      store_aligned<Typed::N>(norm.quantized + (start + i * STRIPE) / Codec::BYTES, packed);
    }
  }
};
