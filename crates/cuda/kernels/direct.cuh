// The Direct protocol: ranks read and write each other's buffers, whose addresses are in the
// headers. The ranks are threads of one process, or the buffers are in windows. A block that has
// sent its header may not end while a peer can still use them, not even when it fails.
//
// An all-reduce in one shot is *buffered*. Every rank reads all the inputs, and keeps its result in
// shared memory until the peers have read its input, which may be its output too. No rank writes to
// another's buffer, so it needs no fence.
#pragma once
#include "block.cuh"

// A peer that is known to be at work gets this long to finish, whatever else has failed.
constexpr u64 DRAIN_NS = 20000000000;

struct DirectProtocol {
  const Block& block;
  const CollectiveParams& call;

  // The kernels of a process that has died get this long to be stopped.
  static constexpr u64 DEPARTED_NS = 500000000;
  // A longer gap between two polls means that the GPU was not running this process.
  static constexpr u64 MAX_GAP_NS = 250000000;

  __device__ bool only_reads() const { return call.buffered || call.chunk_rows; }
  // In a call that does go direct, the signal with which a block says that it is done with its
  // peers' buffers.
  __device__ u32 last_signal() const { return call.chunk_rows ? call.tiles : 1; }

  // Receives the headers, and fails the block if any rank has set the abort flag. Of a block that
  // sends its header and then reads the flag, and one that sets the flag and then reads the
  // headers, at least one sees the other. The fence for that overlaps the wait for the headers.
  // Reading a window does no harm even then, since it stays mapped, and the flag says WITHDRAWN.
  __device__ void handshake() const {
    if (block.in_header_warp()) {
      block.receive_headers<DIRECT>(true);
    } else if (block.is_peer(block.header_target()) && !(only_reads() && call.reachable > 1)) {
      full_fence();
      if (load_relaxed(&call.wait_context.abort_flag->failed))
        block.shared.waiter.fail(STOPPED, block.header_target());
    }
  }

  // The root only fills its own output, if that is not its input.
  __device__ void pass_on() const {
    if (call.rank != call.root) {
      return block.for_each_chunk(block.receive(call.rank), [&](u64 at, u32 bytes) {
        copy_to_sinks(1, reduction.sources[call.root], at, bytes);
      });
    }
#pragma unroll 1
    for (u32 rank = 0; rank < call.ranks; rank++) {
      block.for_each_chunk(block.receive(rank), [&](u64 at, u32 bytes) {
        copy(block.receive(rank).start + at, block.send(rank).start + at, bytes);
      });
    }
  }

  __device__ void work() const {
    if (call.flow == SCATTER_ALL_GATHER) return pass_on();
    // One rank's reduction moves bits untouched, unless it multiplies.
    if (call.flow != MOVE && (call.ranks > 1 || operator_of(call.signature) == PRE_MUL_SUM ||
                              narrowing_of(call.signature)))
      return try_short_sum() ? void() : reduce();
    if (call.multicast) {
      // Each rank reads its input once. Its own output may hold it already.
      const ChunkedSpan& input = block.send(block.peer_at(1));
      return block.for_each_chunk(input, [&](u64 at, u32 bytes) {
        copy_to_sinks(block.send(call.rank).bytes == 0, input.start, at, bytes);
      });
    }
#pragma unroll 1
    for (u32 distance = 0; distance < call.ranks; distance++) {
      const u32 from = block.peer_at(distance);
      const ChunkedSpan& output = block.receive(from);
      if (output.start == reduction.sources[from]) continue;
      block.for_each_chunk(output, [&](u64 at, u32 bytes) {
        copy(output.start + at, reduction.sources[from] + at, bytes, distance * batches(bytes));
      });
    }
  }

  // Waits for the peers that may be using our buffers. Returns whether they all did their work.
  __device__ bool drain() const {
    const u32 peer = block.awaited_rank();
    if (block.is_peer(peer) && !(block.shared.inactive_ranks >> peer & 1)) {
      u64 last = nanoseconds(), waited = 0, limit = DRAIN_NS;
      while (!block.has_signalled(peer, last_signal())) {
        const u64 now = nanoseconds();
        waited += min(now - last, MAX_GAP_NS), last = now;
        if (waited > 1000000 && load_relaxed(&call.wait_context.status->departed[peer]))
          limit = min(limit, waited + DEPARTED_NS);
        if (waited < limit) continue;
        block.shared.waiter.fail(limit < DRAIN_NS ? ABANDONED : TIMED_OUT, peer);
        break;
      }
    }
    return !block.all_failed();
  }

  // For a one-shot block that has read all that it needs.
  __device__ void release_inputs() const {
    block.send_flags(block.shared.before.signals + 1, false);
    launch_dependents();
  }

  // Ends a buffered call. Returns false if the block has failed.
  __device__ bool store_buffered() const {
    if (!drain()) return false;
    const ByteSpan output = block.own_chunk(block.receive(call.rank), 0);
#pragma unroll 2
    for (u32 at = thread_index() * VECTOR; at < u32(output.bytes); at += STRIPE)
      store_vector(output.start + at, dynamic_shared()[at / VECTOR], u32(output.bytes) - at);
    block.finish(1);
    return true;
  }

  // Runs the stages from 1 on, after `handshake`.
  __device__ bool run() const {
    if (block.runs(1)) {
      work();
      if (call.buffered) return release_inputs(), store_buffered();
      block.launch_dependents_if_one_tile();
      block.signal(1);
    }
    if (!block.runs(2)) return true;
    if (!drain()) return false;
    block.finish(1);
    return true;
  }

  // After the abort flag is set: lets the peers go, and waits for those that may have missed it.
  __device__ void withdraw() const {
    block.send_flags(WITHDRAWN);
    // Stages are launched apart only where kernels run one at a time, so no peer is at work.
    if (call.first_stage > 0) return;
    __syncthreads();
    full_fence();
    if (block.in_header_warp()) block.receive_headers<DIRECT>(false);
    __syncthreads();
    drain();
  }
};
