// Collectives between ranks that can map each other's device memory.
//
// A protocol is a series of *stages*, each of which needs only what the peers did in earlier ones.
// One launch usually runs them all. Where ranks cannot run at the same time, the host launches one
// stage at a time and makes the stream wait in between, so that no kernel has to.
#include "direct.cuh"
#include "ll.cuh"
#include "simple.cuh"

// Returns false if the block has failed.
template <bool Fuses>
__device__ inline bool run_direct_or_simple(const Block& block, bool& has_headers) {
  const CollectiveParams& call = block.call;
  if (block.runs(0)) block.send_header();
  if (call.protocol == DIRECT) {
    if (call.last_stage == 0) return true;
    const DirectProtocol<Fuses> direct{block, call};
    direct.handshake();
    if (block.all_failed()) return false;
    has_headers = true;
    if (block.shared.all_reachable) return direct.run();
    // The host launches all stages at once wherever a buffer can be out of reach.
  }
  return SimpleProtocol{block, call}.run();
}

// For a fused call that found a peer's buffers out of reach. Its blocks' chunks are not rows, and a
// block that has failed waits for no other.
__device__ inline void normalize_in_last_block(const CollectiveParams& call) {
  __syncthreads();
  u64* stopped = &call.wait_context.abort_flag->blocks_stopped;
  if (call.norm.weight && __syncthreads_or(threadIdx.x == 0 && is_last_to_arrive(stopped)))
    normalize_rows<true>(call.norm, 0, call.norm.rows, 1);
}

// Only a block that has sent no signal may poison other blocks' rows, since then every rank fails.
__device__ inline void poison_fused_call(const Block& block, bool has_headers) {
  const CollectiveParams& call = block.call;
  const auto poison_rows = [&](Range rows) {
    const u64 start = rows.start * call.norm.hidden,
              len = (rows.end - rows.start) * call.norm.hidden;
    poison({call.norm.data + (start << call.element_shift), len << call.element_shift});
    if (call.norm.quantized) poison({call.norm.quantized + start, len});
  };
  __syncthreads();
  if (has_headers && block.shared.all_reachable)
    return poison_rows(DirectProtocol<true>{block, call}.rows());
  has_headers ? block.poison_output() : poison_rows({0, call.norm.rows});
  normalize_in_last_block(call);
}

// Returns false if the block has failed, and has poisoned its output.
template <bool Fuses>
__device__ inline bool run_call(const Block& block) {
  const CollectiveParams& call = block.call;
  if (call.protocol == LL) {
    if (LlProtocol{block, call}.run()) return true;
    block.abort_all_ranks();
  } else {
    const bool alive = block.begin();
    bool has_headers = false;
    if (alive && run_direct_or_simple<Fuses>(block, has_headers)) {
      if (Fuses && call.norm.data && !block.shared.all_reachable) normalize_in_last_block(call);
      return true;
    }
    block.abort_all_ranks();
    if (call.protocol == DIRECT && (alive || !block.runs(0)))
      DirectProtocol<Fuses>{block, call}.withdraw();
    if (Fuses && call.norm.data) return poison_fused_call(block, has_headers), false;
  }
  block.poison_output();
  return false;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    collective(const __grid_constant__ CollectiveParams call) {
  __shared__ BlockState shared;
  if (call.ranks == 0) return;
  const Block block(call, shared);
  await_earlier_kernels();
  if (!run_call<true>(block)) shared.waiter.hold();
}

// Follows an all-reduce that could not normalise as it went.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    rms_norm(const __grid_constant__ NormParams norm) {
  await_earlier_kernels();
  launch_dependents();
  const u64 bits = (u64)norm.data | (u64)norm.residual | (u64)norm.weight | (u64)norm.quantized;
  if ((bits | norm.hidden * (norm.data_type == F32 ? 4 : 2)) % VECTOR == 0)
    return normalize_rows<true>(norm, blockIdx.x, norm.rows, gridDim.x);
  normalize_rows<false>(norm, blockIdx.x, norm.rows, gridDim.x);
}

// For one thread of each block, after a barrier. Waits until all blocks have ended call `index`.
__device__ inline void await_other_blocks(const CollectiveParams& call, u32 index, bool is_last,
                                          BlockWaiter& waiter) {
  u64* arrived = &call.wait_context.abort_flag->blocks_arrived;
  const u64 all = u64(index + 1) * gridDim.x;
  waiter.begin(call.wait_context, call.signature, false, false);
  fence();
  const bool last_to_arrive = atomicAdd(arrived, 1) + 1 == all;
  const auto have_arrived = [&] { return load_acquire(arrived) >= all; };
  if (is_last && last_to_arrive) atomicExch(arrived, 0);
  if (is_last || waiter.wait(call.rank, have_arrived)) return;
  // The next call will poison its output, which a block that is still at work may be reading.
  const u64 start = nanoseconds();
  while (!have_arrived() && nanoseconds() - start < DRAIN_NS) continue;
}

// A group's calls, one after another, as if each had its own launch.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    collectives(const __grid_constant__ FusedParams fused) {
  __shared__ CollectiveParams call;
  __shared__ BlockState shared;
  __shared__ BlockWaiter between;
  bool failed = false;
#pragma unroll 1
  for (u32 index = 0; index < fused.calls; index++) {
    if (threadIdx.x < fused.words_each)
      ((u64*)&call)[threadIdx.x] = fused.words[index * fused.words_each + threadIdx.x];
    __syncthreads();
    if (blockIdx.x < call.blocks) failed |= !run_call<false>(Block(call, shared));
    __syncthreads();
    if (threadIdx.x == 0) await_other_blocks(call, index, index + 1 == fused.calls, between);
    __syncthreads();
    // The next call must not begin on an output that is incomplete, so this makes it fail.
    if (between.failed()) between.report(), failed = true;
  }
  if (failed) between.hold();
}
