// One block's part in a collective. Block b of a rank works only with block b of each peer, on
// stripe b of every piece, so no step needs the whole grid.
//
// Every call opens with a *hello* from each block to each peer, in a place that depends on nothing
// but the call's parity. It holds the signature, so a mismatch is always seen, and no rank can get
// more than one call ahead, so two places are enough. After that, blocks keep in step with
// *signals*: a count of them goes to each peer's flag.
#pragma once
#include "reduce.cuh"
#include "waiting.cuh"

// A word that carries its own "present" mark needs no fence. Its reader zeroes it for the next use.
constexpr u64 PRESENT = 1ull << 32;

enum HelloWord {
  SEQUENCE,
  COUNT,
  COUNT_HIGH,
  KIND,
  DETAIL,
  TILES,
  REACHABLE,
  SCALAR = 8,
  SEND = 10,
  RECEIVE = 12,
  WORDS_USED = 14
};

struct BlockMemory {
  Watch watch;
  Reduction work;
  // Each rank's hello, ours included.
  alignas(8) u32 heard[MAX_PEERS][HELLO_WORDS];
  // A bit for each rank whose hello is missing, or shows that it will fail too.
  u32 strangers;
};

struct Block {
  const Call& call;
  BlockMemory& shared;
  Counters before;

  __device__ Block(const Call& call, BlockMemory& shared) : call(call), shared(shared) {
    const u32 failed = load_relaxed(&call.station.alarm->failed);
    before = *counters();
    if (threadIdx.x == 0) {
      shared.watch.begin(call.station, call.signature, before.calls + 1, GONE, failed,
                         blockIdx.x == 0);
      shared.strangers = 0;
    }
    __syncthreads();
  }

  __device__ char* arena(u32 rank) const { return call.arenas[rank]; }
  __device__ Counters* counters() const {
    return (Counters*)(arena(call.rank) + call.geometry.counters) + blockIdx.x;
  }
  __device__ Piece mine(Piece piece) const { return stripe(piece, blockIdx.x, gridDim.x); }
  __device__ bool is_peer(u32 rank) const { return rank < call.ranks && rank != call.rank; }
  __device__ bool runs(u32 stage) const {
    return call.first_stage <= stage && stage <= call.last_stage;
  }
  __device__ bool is_hello_thread() const {
    return hello_rank() < call.ranks && hello_word() < WORDS_USED;
  }

  // The peer `distance` ranks on, so that not everybody turns to rank 0 first.
  __device__ u32 peer_at(u32 distance) const {
    const u32 peer = call.rank + distance;
    return peer < call.ranks ? peer : peer - call.ranks;
  }

  __device__ bool all_failed() const { return shared.watch.all_failed(); }

  // Numbers the mailbox of `from` at any rank, for this block and call.
  __device__ u32 mailbox(u32 from) const {
    return (blockIdx.x * 2 + u32(before.calls) % 2) * call.ranks + from;
  }

  __device__ u64* flag(u32 at, u32 from) const {
    return (u64*)(arena(at) + call.geometry.flags) + blockIdx.x * MAX_PEERS + from;
  }

  // The last threads handle a word of a hello each, and the first are free to move data meanwhile.
  __device__ u32 hello_rank() const { return (THREADS - 1 - threadIdx.x) / HELLO_WORDS; }
  __device__ u32 hello_word() const { return threadIdx.x % HELLO_WORDS; }
  __device__ u64* hello(u32 at, u32 from) const {
    return (u64*)(arena(at) + call.geometry.hellos) + mailbox(from) * HELLO_WORDS + hello_word();
  }

  // This thread's word of a hello whose count, if pairs have their own, is that of `piece`.
  __device__ u32 compose(const Piece& piece) const {
    const u32 word = hello_word(), rank = hello_rank();
    const auto half = [](u64 value, u32 which) { return u32(value >> which % 2 * 32); };
    if (word == COUNT || word == COUNT_HIGH)
      return half(call.pairwise ? piece.bytes >> __ffs(call.element) - 1 : call.signature.count,
                  word - COUNT);
    if (word >= SEND)
      return half((u64)(word >= RECEIVE ? call.receive : call.send)[rank].start, word);
    if (word >= SCALAR) {
      if (!call.scalar_on_device) return half(call.scalar, word);
      const uint4 element = load_ragged((const char*)call.scalar, call.element);
      return word == SCALAR ? element.x : element.y;
    }
    return word == SEQUENCE ? before.calls + 1
           : word == KIND   ? call.signature.kind
           : word == DETAIL ? call.signature.detail
           : word == TILES  ? call.tiles
                            : call.reachable;
  }

