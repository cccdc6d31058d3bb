// One block's part in a collective. Block b of a rank works only with block b of each peer, on its
// own chunks of every span, so no step needs the whole grid.
//
// Every call opens with a *header* from each block to each peer, in a place that depends on nothing
// but the call's parity. It holds the signature, so a mismatch is always seen, and no rank can get
// more than one call ahead, so two places are enough. The root of a small broadcast needs nothing
// from its peers, and reads their headers only at the start of its next call. After that, blocks
// keep in step with *signals*: a count of them goes to each peer's flag.
//
// A small call lasts about as long as its longest run of instructions, so the host does the
// dividing, and nothing here loops over ranks where a warp's lanes can take one each.
#pragma once
#include "reduce.cuh"
#include "waiting.cuh"

// A word that carries its own valid flag needs no fence. Its reader zeroes it for the next use.
constexpr u64 VALID = 1ull << 63;

// In a flag: the block has failed, and will use its peers' buffers no more.
constexpr u64 WITHDRAWN = ~0ull;

struct CallHeader {
  u64 sequence, count;
  u32 kind, detail, tiles, reachable;
  u64 scalar;
  char *send, *receive;

  static constexpr int PAIRS = 4;

  __device__ static u64 join(u32 low, u32 high) { return low | u64(high) << 32; }

  __device__ void store(ulonglong2* at) const {
    store_relaxed(at, VALID | sequence, VALID | count);
    store_relaxed(at + 1, VALID | join(kind, tiles), VALID | join(detail, reachable));
    store_relaxed(at + 2, VALID | u32(scalar), VALID | scalar >> 32);
    store_relaxed(at + 3, VALID | (u64)send, VALID | (u64)receive);
  }

  __device__ static void clear(ulonglong2* at) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) at[pair] = {};
  }

  // Returns whether all of it is there. The last load acquires, so no stale copy of the peer's
  // buffers stays in our L1.
  __device__ bool load(const ulonglong2* at) {
    const ulonglong2 a = load_relaxed(at), b = load_relaxed(at + 1), c = load_relaxed(at + 2),
                     d = load_acquire(at + 3);
    *this = {a.x & ~VALID,
             a.y & ~VALID,
             u32(b.x),
             u32(b.y),
             u32((b.x & ~VALID) >> 32),
             u32((b.y & ~VALID) >> 32),
             join(c.x, c.y),
             (char*)(d.x & ~VALID),
             (char*)(d.y & ~VALID)};
    return a.x & a.y & b.x & b.y & c.x & c.y & d.x & d.y & VALID;
  }
};

// Copies `bytes` at `offset` of `input` to the same offset of the sinks from `first` on.
__device__ __noinline__ void copy_to_sinks(u32 first, const char* input, u64 offset, u32 bytes) {
  const u32 count = reduction.ranks - first, lane = threadIdx.x % WARP;
  const auto sink = [&](u32 index) { return reduction.sinks[first + index] + offset; };
  const bool aligned = __all_sync(~0u, is_aligned(lane < count ? sink(lane) : input));
  const u32 whole = aligned ? bytes / VECTOR * VECTOR : 0;
  copy_vectors(sink, count, input + offset, whole, 0, Access(), Access());
#pragma unroll 1
  for (u32 index = 0; whole < bytes && index < count; index++)
    copy_unaligned(sink(index), input + offset, whole, bytes);
}

struct BlockState {
  BlockWaiter waiter;
  Counters* counters;
  Counters before;
  // A copy of the parameter, whose first use is slow, and which lanes can only index one by one.
  PeerArgs peers[MAX_PEERS];
  // From the headers, ours included.
  u32 tiles;
  bool all_reachable;
  // A bit for each rank that will not use our buffers: its header is missing, or shows that it will
  // fail too, or the ranks will use staging.
  u32 inactive_ranks;
};

