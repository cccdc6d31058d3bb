// FIFOs, which carry scheduled collectives, sends and receives. A FIFO is a ring of slots in memory
// that both ends can reach: the receiver's GPU, or the host. Each end polls only its own state, and
// writes only the other's. For a peer on the network, a proxy thread is the other end.
#pragma once
#include "waiting.cuh"

// Our end of one FIFO, for one thread.
struct FifoEnd {
  const Connection& connection;
  u32 channel;
  bool sends;

  __device__ FifoState* state(char* first) const {
    return (FifoState*)(first + channel * (sizeof(FifoState) + FIFO_SLOTS * connection.slot_bytes));
  }
  __device__ FifoState* ours() const { return state(connection.ours); }
  __device__ FifoState* theirs() const { return state(connection.theirs); }
  __device__ FifoCursor& cursor() const { return connection.cursors[2 * channel + sends]; }

  // Whether slot `number` has room, or data. Fails the block if it never will.
  __device__ bool is_ready(u64 number, BlockWaiter& waiter) const {
    const u64 count = load_acquire(sends ? &ours()->freed : &ours()->filled);
    const u64 limit = (count & ~ENDED) + (sends ? FIFO_SLOTS : 0);
    if (limit > number)
      cursor().limit = limit;
    else if (count & ENDED)
      waiter.fail(ABANDONED, connection.peer);
    return limit > number;
  }

  // Where the payload of a slot that is ready goes, or is.
  __device__ char* slot(u64 number, u32 bytes) const {
    const u32 index = number % FIFO_SLOTS, offset = index * connection.slot_bytes;
    u64 on_gpu = 0;
    if (connection.proxied == PROXIED_DIRECTLY && bytes >= MIN_DIRECT_BYTES) {
      on_gpu = load_acquire(sends ? &ours()->gpu_slots : &ours()->on_gpu[index]);
      if (sends) theirs()->on_gpu[index] = on_gpu = on_gpu ? on_gpu + offset : 0;
    }
    return on_gpu ? (char*)on_gpu : (char*)((sends ? theirs() : ours()) + 1) + offset;
  }

  // Writes the header of a slot that is ready, or checks it. `call` is what an error would show.
  // The payload may be read meanwhile, since a block that fails passes nothing on.
  __device__ void match(u64 number, const SlotHeader& due, const Signature& call,
                        BlockWaiter& waiter) const {
    if (sends) {
      theirs()->headers[number % FIFO_SLOTS] = due;
      return;
    }
    const SlotHeader sent = ours()->headers[number % FIFO_SLOTS];
    const bool same = sent.signature == due.signature && sent.bytes == due.bytes;
    if (!same && waiter.fail(MISMATCHED, connection.peer))
      waiter.call = call, waiter.theirs = sent.signature;
  }

  // Hands a slot to the other end. It comes after a barrier that follows the block's use of it.
  __device__ void release(u64 number) const {
    u64* count = sends ? &theirs()->filled : &theirs()->freed;
    fence();
    store_relaxed(count, number + 1);
  }
};

// Lets the proxy threads that have a bit in `proxies` sleep, unless another launch needs them.
__device__ inline void dismiss_proxies(const WaitContext& at, u64 proxies) {
  if (proxies) fence();
#pragma unroll 1
  for (u32 thread = 0; proxies >> thread != 0; thread++) {
    if (proxies >> thread & 1)
      store_relaxed(&at.status->served[thread], ++at.abort_flag->served[thread]);
  }
}
