// How a kernel waits, and how it gives up. The host keeps the deadline, since a GPU's clock runs on
// while its process is suspended.
#pragma once
#include "memory.cuh"

// Tells the host which call has begun, so that it can find a mismatch that no message shows.
// Returns the running hash, from that of the calls before.
__device__ inline u64 log_call(KernelStatus* status, const Signature& call, u64 earlier) {
  const auto mix = [](u64 hash, u64 word) {
    const u64 product = ((hash ^ word) + 1) * 0x9e3779b97f4a7c15;
    return product << 29 | product >> 35;
  };
  const u64 kind = call.kind | u64(call.detail) << 32;
  const auto hash_after = [&](u64 hash) { return mix(mix(hash, call.count), kind); };
  const u64 hash = hash_after(earlier);
  u64* words = (u64*)&status->log[call.sequence % LOGGED_CALLS];
  store_relaxed(words, call.sequence), store_relaxed(words + 1, call.count);
  store_relaxed(words + 2, kind), store_relaxed(words + 3, hash);
  store_relaxed(words + 4, hash_after(hash ^ call.sequence));
  return hash;
}

// What a block's waits share. It lives in shared memory.
struct BlockWaiter {
  WaitContext wait_context;
  Signature call;
  bool reports_call;  // Whether the block tells the host which call is waiting.
  // Why the block gave up, if it did.
  u32 result;
  u32 peer;
  Signature theirs;

  // For one thread, before a barrier. A communicator that has failed stays failed.
  __device__ void begin(const WaitContext& at, const Signature& signature, bool already_failed,
                        bool reports_call) {
    *this = {at, signature, reports_call, already_failed ? STOPPED : SUCCEEDED};
  }

  __device__ void begin(const WaitContext& at) {
    begin(at, {}, load_relaxed(&at.abort_flag->failed), true);
  }

  __device__ bool failed() const { return *(const volatile u32*)&result != SUCCEEDED; }

  // A barrier that also says whether the block has given up.
  __device__ bool all_failed() const { return __syncthreads_or(failed()); }

  // Returns whether this is the block's first reason.
  __device__ bool fail(ResultCode why, u32 blamed) {
    const bool first = atomicCAS(&result, SUCCEEDED, why) == SUCCEEDED;
    if (first) peer = blamed;
    return first;
  }

  // The slow path of a wait, which reads host memory. Returns whether the peer has left.
  __device__ __noinline__ bool check_abort(u32 awaited, u64 since, bool last_chance) {
    const u64 now = nanoseconds(), waited = now > since ? now - since : 0;
    if (last_chance) fail(ABANDONED, awaited);
    if (load_relaxed(&wait_context.abort_flag->failed) || load_relaxed(&wait_context.status->abort))
      fail(STOPPED, awaited);
    if (waited > 1000000) {
      if (reports_call) wait_context.status->current = call;
      store_relaxed(&wait_context.status->awaited[awaited], 1);
    }
    // What a peer wrote before it left is visible after the fence, so one more round of polls
    // decides.
    const bool departed = load_relaxed(&wait_context.status->departed[awaited]);
    if (departed) fence();
    return departed;
  }

  // Polls until `arrived` holds. Returns false if the block has given up instead. What
  // comes through a proxy thread may arrive after its sender has left.
  template <class Condition>
  __device__ bool wait(u32 awaited, Condition arrived, bool proxied = false) {
    constexpr u32 POLLS_BETWEEN_CHECKS = 512;
    u64 since = 0;
    bool last_chance = false, waiting = true;
#pragma unroll 1
    for (u32 polls = 1; waiting && !arrived(); polls++) {
      if (polls % POLLS_BETWEEN_CHECKS == 0) {
        if (since == 0) since = nanoseconds();
        last_chance = check_abort(awaited, since, last_chance) && !proxied;
      }
      waiting = !failed();
    }
    if (since != 0 && waiting) {
      store_relaxed(&wait_context.status->awaited[awaited], 0);
      store_relaxed(&wait_context.status->progress, since);
    }
    return waiting;
  }

  // For one thread of each block that has done its part in a collective.
  __device__ static void count_success(const WaitContext& wait_context, u32 blocks) {
    if (blockIdx.x == 0) atomicAdd(&wait_context.abort_flag->calls, 1);
    if (blocks > 1)
      atomicAdd(&wait_context.abort_flag->blocks_owed, blockIdx.x == 0 ? blocks - 1 : ~0ull);
  }

  // Keeps one failed block, and so the stream, from ending for as long as the host asks. A trap
  // faults the context, so that no later kernel runs.
  __device__ __noinline__ void hold() const {
    if (threadIdx.x != 0 || atomicExch(&wait_context.abort_flag->held, 1) != 0) return;
    u32 action;
    while ((action = load_relaxed(&wait_context.status->on_failure)) == HOLD) __nanosleep(100000);
    if (action == TRAP) __trap();
  }

  // Tells the host, and stops this rank's other blocks and later calls. All threads of a failed
  // block call it.
  __device__ __noinline__ void report() {
    __syncthreads();
    if (threadIdx.x == 0) {
      KernelStatus* status = wait_context.status;
      if (result == STOPPED) {
        store_relaxed(&status->stopped, 1);
      } else if (atomicExch(&wait_context.abort_flag->reported, 1) == 0) {
        status->peer = peer;
        status->ours = call;
        status->theirs = theirs;
        fence();
        store_relaxed(&status->result, result);
      }
      store_relaxed(&wait_context.abort_flag->failed, 1);
    }
    __syncthreads();
  }
};

// For one thread of each block, after a barrier. Returns whether all the others have arrived.
__device__ inline bool is_last_to_arrive(u64* count) {
  if (gridDim.x == 1) return true;
  fence();
  const bool last = atomicAdd(count, 1) == gridDim.x - 1;
  if (last) atomicExch(count, 0), fence();
  return last;
}