// Checks and clears a peer's header of the call that the block ended without it.
__device__ inline void hear_previous(BlockState& shared, u32 rank, ulonglong2* at) {
  const Counters& before = shared.before;
  CallHeader received;
  if (!shared.waiter.wait(rank, [&] { return received.load(at); })) return;
  const Signature ours = {before.calls, before.unheard_count, before.unheard_kind,
                          before.unheard_detail},
                  theirs = {received.sequence, received.count, received.kind, received.detail};
  if (!(ours == theirs) && shared.waiter.fail(MISMATCHED, rank))
    shared.waiter.call = ours, shared.waiter.theirs = theirs;
  CallHeader::clear(at);
  // The peer writes here again once it has our next header.
  fence();
}

struct Block {
  const CollectiveParams& call;
  BlockState& shared;

  // Needs nothing that earlier kernels wrote.
  __device__ Block(const CollectiveParams& call, BlockState& shared) : call(call), shared(shared) {
    if (threadIdx.x == THREADS / 2) {
      shared.waiter.begin(call.wait_context, call.signature, false, blockIdx.x == 0);
      shared.counters =
          (Counters*)((char*)call.wait_context.abort_flag + call.buffer_layout.counters) +
          blockIdx.x;
      shared.tiles = 1;
    } else if (threadIdx.x == THREADS / 2 + WARP) {
      const ChunkedSpan& input = call.peers[call.rank].send;
      reduction.begin(call.signature, call.rank, call.ranks, call.flow == TWO_SHOT);
      reduction.set_chunks(offset(input, 0), input.bytes, input.chunk, call.blocks, false);
    } else if (header_source() < call.ranks) {
      shared.peers[header_source()] = call.peers[header_source()];
    }
  }

  // Returns false if the communicator has failed before.
  __device__ bool begin() const {
    u32 failed = 0;
    if (threadIdx.x == THREADS / 2) {
      failed = load_relaxed(&call.wait_context.abort_flag->failed);
      const Counters before = shared.before = *shared.counters;
      shared.waiter.call.sequence = before.calls + 1;
      if (failed) shared.waiter.result = STOPPED;
      if ((call.first_stage > 0 || call.last_stage == 0) && blockIdx.x == 0) {
        call.wait_context.status->current = shared.waiter.call;
        store_relaxed(&call.wait_context.status->progress, before.calls << 32 | call.first_stage);
      }
    }
    if (__syncthreads_or(failed)) return false;
    return shared.before.unheard_kind == 0 || receive_previous_headers();
  }

  __device__ const ChunkedSpan& send(u32 rank) const { return shared.peers[rank].send; }
  __device__ const ChunkedSpan& receive(u32 rank) const { return shared.peers[rank].receive; }
  __device__ char* staging(u32 rank) const { return shared.peers[rank].staging; }
  __device__ bool is_peer(u32 rank) const { return rank < call.ranks && rank != call.rank; }
  __device__ bool runs(u32 stage) const {
    return call.first_stage <= stage && stage <= call.last_stage;
  }

  // Where this block's chunk of a tile starts.
  __device__ u64 offset(const ChunkedSpan& span, u32 tile) const {
    return u64(tile * call.blocks + blockIdx.x) * span.chunk;
  }
  __device__ ByteSpan own_chunk(const ChunkedSpan& span, u32 tile) const {
    return window({span.start, span.bytes}, offset(span, tile), span.chunk);
  }

  // Calls `act` with the offset and the length of each of this block's chunks.
  template <class Act>
  __device__ void for_each_chunk(const ChunkedSpan& span, Act act) const {
#pragma unroll 1
    for (u64 at = offset(span, 0); at < span.bytes; at += call.blocks * span.chunk)
      act(at, u32(min(span.bytes - at, u64(span.chunk))));
  }

  // A rank's place among the sinks. The first is the root's if there is one, and otherwise ours.
  __device__ u32 sink_index(u32 rank) const {
    const u32 first = call.flow > TWO_SHOT ? call.root : call.rank;
    return rank + (rank < first ? call.ranks : 0) - first;
  }

  // The peer `distance` ranks on, so that not everybody starts with rank 0.
  __device__ u32 peer_at(u32 distance) const {
    const u32 peer = call.rank + distance;
    return peer < call.ranks ? peer : peer - call.ranks;
  }

  __device__ bool all_failed() const { return shared.waiter.all_failed(); }

