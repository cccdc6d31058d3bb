// Collectives between ranks that can map each other's device memory.
//
// A protocol is a series of *stages*, each of which needs only what the peers did in earlier ones.
// One launch usually runs them all. Where ranks cannot run at the same time, the host launches one
// stage at a time and makes the stream wait in between, so that no kernel has to.
#include "block.cuh"

// Small pieces travel with the hello, in *lines* of words that carry their own marks: one trip and
// no fence, for twice the bytes.
__device__ inline bool run_inline(const Block& block) {
  extern __shared__ uint4 arrivals[];
  const Call& call = block.call;
  // Threads are dealt out to the peers, and each takes one vector of a peer's stripe at a time.
  const u32 peers = call.ranks - 1, each = call.geometry.line_capacity / VECTOR;
  const auto line = [&](u32 at, u32 from, u32 vector) {
    return (ulonglong2*)(block.arena(at) + call.geometry.lines) + 2 * block.mailbox(from) * each +
           vector;
  };
  const auto for_each_vector = [&](auto piece_of, auto act) {
    for (u32 index = threadIdx.x; index < peers * each; index += THREADS) {
      const u32 peer = block.peer_at(1 + (index >> __ffs(each) - 1)), vector = index & each - 1;
      const Piece piece = window(block.mine(piece_of(peer)), vector * VECTOR, VECTOR);
      if (piece.bytes > 0) act(peer, vector, piece);
    }
  };

  if (block.runs(0)) {
    block.say_hello();
    for_each_vector(
        [&](u32 peer) { return call.send[peer]; },
        [&](u32 peer, u32 vector, Piece piece) {
          const uint4 data = load_vector(piece.start, piece.bytes);
          store_relaxed(line(peer, call.rank, vector), PRESENT | data.x, PRESENT | data.y);
          store_relaxed(line(peer, call.rank, each + vector), PRESENT | data.z, PRESENT | data.w);
        });
  }
  if (!block.runs(1)) return true;

  const bool moves = call.shape == MOVE;
  const Piece input = block.mine(call.send[call.rank]),
              output = block.mine(call.receive[call.rank]);
  if (threadIdx.x < call.ranks) {
    const u32 rank = threadIdx.x;
    block.shared.work.sources[rank] =
        rank == call.rank ? input.start : (char*)(arrivals + rank * each);
    block.shared.work.sinks[rank] = output.start;
  }
  block.hear(true);
  for_each_vector([&](u32 peer) { return call.receive[moves ? peer : call.rank]; },
                  [&](u32 peer, u32 vector, Piece piece) {
                    ulonglong2 *first = line(call.rank, peer, vector), *second = first + each, low,
                               high;
                    const auto arrived = [&] {
                      low = load_relaxed(first), high = load_relaxed(second);
                      return (low.x & low.y & high.x & high.y & PRESENT) != 0;
                    };
                    if (!block.shared.watch.wait(peer, arrived)) return;
                    *first = *second = {};
                    const uint4 data = make_uint4(low.x, low.y, high.x, high.y);
                    if (moves)
                      store_vector(piece.start, data, piece.bytes);
                    else
                      arrivals[peer * each + vector] = data;
                  });
  if (block.all_failed()) return false;
  if (moves)
    copy(output.start, input.start, output.bytes);
  else
    reduce(block.shared.work, call.signature, call.ranks, 1, output.bytes);
  block.finish(0);
  return true;
}

// Pieces go a tile at a time through *slots* in the receiver's arena, so no peer touches a user's
// buffer. Each stage writes one set of slots and reads the other, which the stage before it wrote.
struct Staged {
  const Block& block;
  const Call& call;

  __device__ Piece tile_of(Piece piece, u32 tile) const {
    return window(block.mine(piece), u64(tile) * call.geometry.tile, call.geometry.tile);
  }

  // The slot at rank `at` that `from` writes in `stage`.
  __device__ char* slot(u32 at, u32 from, u32 stage) const {
    const u32 set = blockIdx.x * 2 + (u32(block.before.signals) + stage) % 2;
    return block.arena(at) + call.geometry.slots +
           (set * (call.ranks - 1) + from - (from > at)) * call.geometry.tile;
  }

  __device__ void push(u32 stage, u32 tile) const {
    for (u32 distance = 1; distance < call.ranks; distance++) {
      const u32 peer = block.peer_at(distance);
      const Piece piece = tile_of(call.send[peer], tile);
      if (piece.bytes > 0) copy<TO_STAGING>(slot(peer, call.rank, stage), piece.start, piece.bytes);
    }
  }

  __device__ void collect(u32 stage, u32 tile) const {
    for (u32 distance = call.shape == MOVE ? 0 : 1; distance < call.ranks; distance++) {
      const u32 from = block.peer_at(distance);
      const Piece piece = tile_of(call.receive[from], tile);
      const char* data =
          distance ? slot(call.rank, from, stage - 1) : tile_of(call.send[from], tile).start;
      if (piece.bytes > 0) copy<FROM_STAGING>(piece.start, data, piece.bytes);
    }
  }

  __device__ void combine(u32 stage, u32 tile) const {
    const Piece output = tile_of(call.receive[call.rank], tile);
    if (threadIdx.x < call.ranks) {
      const u32 rank = threadIdx.x, peer = block.peer_at(rank);
      Reduction& work = block.shared.work;
      work.sources[rank] = rank == call.rank ? tile_of(call.send[rank], tile).start
                                             : slot(call.rank, rank, stage - 1);
      work.sinks[rank] = peer == call.rank ? output.start : slot(peer, call.rank, stage);
    }
    __syncthreads();
    reduce(block.shared.work, call.signature, call.ranks, call.shape == SHARE ? call.ranks : 1,
           output.bytes);
  }