  __device__ void say_hello() const {
    if (is_hello_thread() && is_peer(hello_rank()))
      store_relaxed(hello(hello_rank(), call.rank), PRESENT | compose(call.send[hello_rank()]));
  }

  // Reads the hellos, waiting for them if `patient`. Complete after the next barrier.
  __device__ void hear(bool patient) const {
    const u32 rank = hello_rank(), word = hello_word();
    u64 value = 0;
    bool differs = false;
    if (is_hello_thread()) {
      const u32 expected = compose(call.receive[rank]);
      const auto arrived = [&] {
        return ((value = load_relaxed(hello(call.rank, rank))) & PRESENT) != 0;
      };
      if (rank == call.rank)
        value = PRESENT | expected;
      else if (!arrived() && patient)
        shared.watch.wait(rank, arrived);
      shared.heard[rank][word] = value;
      differs = value & PRESENT && word <= DETAIL && u32(value) != expected;
      // Where pairs have their own counts, a peer may agree with ours although we disagree with
      // its.
      const bool mutual = differs && !(call.pairwise && (word == COUNT || word == COUNT_HIGH));
      if (mutual || !(value & PRESENT)) atomicOr(&shared.strangers, 1 << rank);
      if (word == SCALAR || word == SCALAR + 1)
        ((u32*)&shared.work.scalars[rank])[word - SCALAR] = value;
    }
    // A hello is one warp's to read. Only once all of it is in may a difference stop the others.
    __syncwarp();
    if (differs && shared.watch.fail(MISMATCHED, rank)) {
      const u32* theirs = shared.heard[rank];
      const u64 sequence = (before.calls + 1 & ~0ull << 32) | theirs[SEQUENCE];
      shared.watch.theirs = {sequence, theirs[COUNT] | u64(theirs[COUNT_HIGH]) << 32, theirs[KIND],
                             theirs[DETAIL]};
      if (call.pairwise) shared.watch.call.count = call.receive[rank].bytes / call.element;
    }
  }

  __device__ char* heard_pointer(u32 rank, HelloWord word) const {
    return *(char**)&shared.heard[rank][word];
  }

  // Tells the peers that all the block has done so far, its `number`th step of this call, is done.
  __device__ void signal(u32 number) const {
    __syncthreads();
    if (is_peer(threadIdx.x)) {
      fence();
      store_relaxed(flag(threadIdx.x, call.rank), before.signals + number);
    }
  }

  __device__ bool has_signalled(u32 peer, u32 number) const {
    return load_acquire(flag(call.rank, peer)) >= before.signals + number;
  }

  // Waits for every peer's `number`th signal. Complete after the next barrier.
  __device__ void await(u32 number) const {
    const u32 peer = threadIdx.x;
    if (is_peer(peer)) shared.watch.wait(peer, [&] { return has_signalled(peer, number); });
  }

  // Ends a call that succeeded after `signals` signals.
  __device__ void finish(u32 signals) const {
    if (is_hello_thread() && is_peer(hello_rank())) *hello(call.rank, hello_rank()) = 0;
    if (threadIdx.x == 0) {
      *counters() = {before.calls + 1, before.signals + signals};
      shared.watch.count_success();
    }
  }

  // Stops every block of every rank that waits, now and in later calls.
  __device__ void raise_alarm() const {
    shared.watch.report();
    if (threadIdx.x < call.ranks) store_relaxed(&((Alarm*)arena(threadIdx.x))->failed, 1);
  }

  __device__ void poison_output() const {
    __syncthreads();
    for (u32 rank = 0; rank < call.ranks; rank++) poison(mine(call.receive[rank]));
  }
};
