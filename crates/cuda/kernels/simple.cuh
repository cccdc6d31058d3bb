// The Simple protocol. Data goes a tile at a time through *slots* in the receiver's staging buffer,
// so no peer touches a user's buffer. Each stage writes one set of slots and reads the other, which
// the stage before it wrote.
//
// One warp lays out a stage while the block waits for its peers, so that the others only move data.
#pragma once
#include "block.cuh"

struct Move {
  char* to;
  const char* from;
  u32 bytes;
  u32 first_warp;
};

// A stage's copies, by the distance to the rank that each is with.
__shared__ Move collects[MAX_PEERS], pushes[MAX_PEERS];

// A reduction needs every register, and this is quicker to read back than a spill.
__shared__ volatile u32 current_stage;

// It reads the number of ranks again and again, since keeping that would spill.
template <CopyDirection direction>
__device__ __noinline__ void run_moves(u32 first) {
#pragma unroll 1
  for (u32 distance = first; distance < *(volatile u32*)&reduction.ranks; distance++) {
    const Move move = (direction == TO_STAGING ? pushes : collects)[distance];
    copy_inlined<direction>(move.to, move.from, move.bytes, move.first_warp);
  }
}

// Without `General` it has no flow with a root, and does not narrow. That makes each stage of the
// usual calls shorter.
template <bool General>
struct SimpleProtocol {
  const Block& block;
  const CollectiveParams& call;

  // The slot at rank `at` that `from` writes in `stage`.
  __device__ char* slot(u32 at, u32 from, u32 stage) const {
    return block.slots(at, stage) + (from - (from > at)) * call.buffer_layout.tile;
  }

  __device__ bool two_shot() const { return call.flow >= TWO_SHOT; }
  __device__ bool has_flow(DataFlow rooted) const { return General && call.flow == rooted; }
  // The root of a broadcast has nothing to pass on, and fills its own output while the others do.
  __device__ bool scatters() const {
    return has_flow(SCATTER_ALL_GATHER) && call.rank == call.root;
  }
  __device__ bool combines(u32 stage) const {
    return two_shot() ? stage % 2 && !scatters() : call.flow == REDUCE && stage > 0;
  }
  __device__ bool copies_in(u32 stage) const { return scatters() ? stage % 2 : stage > 0; }

  __device__ bool pushes_in(u32 stage) const { return !two_shot() || stage % 2 == 0; }
  __device__ bool is_last(u32 stage) const {
    return stage > 0 && stage == block.shared.tiles << two_shot();
  }

  // For the header warp, a lane for each rank. Complete after the next barrier.
  __device__ void lay_out(u32 stage) const {
    const u32 lane = block.header_source(), peer = block.peer_at(lane),
              tile = stage - 1 >> two_shot();
    const bool active = lane < call.ranks;
    if (combines(stage)) {
      const bool gathers = has_flow(REDUCE_GATHER) && call.rank != call.root;
      const ByteSpan output =
          block.own_chunk(gathers ? block.send(call.rank) : block.receive(call.rank), tile);
      const char* source = nullptr;
      char* sink = nullptr;
      if (active) {
        source = lane == call.rank ? block.own_chunk(block.send(call.rank), tile).start
                                   : slot(call.rank, lane, stage - 1);
        sink = lane == 0 ? output.start : slot(peer, call.rank, stage);
      }
      reduction.set_places(lane, source, General ? block.sink_index(peer) : lane, sink);
      const u64 bytes = output.bytes << (gathers || !General ? 0 : narrowing_of(call.signature));
      if (lane == 0) reduction.set_chunks(0, bytes, call.buffer_layout.tile, 1, true);
    } else if (active && copies_in(stage)) {
      const ByteSpan span = block.own_chunk(block.receive(peer), tile);
      const bool is_ours = lane == 0 || scatters();
      const char* from = is_ours ? block.own_chunk(block.send(peer), tile).start
                                 : slot(call.rank, peer, stage - 1);
      collects[lane] = {span.start, from, u32(span.bytes), lane * batches(span.bytes)};
    }
    if (active && pushes_in(stage)) {
      const ByteSpan span = block.own_chunk(block.send(peer), stage >> two_shot());
      pushes[lane] = {slot(peer, call.rank, stage), span.start, u32(span.bytes),
                      (call.ranks - 1 + lane) * batches(span.bytes)};
    }
  }

  // Returns false if the block has failed.
  __device__ bool run() const {
#pragma unroll 1
    for (u32 stage = call.first_stage;; stage++) {
      if (block.in_header_warp()) {
        if (call.protocol == SIMPLE && stage == max(call.first_stage, 1u))
          block.receive_headers<SIMPLE>(true);
        lay_out(stage);
        if (block.header_source() == 0) current_stage = stage;
      }
      if (stage > 0) block.await(stage);
      if (block.all_failed()) return false;
      if (is_last(stage)) block.launch_dependents_if_one_tile();
      if (combines(stage) && has_flow(SCATTER_ALL_GATHER))
        copy_to_sinks(1, reduction.sources[call.root], 0, reduction.end);
      else if (combines(stage))
        reduce();
      else if (copies_in(stage))
        run_moves<FROM_STAGING>(call.flow != MOVE);
      stage = current_stage;
      if (is_last(stage)) {
        block.finish(stage);
        return true;
      }
      if (pushes_in(stage)) run_moves<TO_STAGING>(1);
      block.signal(stage + 1);
      if (stage == call.last_stage) return true;
    }
  }
};
