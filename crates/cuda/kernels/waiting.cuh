// How a kernel waits, and how it gives up. No wait here is without a way out.
#pragma once
#include "memory.cuh"

// What a block's waits share. It lives in shared memory.
struct Watch {
  Status* status;
  Alarm* alarm;
  u64 timeout_ns;
  Signature call;
  // Why the block gave up, if it did.
  u32 verdict;
  u32 peer;
  Signature theirs;

  __device__ bool failed() const { return *(const volatile u32*)&verdict != SUCCEEDED; }

  // Returns whether this is the block's first reason.
  __device__ bool fail(Verdict why, u32 blamed) {
    const bool first = atomicCAS(&verdict, SUCCEEDED, why) == SUCCEEDED;
    if (first) peer = blamed;
    return first;
  }

  // The slow part of a wait, which reads host memory. Returns whether the peer has left.
  __device__ __noinline__ bool look_around(u32 awaited, u64 since, bool last_chance) {
    const u64 now = nanoseconds();
    const u32 slot = awaited % MAX_PEERS;
    if (last_chance) fail(ABANDONED, awaited);
    if (load_relaxed(&alarm->failed) || load_relaxed(&status->abort)) fail(STOPPED, awaited);
    if (now > since && now - since > timeout_ns) fail(TIMED_OUT, awaited);
    // What a peer wrote before it left is visible after the fence, so one more round of polls decides.
    const bool departed = load_relaxed(&status->departed) >> slot & 1;
    if (departed) fence();
    if (now > since + 1000000) {
      status->waiting_in = call;
      store_relaxed(&status->waited_ms[slot], (now - since) / 1000000);
    }
    return departed;
  }

  // Polls until `arrived` holds. Returns false if the block has given up instead.
  template <class Condition>
  __device__ bool wait(u32 awaited, Condition arrived) {
    constexpr u32 POLLS_BETWEEN_LOOKS = 512;
    u64 since = 0;
    bool last_chance = false, patient = true;
    for (u32 polls = 1; patient && !arrived(); polls++) {
      if (polls % POLLS_BETWEEN_LOOKS == 0) {
        if (since == 0) since = nanoseconds();
        last_chance = look_around(awaited, since, last_chance);
      }
      patient = !failed();
    }
    if (since != 0 && patient) store_relaxed(&status->waited_ms[awaited % MAX_PEERS], 0);
    return patient;
  }

  // One thread of a failed block tells the host. A block that knows a cause outranks one that was only
  // told to stop.
  __device__ __noinline__ void report() {
    const u32 weight = verdict == STOPPED ? 1 : 2;
    if (atomicMax(&alarm->reported, weight) < weight) {
      if (verdict == STOPPED) {
        store_relaxed(&status->stopped, 1);
      } else {
        status->peer = peer;
        status->ours = call;
        status->theirs = theirs;
        fence();
        store_relaxed(&status->verdict, verdict);
      }
    }
  }
};
