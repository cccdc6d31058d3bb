// The kernels of a fused all-reduce. In a one-shot call on short rows, each block has one chunk, of
// whole rows, and normalises it too. Any other call is followed by a kernel for the norm.
#include "collective.cuh"
#include "norm.cuh"

template <bool Short>
__device__ inline void normalize_rows(const NormParams& params) {
  await_earlier_kernels();
  with_norm_codec(params, [&](auto codec) {
    Norm<decltype(codec), Short> norm{params};
#pragma unroll 1
    for (u64 row = blockIdx.x; row < params.rows; row += gridDim.x) {
      char* data = params.data + row * norm.bytes;
      // Any sooner, the next kernel's blocks would take the places of ours.
      if (row + gridDim.x >= params.rows) launch_dependents();
      if constexpr (Short)
        norm.normalize_short(row, data, [&](Section& sums) { norm.load(sums, data); });
      else
        norm.normalize_any(row);
      norm.quantize(row, data);
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    short_rms_norm(const __grid_constant__ NormParams params) {
  normalize_rows<true>(params);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    rms_norm(const __grid_constant__ NormParams params) {
  normalize_rows<false>(params);
}

// Adds up the ranks' aligned inputs from `start` on.
template <class Codec>
__device__ inline void sum_row(const Norm<Codec, true>& norm, u32 ranks, u64 start, Section& sums) {
  with_leaves<Codec>(ranks, 1, [&](auto sum) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u32 at = norm.offset(0, half);
      uint4 held[sum.LEAVES];
#pragma unroll
      for (int rank = 0; rank < sum.LEAVES; rank++)
        held[rank] = sum.has(rank) && at < norm.bytes
                         ? Access().load(reduction.sources[rank] + start + at)
                         : sum.identity();
      sums[half] = sum(held);
    }
  });
}

// Returns false if the block has failed.
__device__ inline bool reduce_and_normalize(const Block& block) {
  const CollectiveParams& call = block.call;
  const DirectProtocol direct{block, call};
  if (!open_call(block)) return false;
  const bool is_direct = call.protocol == DIRECT && block.shared.all_reachable;
  if (!is_direct && !SimpleProtocol<true>{block, call}.run()) return false;
  const bool sums_in_registers =
      is_direct && reduction.aligned && call.ranks <= 8 && !narrowing_of(call.signature);
  if (is_direct && !sums_in_registers) reduce(), direct.release_inputs();
  if (!is_direct) __syncthreads();
  const u32 first = blockIdx.x * call.block_rows,
            end = min(first + call.block_rows, u32(call.norm.rows));
  with_norm_codec(call.norm, [&](auto codec) {
    Norm<decltype(codec), true> norm{call.norm};
#pragma unroll 1
    for (u32 row = first; row < end; row++) {
      char* result = is_direct ? (char*)dynamic_shared() + (row - first) * norm.bytes
                               : call.norm.data + row * norm.bytes;
      norm.normalize_short(row, result, [&](Section& sums) {
        if (!sums_in_registers) return norm.load(sums, result);
        sum_row(norm, call.ranks, row * norm.bytes, sums);
        if (row + 1 == end) direct.release_inputs();
      });
      norm.quantize(row, result);
    }
  });
  return !is_direct || direct.store_buffered();
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    fused_all_reduce(const __grid_constant__ CollectiveParams call) {
  __shared__ BlockState shared;
  if (call.ranks == 0) return;
  const Block block(call, shared);
  await_earlier_kernels();
  const bool alive = block.begin();
  if (alive && reduce_and_normalize(block)) return;
  fail_call(block, alive);
  const u64 chunk = call.block_rows * call.norm.hidden;
  if (call.norm.quantized)
    poison(window({call.norm.quantized, call.norm.rows * call.norm.hidden}, blockIdx.x * chunk,
                  chunk));
  shared.waiter.hold();
}
