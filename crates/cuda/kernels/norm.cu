// The norm as a kernel of its own, after an all-reduce that did not apply it. A block takes a row
// at a time.
#include "norm.cuh"

// A row is cut into *sections*, in which each thread has a vector of each of two stripes.
typedef uint4 Section[2];
constexpr u32 SECTION = 2 * STRIPE;

// Combinations take turns with the two arrays, so that each needs only one barrier.
__shared__ float warp_results[2][2 * WARPS];

// A *short* row is one section of whole, aligned vectors. Its residual and weights are loaded while
// the all-reduce may still be running, which is sound since that has waited for all earlier
// kernels.
template <class Codec, bool Short>
struct RowNorm : Norm<Codec> {
  const NormParams& norm;
  u32 bytes = norm.hidden * Codec::BYTES;
  u32 turn = 0;

  __device__ static u32 offset(u32 section, int half) {
    return section * SECTION + half * STRIPE + thread_index() * VECTOR;
  }

  // Elements past the row's end are zero.
  __device__ uint4 load(const char* row, u32 at) const {
    return at >= bytes ? uint4{}
           : Short     ? Access().load(row + at)
                       : load_vector(row + at, bytes - at);
  }

  __device__ void load(Section& into, const char* row, u32 section) const {
    into[0] = load(row, offset(section, 0)), into[1] = load(row, offset(section, 1));
  }

  __device__ void store(char* row, const Section& from, u32 section) const {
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
    const float result = across_warp(values, combine);
    const u32 lane = thread_index() % WARP;
    if (lane < 2) results[lane * WARPS + thread_index() / WARP] = result;
    __syncthreads();
    return across_warp(results[lane], combine);
  }

  __device__ void normalize(char* data, char* residual, bool is_last_row) {
    const u32 last = Short ? 0 : (bytes - 1) / SECTION;
    Section x, sums, weights;
    float stack[17], total;
#pragma unroll 1
    for (u32 section = 0, depth = 0; section <= last; section++) {
      load(x, residual, section);
      if (Short) load(weights, norm.weight, 0);
      if (Short) await_earlier_kernels();
      // Any sooner, the next kernel's blocks would take the places of ours.
      if (is_last_row) launch_dependents();
      load(sums, data, section);
      x[0] = add_vectors(Codec(), sums[0], x[0]), x[1] = add_vectors(Codec(), sums[1], x[1]);
      store(residual, x, section);
      total = across_block({this->squares(x[0]), this->squares(x[1])}, Add());
      if constexpr (!Short) {
#pragma unroll 1
        for (u32 merges = section == last ? depth : __ffs(~section) - 1; merges > 0; merges--)
          total = add(stack[--depth], total);
        stack[depth++] = total;
      }
    }
    const float factor = norm_factor(norm, total);
#pragma unroll 1
    for (u32 section = 0; section <= last; section++) {
      if (!Short) load(x, residual, section), load(weights, norm.weight, section);
      x[0] = this->scale(x[0], factor, weights[0]), x[1] = this->scale(x[1], factor, weights[1]);
      store(data, x, section);
    }
  }

  __device__ float own_scale(u64 row, const char* result) {
    float largest = 0;
#pragma unroll 1
    for (u32 at = offset(0, 0); at < bytes; at += STRIPE)
      largest = MaxMagnitude()(largest, this->largest(load(result, at)));
    const float scale = row_scale(across_block({largest, 0}, MaxMagnitude()));
    if (thread_index() == 0)
      store_unaligned(norm.scales + 4 * row, make_uint4(Fp32().narrow(scale), 0, 0, 0), 4);
    return scale;
  }

  // Each thread reads back only the part of `result` that it wrote.
  __device__ void store_quantized(u64 row, const char* result) {
    const float scale =
        norm.per_row ? own_scale(row, result) : __uint_as_float(load_unaligned(norm.scales, 4).x);
    const float inverse = __fdiv_rn(1, scale);
#pragma unroll 1
    for (u32 at = offset(0, 0); at < bytes; at += STRIPE) {
      char* to = norm.quantized + (row * bytes + at) / Codec::BYTES;
      const uint4 packed = this->quantize(load(result, at), inverse);
      Short ? store_aligned<VECTOR / Codec::BYTES>(to, packed)
            : store_unaligned(to, packed, min(bytes - at, u32(VECTOR)) / Codec::BYTES);
    }
  }
};

template <bool Short>
__device__ inline void normalize_rows(const NormParams& params) {
  if (!Short) await_earlier_kernels();
  const auto normalize = [&](auto codec) {
    RowNorm<decltype(codec), Short> norm{{}, params};
#pragma unroll 1
    for (u64 row = blockIdx.x; row < params.rows; row += gridDim.x) {
      char* data = params.data + row * norm.bytes;
      norm.normalize(data, params.residual + row * norm.bytes, row + gridDim.x >= params.rows);
      if (params.quantized) norm.store_quantized(row, data);
    }
  };
  if (params.data_type == BF16) return normalize(Bf16());
  params.data_type == F16 ? normalize(Fp16()) : normalize(Fp32());
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    short_rms_norm(const __grid_constant__ NormParams params) {
  normalize_rows<true>(params);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    rms_norm(const __grid_constant__ NormParams params) {
  normalize_rows<false>(params);
}