  // The index of the header and LL lines that `from` writes at any rank, for this block and call.
  __device__ u32 buffer_index(u32 from, u32 calls_back = 0) const {
    return (blockIdx.x * 2 + (u32(shared.before.calls) - calls_back) % 2) * call.ranks + from;
  }

  // The slots at rank `at` that this block's `stage` writes, which have room for a chunk from each
  // peer. Stages take turns with two sets, from one call to the next too. So a stage may write as
  // soon as the one before it has every peer's signal, while a peer may still read the other set.
  __device__ char* slots(u32 at, u32 stage) const {
    const u32 set = blockIdx.x * 2 + (u32(shared.before.signals) + stage) % 2;
    return staging(at) + call.buffer_layout.slots +
           set * (call.ranks - 1) * call.buffer_layout.tile;
  }

  __device__ u64* flag(u32 at, u32 from) const {
    return (u64*)(staging(at) + call.buffer_layout.flags) + blockIdx.x * MAX_PEERS + from;
  }

  // The last warp receives the headers and the one before it sends ours, each with a lane for each
  // rank. The others can move data meanwhile.
  __device__ u32 header_target() const { return thread_index() - (THREADS - 2 * WARP); }
  __device__ bool in_header_warp() const { return thread_index() >= THREADS - WARP; }
  __device__ u32 header_source() const { return thread_index() - (THREADS - WARP); }
  __device__ ulonglong2* header(u32 at, u32 from, u32 calls_back = 0) const {
    return (ulonglong2*)(staging(at) + call.buffer_layout.headers +
                         buffer_index(from, calls_back) * HEADER_BYTES);
  }

  // Our header for `rank`. If pairs have their own counts, its count is that of `span`.
  __device__ CallHeader make_header(u32 rank, const ChunkedSpan& span) const {
    u64 scalar = call.scalar;
    if (call.scalar_on_device) {
      const uint4 element = load_unaligned((const char*)scalar, 1 << call.element_shift);
      scalar = CallHeader::join(element.x, element.y);
    }
    return {shared.before.calls + 1,
            (call.pairwise ? span.bytes >> call.element_shift : call.signature.count) & ~VALID,
            call.signature.kind,
            call.signature.detail,
            call.tiles,
            call.reachable,
            scalar,
            send(rank).start,
            receive(rank).start};
  }

  __device__ void send_header() const {
    const u32 rank = header_target();
    if (is_peer(rank)) make_header(rank, send(rank)).store(header(rank, call.rank));
  }

  // For the header warp: reads the headers, waiting for them if `blocking`. Complete after the next
  // barrier. With `DIRECT` it makes the ranks' buffers the sources and the sinks.
  template <Protocol protocol>
  __device__ void receive_headers(bool blocking) const {
    const u32 rank = header_source();
    bool inactive = false, differs = false;
    CallHeader received = {};
    if (rank < call.ranks) {
      received = make_header(rank, receive(rank));
      const u64 count = received.count;
      const ulonglong2* at = header(call.rank, rank);
      const auto arrived = [&] { return received.load(at); };
      const bool valid =
          rank == call.rank || (blocking ? shared.waiter.wait(rank, arrived) : arrived());
      const bool same_call = received.sequence == shared.before.calls + 1 &&
                             received.kind == call.signature.kind &&
                             received.detail == call.signature.detail;
      // Where pairs have their own counts, a peer can agree with us while we disagree with it.
      inactive = !valid || !same_call || received.count != count && !call.pairwise;
      if (valid && (!same_call || received.count != count) &&
          shared.waiter.fail(MISMATCHED, rank)) {
        shared.waiter.theirs = {received.sequence, received.count, received.kind, received.detail};
        if (call.pairwise) shared.waiter.call.count = count;
      }
      differs = valid && (received.reachable != call.reachable || call.reachable == 0);
      reduction.scalars[rank] = received.scalar;
      if (protocol != LL && received.tiles > 1) atomicMax(&shared.tiles, received.tiles);
    }
    if (protocol == DIRECT) {
      const bool all_reachable = __all_sync(~0u, !differs);
      const u32 inactive_ranks = __ballot_sync(~0u, inactive || !all_reachable);
      if (rank == 0) shared.inactive_ranks = inactive_ranks, shared.all_reachable = all_reachable;
      const PeerArgs& peer = shared.peers[rank < call.ranks ? rank : 0];
      char* sink = received.receive + peer.output_shift;
      // As an integer, since it is outside shared memory until the offset is added back.
      if (call.buffered) sink = (char*)((u64)dynamic_shared() - offset(receive(call.rank), 0));
      reduction.set_places(rank, received.send + peer.input_shift, sink_index(rank), sink);
    }
  }

