// Pieces go a tile at a time through *slots* in the receiver's arena, so no peer touches a user's
// buffer. Each stage writes one set of slots and reads the other, which the stage before it wrote.
//
// One warp lays out a stage while the block waits for its peers, so that the others only move data.
#pragma once
#include "block.cuh"

struct Move {
  char* to;
  const char* from;
  u32 bytes;
  u32 turn;
};

// A stage's copies, by the distance to the rank that each is with.
__shared__ Move collects[MAX_PEERS], pushes[MAX_PEERS];

// A reduction needs every register, and this is quicker to read back than a spill.
__shared__ volatile u32 current_stage;

template <Route route>
__device__ __noinline__ void run_moves(u32 first, u32 ranks) {
#pragma unroll 1
  for (u32 distance = first; distance < ranks; distance++) {
    const Move move = (route == TO_STAGING ? pushes : collects)[distance];
    copy_in_turn<route>(move.to, move.from, move.bytes, move.turn);
  }
}

struct Staged {
  const Block& block;
  const Call& call;

  // The slot at rank `at` that `from` writes in `stage`.
  __device__ char* slot(u32 at, u32 from, u32 stage) const {
    const u32 set = blockIdx.x * 2 + (u32(block.shared.before.signals) + stage) % 2;
    return block.arena(at) + call.geometry.slots +
           (set * (call.ranks - 1) + from - (from > at)) * call.geometry.tile;
  }

  __device__ bool shares() const { return call.shape == SHARE; }
  __device__ bool combines(u32 stage) const {
    return shares() ? stage % 2 : call.shape == REDUCE && stage > 0;
  }

  __device__ bool pushes_in(u32 stage) const { return !shares() || stage % 2 == 0; }
  __device__ bool is_last(u32 stage) const {
    return stage > 0 && stage == block.shared.tiles << shares();
  }

  // For the hello warp, a lane for each rank. Complete after the next barrier.
  __device__ void lay_out(u32 stage) const {
    const u32 lane = block.hello_rank(), peer = block.peer_at(lane), tile = stage - 1 >> shares();
    const bool active = lane < call.ranks;
    if (combines(stage)) {
      const Piece output = block.mine(block.receive(call.rank), tile);
      const char* source = nullptr;
      char* sink = nullptr;
      if (active) {
        source = lane == call.rank ? block.mine(block.send(call.rank), tile).start
                                   : slot(call.rank, lane, stage - 1);
        sink = lane == 0 ? output.start : slot(peer, call.rank, stage);
      }
      reduction.set_places(lane, source, lane, sink);
      if (lane == 0) reduction.set_chunks(0, output.bytes, call.geometry.tile, 1, true);
    } else if (active && stage > 0) {
      const Piece piece = block.mine(block.receive(peer), tile);
      const char* from =
          lane > 0 ? slot(call.rank, peer, stage - 1) : block.mine(block.send(peer), tile).start;
      collects[lane] = {piece.start, from, u32(piece.bytes), lane * batches(piece.bytes)};
    }
    if (active && pushes_in(stage)) {
      const Piece piece = block.mine(block.send(peer), stage >> shares());
      pushes[lane] = {slot(peer, call.rank, stage), piece.start, u32(piece.bytes),
                      (call.ranks - 1 + lane) * batches(piece.bytes)};
    }
  }

  // Returns false if the block has failed.
  __device__ bool run() const {
#pragma unroll 1
    for (u32 stage = call.first_stage;; stage++) {
      if (block.in_hello_warp()) {
        if (call.protocol == STAGED && stage == max(call.first_stage, 1u)) block.hear<STAGED>(true);
        lay_out(stage);
        if (block.hello_rank() == 0) current_stage = stage;
      }
      if (stage > 0) block.await(stage);
      if (block.all_failed()) return false;
      if (is_last(stage)) block.admit_next();
      if (combines(stage))
        reduce();
      else if (stage > 0)
        run_moves<FROM_STAGING>(call.shape != MOVE, call.ranks);
      stage = current_stage;
      if (is_last(stage)) {
        block.finish(stage);
        return true;
      }
      if (pushes_in(stage)) run_moves<TO_STAGING>(1, call.ranks);
      block.signal(stage + 1);
      if (stage == call.last_stage) return true;
    }
  }
};
