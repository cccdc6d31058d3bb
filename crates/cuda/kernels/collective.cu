// Collectives between ranks that can map each other's device memory.
//
// A protocol is a series of *stages*, each of which needs only what the peers did in earlier ones.
// One launch usually runs them all. Where ranks cannot run at the same time, the host launches one
// stage at a time and makes the stream wait in between, so that no kernel has to.
#include "direct.cuh"
#include "inline.cuh"
#include "staged.cuh"

// Returns false if the block has failed.
__device__ inline bool run_by_reference(const Block& block) {
  const Call& call = block.call;
  if (block.runs(0)) block.say_hello();
  if (call.protocol == DIRECT) {
    if (call.last_stage == 0) return true;
    const Direct direct{block, call};
    direct.meet();
    if (block.all_failed()) return false;
    if (block.shared.all_reachable) return direct.run();
    // The host launches all stages at once wherever a buffer can be out of reach.
  }
  return Staged{block, call}.run();
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    collective(const __grid_constant__ Call call) {
  __shared__ BlockMemory shared;
  if (call.ranks == 0) return;
  const Block block(call, shared);
  await_earlier_kernels();
  if (call.protocol == INLINE) {
    if (Inline{block, call}.run()) return;
    block.raise_alarm();
  } else {
    const bool alive = block.begin();
    if (alive && run_by_reference(block)) return;
    block.raise_alarm();
    if (call.protocol == DIRECT && (alive || !block.runs(0))) Direct{block, call}.withdraw();
  }
  block.poison_output();
  shared.watch.hold();
}