  // Returns false if the block has failed.
  __device__ bool receive_previous_headers() const {
    const u32 rank = header_source();
    if (is_peer(rank)) hear_previous(shared, rank, header(call.rank, rank, 1));
    return !all_failed();
  }

  // Tells the peers that all the block has done so far, its `number`th step of this call, is done.
  __device__ void signal(u32 number) const { send_flags(shared.before.signals + number); }

  // Without `releases` it says only that the block has its peers' data.
  __device__ void send_flags(u64 value, bool releases = true) const {
    __syncthreads();
    const u32 peer = thread_index();
    if (is_peer(peer)) {
      u64* at = flag(peer, call.rank);
      if (releases) fence();
      store_relaxed(at, value);
    }
  }

  // Fails the block if the peer has withdrawn instead.
  __device__ bool has_signalled(u32 peer, u32 number) const {
    const u64 value = load_acquire(flag(call.rank, peer));
    if (value == WITHDRAWN) shared.waiter.fail(STOPPED, peer);
    return value >= shared.before.signals + number;
  }

  // The second warp waits for signals, so that it need not wait for the first one's fence too.
  __device__ u32 awaited_rank() const { return thread_index() - WARP; }

  // Waits for every peer's `number`th signal. Complete after the next barrier.
  __device__ void await(u32 number) const {
    const u32 peer = awaited_rank();
    if (is_peer(peer)) shared.waiter.wait(peer, [&] { return has_signalled(peer, number); });
  }

  // For a block that has its peers' headers, and so knows that the next kernel cannot keep them
  // out.
  __device__ void launch_dependents_if_one_tile() const {
    if (call.tiles == 1) launch_dependents();
  }

  // Ends a call that succeeded after `signals` signals.
  __device__ void finish(u32 signals) const {
    if (is_peer(header_source())) CallHeader::clear(header(call.rank, header_source()));
    if (thread_index() == THREADS / 2) {
      *shared.counters = {shared.before.calls + 1, shared.before.signals + signals};
      BlockWaiter::count_success(call.wait_context, call.blocks);
    }
  }

  // Ends a call that only sends. If all ranks take themselves for its root, none reads a header, so
  // the host is told of the call.
  __device__ void finish_unheard() const {
    if (thread_index() != THREADS / 2) return;
    const Signature& ours = shared.waiter.call;
    *shared.counters = {ours.sequence, shared.before.signals, ours.count, ours.kind, ours.detail};
    BlockWaiter::count_success(call.wait_context, call.blocks);
    if (blockIdx.x == 0) log_call(call.wait_context.status, ours, 0);
  }

  // Stops every block of every rank that waits, now and in later calls.
  __device__ void abort_all_ranks() const {
    // Only the first block takes part in every call, so its count is the one to report.
    __syncthreads();
    if (threadIdx.x == 0) {
      const u64 missed = load_relaxed(&call.wait_context.abort_flag->calls) - shared.before.calls;
      shared.waiter.call.sequence += missed;
      shared.waiter.theirs.sequence += missed;
    }
    shared.waiter.report();
    if (threadIdx.x < call.ranks) store_relaxed(&((AbortFlag*)staging(threadIdx.x))->failed, 1);
  }

  __device__ void poison_output() const {
    __syncthreads();
#pragma unroll 1
    for (u32 rank = 0; rank < call.ranks; rank++)
      for_each_chunk(receive(rank),
                     [&](u64 at, u32 bytes) { poison({receive(rank).start + at, bytes}); });
  }
};
