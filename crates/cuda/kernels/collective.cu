// Collectives between ranks that can map each other's device memory.
//
// A protocol is a series of *stages*, each of which needs only what the peers did in earlier ones.
// One launch usually runs them all. Where ranks cannot run at the same time, the host launches one
// stage at a time and makes the stream wait in between, so that no kernel has to.
#include "collective.cuh"
#include "ll.cuh"
#include "simple.cuh"

// These return false if the block has failed, and has poisoned its output.
__device__ inline bool give_up(const Block& block) {
  block.abort_all_ranks();
  block.poison_output();
  return false;
}

__device__ inline bool run_ll(const Block& block) {
  return LlProtocol{block, block.call}.run() || give_up(block);
}

__device__ inline bool run_staged(const Block& block) {
  if (block.begin()) {
    if (block.runs(0)) block.send_header();
    if (SimpleProtocol<false>{block, block.call}.run()) return true;
  }
  return give_up(block);
}

__device__ inline bool run_general(const Block& block) {
  const CollectiveParams& call = block.call;
  return run_large(block, [&] {
    if (block.runs(0)) block.send_header();
    if (call.protocol == DIRECT) {
      if (call.last_stage == 0) return true;
      DirectProtocol{block, call}.handshake();
      if (block.all_failed()) return false;
    }
    // The host launches all stages at once wherever a buffer can be out of reach.
    const bool is_direct = call.protocol == DIRECT && block.shared.all_reachable;
    return is_direct ? DirectProtocol{block, call}.run() : SimpleProtocol<true>{block, call}.run();
  });
}

// The usual calls have kernels of their own, which are shorter and keep everything in registers.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    small_collective(const __grid_constant__ CollectiveParams call) {
  __shared__ BlockState shared;
  run_alone(call, shared, [](const Block& block) { return run_ll(block); });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    staged_collective(const __grid_constant__ CollectiveParams call) {
  __shared__ BlockState shared;
  run_alone(call, shared, [](const Block& block) { return run_staged(block); });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    collective(const __grid_constant__ CollectiveParams call) {
  __shared__ BlockState shared;
  run_alone(call, shared, [](const Block& block) { return run_general(block); });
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
    if (blockIdx.x < call.blocks) {
      const Block block(call, shared);
      failed |= !(call.protocol == LL ? run_ll(block) : run_general(block));
    }
    __syncthreads();
    if (threadIdx.x == 0) await_other_blocks(call, index, index + 1 == fused.calls, between);
    __syncthreads();
    // The next call must not begin on an output that is incomplete, so this makes it fail.
    if (between.failed()) between.report(), failed = true;
  }
  if (failed) between.hold();
}