  __device__ void open() const {
    push(0, 0);
    block.signal(1);
  }

  // Runs the stages from 1 on, after the hellos are heard.
  __device__ bool run() const {
    u32 tiles = 1;
    for (u32 rank = 0; rank < call.ranks; rank++)
      tiles = max(tiles, block.shared.heard[rank][TILES]);
    const bool shares = call.shape == SHARE;
    const u32 stages = tiles << shares;
    for (u32 stage = max(call.first_stage, 1u); stage <= min(call.last_stage, stages); stage++) {
      block.await(stage);
      // A peer that withdraws from a direct call signals without having staged anything.
      if (call.protocol == DIRECT && block.is_peer(threadIdx.x) &&
          load_relaxed(&call.station.alarm->failed))
        block.shared.watch.fail(STOPPED, threadIdx.x);
      if (block.all_failed()) return false;
      const u32 next = stage >> shares;
      if (shares && stage % 2) {
        combine(stage, next);
      } else {
        call.shape == REDUCE ? combine(stage, next - 1) : collect(stage, next - 1);
        if (stage < stages) push(stage, next);
      }
      stage < stages ? block.signal(stage + 1) : block.finish(stages);
    }
    return true;
  }
};

// Ranks of one process read and write each other's buffers, whose addresses are in the hellos. A
// block that has said hello may not end while a peer can still use them, not even when it fails.
struct Direct {
  const Block& block;
  const Call& call;

  // A peer that is known to be at work gets this long to finish, whatever else has failed.
  static constexpr u64 DRAIN_NS = 20000000000;

  __device__ void work() const {
    const u64 offset = block.mine(call.receive[call.rank]).start - call.receive[call.rank].start;
    if (call.shape != MOVE) {
      if (threadIdx.x < call.ranks) {
        block.shared.work.sources[threadIdx.x] = block.heard_pointer(threadIdx.x, SEND) + offset;
        block.shared.work.sinks[threadIdx.x] =
            block.heard_pointer(block.peer_at(threadIdx.x), RECEIVE) + offset;
      }
      __syncthreads();
      const int sinks = call.shape == SHARE ? call.ranks : 1;
      return reduce(block.shared.work, call.signature, call.ranks, sinks,
                    block.mine(call.receive[call.rank]).bytes);
    }
    for (u32 rank = 0; rank < call.ranks; rank++) {
      const Piece to = block.mine(call.receive[rank]);
      copy(to.start, block.heard_pointer(rank, SEND) + (to.start - call.receive[rank].start),
           to.bytes);
    }
  }

  // Fails the block if any rank has raised the alarm. Of a block that says hello and then looks
  // here, and one that raises the alarm and then looks for hellos, at least one sees the other.
  __device__ bool alarm_is_raised() const {
    if (threadIdx.x == 0) {
      if (call.ranks > 1) full_fence();
      if (load_relaxed(&call.station.alarm->failed)) block.shared.watch.fail(STOPPED, call.rank);
    }
    return block.all_failed();
  }

  // Waits for the peers that may be using our buffers. Returns whether they all did their work.
  __device__ bool drain() const {
    const u32 peer = threadIdx.x;
    if (block.is_peer(peer) && !(block.shared.strangers >> peer & 1)) {
      const u64 since = nanoseconds();
      while (!block.has_signalled(peer, 1) && nanoseconds() - since < DRAIN_NS) {
      }
      if (!block.has_signalled(peer, 1)) block.shared.watch.fail(TIMED_OUT, peer);
      if (load_relaxed(&call.station.alarm->failed)) block.shared.watch.fail(STOPPED, peer);
    }
    return !block.all_failed();
  }

  __device__ bool run() const {
    if (block.runs(1)) {
      if (alarm_is_raised()) return false;
      work();
      block.signal(1);
    }
    if (!block.runs(2)) return true;
    if (!drain()) return false;
    block.finish(1);
    return true;
  }

  // After the alarm is raised: lets the peers go, and waits for those that may have missed it.
  __device__ void withdraw() const {
    block.signal(1);
    // Stages are launched apart only where kernels run one at a time, so no peer is at work.
    if (call.first_stage > 0) return;
    if (threadIdx.x == 0) block.shared.strangers = 0;
    __syncthreads();
    full_fence();
    block.hear(false);
    __syncthreads();
    drain();
  }
};

// Returns false if the block has failed.
__device__ inline bool run_by_reference(const Block& block) {
  const Call& call = block.call;
  const Staged staged{block, call};
  if (block.runs(0)) {
    block.say_hello();
    if (call.protocol == STAGED) staged.open();
  }
  if (call.last_stage == 0) return true;
  block.hear(true);
  if (block.all_failed()) return false;
  if (call.protocol == DIRECT) {
    bool reachable = true;
    for (u32 rank = 0; rank < call.ranks; rank++) reachable &= block.shared.heard[rank][REACHABLE];
    if (reachable) return Direct{block, call}.run();
    // The host launches all stages at once wherever this can happen.
    staged.open();
  }
  return staged.run();
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    collective(const __grid_constant__ Call call) {
  __shared__ BlockMemory shared;
  if (call.ranks == 0) return;
  const Block block(call, shared);
  if ((call.first_stage > 0 || call.last_stage == 0) && blockIdx.x == 0 && threadIdx.x == 0) {
    call.station.status->current = shared.watch.call;
    store_relaxed(&call.station.status->launches, block.before.calls << 32 | call.first_stage);
  }
  const bool stillborn = block.all_failed();
  if (!stillborn && (call.protocol == INLINE ? run_inline(block) : run_by_reference(block))) return;
  block.raise_alarm();
  if (call.protocol == DIRECT && !(stillborn && block.runs(0))) Direct{block, call}.withdraw();
  block.poison_output();
  shared.watch.hold();
}
