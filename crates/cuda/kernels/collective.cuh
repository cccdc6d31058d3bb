// How a block begins a call, and how it ends one that has failed.
#pragma once
#include "direct.cuh"

// For a kernel with one call. `run` returns false if the block has failed.
template <class Run>
__device__ inline void run_alone(const CollectiveParams& call, BlockState& shared, Run run) {
  if (call.ranks == 0) return;
  const Block block(call, shared);
  await_earlier_kernels();
  if (!run(block)) shared.waiter.hold();
}

// Whether the communicator had not failed when the call began. In a register, it would make the
// copies spill.
__shared__ volatile bool was_alive;

// For a call that may be Direct. If `run` returns false, so does this, with the output poisoned.
template <class Run>
__device__ inline bool run_large(const Block& block, Run run) {
  const bool begun = block.begin();
  if (threadIdx.x == 0) was_alive = begun;
  if (begun && run()) return true;
  block.abort_all_ranks();
  if (block.call.protocol == DIRECT && (was_alive || !block.runs(0)))
    DirectProtocol{block, block.call}.withdraw();
  block.poison_output();
  return false;
}
