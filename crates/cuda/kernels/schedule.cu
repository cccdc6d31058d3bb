// Collectives between any ranks, by the schedules that the host's planner makes.
//
// A call's tiles take its *channels* in turn. A channel runs the whole program on its own tiles,
// through its own FIFOs, so while one waits for the network another works inside the host. A block
// that has several channels runs them in order, so ranks may have different numbers of blocks.
#include "fifo.cuh"
#include "step.cuh"

// The last threads take an operand each, since a small step's data goes to the first.
__device__ inline u32 own_operand() { return THREADS - 1 - thread_index(); }

// Returns false if the block has failed.
__device__ inline bool run_step(StepTile work, u32 channel, BlockWaiter& waiter) {
  const auto fifo = [&] {
    const Connection& connection = *running.at<Connection>(work.operand(own_operand()).offset);
    return FifoEnd{connection, channel, own_operand() >= work.step->sources};
  };
  u64 number = 0;
  u32 len = 0;
  bool has_message = own_operand() < work.operands() && work.operand(own_operand()).place == PEER;
  if (has_message) {
    len = work.for_each_piece([](const Piece&) {});
    // The first tile travels even if it is empty, since it carries the signature.
    has_message = len > 0 || work.tile == 0;
  }
  if (has_message) {
    const FifoEnd end = fifo();
    const FifoCursor cursor = end.cursor();
    number = cursor.slots;
    if (number >= cursor.limit) {
      const auto is_ready = [&] { return end.is_ready(number, waiter); };
      waiter.wait(end.connection.peer, is_ready, end.connection.proxied);
    }
    end.cursor().slots = number + 1;
    running.slots[own_operand()] =
        end.slot(number, len << running.shift(work.operand(own_operand())));
  }
  if (waiter.all_failed()) return false;
  if (has_message) {
    Signature call = running.call.signature;
    if (running.call.pairwise) call.count = work.block_len(0);
    fifo().match(number, {call, len << running.shift(work.operand(own_operand()))}, call, waiter);
  }
  move_data(work);
  if (waiter.all_failed()) return false;
  if (has_message) fifo().release(number);
  return true;
}

// Calls `act` with each step and tile of every `stride`th channel, in the order that the checker of
// schedules has proved, until it returns false. Returns whether it never did.
template <class Act>
__device__ inline bool for_each_step(u32 first, u32 stride, Act act) {
  const ScheduledCall& call = running.call;
  const ProgramHeader& program = running.header();
#pragma unroll 1
  for (u32 channel = first; channel < call.channels; channel += stride) {
    const u32 turns = (call.tiles - channel + call.channels - 1) / call.channels;
#pragma unroll 1
    for (u32 round = 0; round < turns + program.lag; round += program.batch) {
#pragma unroll 1
      for (u32 index = 0; index < program.steps * program.batch; index++) {
        const ProgramStep* step = running.steps() + index / program.batch;
        // A step that lags has no tile yet while this wraps around.
        const u32 turn = round + index % program.batch - step->lag;
        if (turn < turns && !act({step, turn * call.channels + channel, turn}, channel))
          return false;
      }
    }
  }
  return true;
}

__device__ __noinline__ void poison_call() {
  for_each_step(0, 1, [](StepTile work, u32) {
    if (!work.writes_output()) return true;
    work.for_each_piece([&](const Piece& piece) {
      if (!work.is_in_place(piece))
        poison({work.locate(work.operands() - 1, piece), piece.len << running.call.element_shift});
    });
    return true;
  });
}

// Makes the launch's call `index` the running one. Complete after the next barrier.
__device__ __noinline__ void load_call(const ScheduleParams& params, u32 index,
                                       BlockWaiter& waiter) {
  const ScheduledCall& call = ((const ScheduledCall*)params.arguments.start())[index];
  uint4* copy = dynamic_shared() + (params.operands + 1) / 2;
  for (u32 vector = threadIdx.x; vector < call.copied_bytes / VECTOR; vector += THREADS)
    copy[vector] = ((const uint4*)call.program)[vector];
  if (own_operand() != 0) return;
  running = {call,
             params.arguments.start(),
             call.copied_bytes ? (const char*)copy : call.program,
             params.scratch + blockIdx.x * params.scratch_bytes,
             (char**)dynamic_shared(),
             params.ranks};
  if (call.scalar_on_device) {
    const uint4 scalar = load_unaligned((const char*)call.scalar, 1 << call.element_shift);
    running.call.scalar = scalar.x | u64(scalar.y) << 32;
  }
  running.call.signature.sequence = load_relaxed(&params.wait_context.abort_flag->calls) + 1;
  waiter.call = running.call.signature;
  u64& hash = params.wait_context.abort_flag->call_hash;
  if (blockIdx.x == 0 && !waiter.failed())
    hash = log_call(params.wait_context.status, waiter.call, hash);
}

// A later call of the launch may read this one's output, so it waits until all blocks have done
// their part. Returns false if the block has failed.
__device__ inline bool await_other_blocks(const ScheduleParams& params, BlockWaiter& waiter) {
  __syncthreads();
  AbortFlag* counts = params.wait_context.abort_flag;
  const u64 sequence = running.call.signature.sequence;
  if (threadIdx.x == 0 && is_last_to_arrive(&counts->blocks_arrived))
    store_relaxed(&counts->calls, sequence);
  else if (threadIdx.x == 0)
    waiter.wait(params.rank, [&] { return load_acquire(&counts->calls) >= sequence; });
  return !waiter.all_failed();
}

// For one thread of each block, after a barrier. The last block counts the last call if all have
// succeeded, and otherwise returns true.
__device__ inline bool stop(const ScheduleParams& params) {
  AbortFlag* counts = params.wait_context.abort_flag;
  if (!is_last_to_arrive(&counts->blocks_stopped)) return false;
  if (load_relaxed(&counts->failed)) return true;
  store_relaxed(&counts->calls, running.call.signature.sequence);
  dismiss_proxies(params.wait_context, params.proxies);
  return false;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    scheduled(const __grid_constant__ ScheduleParams params) {
  __shared__ BlockWaiter waiter;
  if (params.calls == 0) return;
  if (own_operand() == 0) waiter.begin(params.wait_context);
  const auto run = [&](StepTile work, u32 channel) { return run_step(work, channel, waiter); };
  u32 index = 0;
#pragma unroll 1
  for (;; index++) {
    load_call(params, index, waiter);
    // Until the first time here, the waiter is whatever an earlier kernel left in shared memory.
    __syncthreads();
    if (waiter.all_failed() || !for_each_step(blockIdx.x, gridDim.x, run)) break;
    if (index + 1 == params.calls || !await_other_blocks(params, waiter)) break;
  }
  if (waiter.all_failed()) waiter.report();
  const u64 first_sequence = running.call.signature.sequence - index;
  if (!__syncthreads_or(threadIdx.x == 0 && stop(params))) return;

  // Only now can no block still be reading, as an input, what is about to be overwritten.
  if (own_operand() == 0) waiter.fail(STOPPED, params.rank);
  index = load_relaxed(&params.wait_context.abort_flag->calls) + 1 - first_sequence;
#pragma unroll 1
  for (; index < params.calls; index++) {
    load_call(params, index, waiter);
    __syncthreads();
    poison_call();
    __syncthreads();
  }
  waiter.hold();
}
