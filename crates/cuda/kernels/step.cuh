// The data of one step of a program, on one tile: where it is, and how it is copied or combined.
#pragma once
#include "memory.cuh"
#include "numbers.cuh"

// The call that a block is running.
struct RunningCall {
  ScheduledCall call;
  const char* arguments;
  const char* program;
  char* scratch;
  char** slots;  // For each of the step's operands that is a peer, where its message is.
  u32 ranks;

  template <class T>
  __device__ const T* at(u32 offset) const {
    return (const T*)(program + offset);
  }
  __device__ const ProgramHeader& header() const { return *at<ProgramHeader>(0); }
  __device__ const ProgramStep* steps() const { return at<ProgramStep>(sizeof(ProgramHeader)); }

  __device__ u64 part_start(const PartedBuffer& buffer, u32 part) const {
    return buffer.bounds ? ((const u64*)(arguments + buffer.bounds))[part]
                         : min(part * buffer.stride, buffer.len);
  }

  __device__ bool is_wide(const Operand& operand) const {
    return operand.place == INPUT ? narrowing_of(call.signature)
                                  : call.wide_forms >> operand.form & 1;
  }
  __device__ u32 shift(const Operand& operand) const {
    return is_wide(operand) ? 2 : call.element_shift;
  }
};

__shared__ RunningCall running;

// The part of one block that lies in a tile, in elements.
struct Piece {
  u64 input, output;
  u32 len;
  u32 index;   // Among the step's blocks.
  u32 before;  // Where it starts in a message.
};

struct StepTile {
  const ProgramStep* step;
  u32 tile;
  u32 turn;  // How many tiles the channel had before this one.

  __device__ const Operand& operand(u32 index) const {
    return running.at<Operand>(step->operands)[index];
  }
  __device__ u32 operands() const { return step->sources + step->sinks; }
  __device__ bool writes_output() const { return operand(operands() - 1).place == OUTPUT; }

  __device__ bool scales(const Operand& source) const {
    return source.place == INPUT && operator_of(running.call.signature) == PRE_MUL_SUM;
  }
  __device__ bool only_copies() const {
    return step->sources == 1 && !scales(operand(0)) &&
           running.is_wide(operand(0)) == running.is_wide(operand(1));
  }

  __device__ u64 block_len(u32 index) const {
    const BlockParts parts = running.at<BlockParts>(step->blocks)[index];
    const PartedBuffer& buffer = step->sized_by_output ? running.call.output : running.call.input;
    const u32 part = step->sized_by_output ? parts.output : parts.input;
    return running.part_start(buffer, part + 1) - running.part_start(buffer, part);
  }

  // Calls `act` with each piece that is not empty, and returns the length of a message of them all.
  // Each piece of a message starts a vector.
  template <class Act>
  __device__ u32 for_each_piece(Act act) const {
    const ScheduledCall& call = running.call;
    const u64 start = u64(tile) * call.tile_len;
    u32 end = 0;
#pragma unroll 1
    for (u32 index = 0; index < step->block_count; index++) {
      const u64 len = block_len(index);
      if (len <= start) continue;
      const BlockParts parts = running.at<BlockParts>(step->blocks)[index];
      const u32 mask = (VECTOR >> call.element_shift) - 1;
      const Piece piece = {running.part_start(call.input, parts.input) + start,
                           running.part_start(call.output, parts.output) + start,
                           u32(min(len - start, u64(call.tile_len))), index, end + mask & ~mask};
      act(piece);
      end = piece.before + piece.len;
    }
    return end;
  }

  __device__ char* locate(u32 index, const Piece& piece) const {
    const ScheduledCall& call = running.call;
    const Operand& place = operand(index);
    if (place.place == PEER) return running.slots[index] + (piece.before << running.shift(place));
    if (place.place == INPUT) return call.input.start + (piece.input << running.shift(place));
    if (place.place == OUTPUT) return call.output.start + (piece.output << call.element_shift);
    const u32 depth = running.header().depth, cell = running.at<u32>(place.offset)[piece.index];
    const u32 cell_bytes = call.tile_len << (call.wide_forms ? 2 : call.element_shift);
    return running.scratch + u64(cell * depth + (turn & depth - 1)) * cell_bytes;
  }

  // Data that is already in place is neither copied nor, on failure, overwritten.
  __device__ bool is_in_place(const Piece& piece) const {
    return step->sources == 1 && operand(0).place == INPUT && writes_output() &&
           locate(0, piece) == locate(operands() - 1, piece);
  }
};

// Reads the source once. Short pieces start at different warps, so that they go side by side.
__device__ __noinline__ void copy_pieces(StepTile work) {
  u32 first_warp = 0;
  work.for_each_piece([&](const Piece& piece) {
    const u32 sinks = work.step->sinks - work.is_in_place(piece);
    if (sinks == 0) return;
    const u32 bytes = piece.len << running.shift(work.operand(0));
    const auto sink = [&](u32 index) { return work.locate(1 + index, piece); };
    const char* from = work.locate(0, piece);
    const u32 whole = is_aligned(from) && is_aligned(sink(sinks - 1)) ? bytes / VECTOR * VECTOR : 0;
    copy_vectors(sink, sinks, from, whole, first_warp, Access(), Access());
#pragma unroll 1
    for (u32 index = 0; whole < bytes && index < sinks; index++)
      copy_unaligned(sink(index), from, whole, bytes);
    first_warp += batches(bytes);
  });
}

// A thread's accumulators: a vector of them from each of several rows of a piece. `Stored` is the
// codec of the elements in memory, of which only the first `left` may exist.
template <class Codec>
struct Accumulators {
  typedef typename Codec::Wide Wide;
  static constexpr int N = VECTOR / sizeof(Wide), ROW_LEN = WARP * N;
  // The types that models train in keep several loads in flight.
  static constexpr int ROWS = Codec::IS_FLOAT && (Codec::BYTES == 2 || Codec::BYTES == 4) ? 4 : 1;
  Wide rows[ROWS][N];

  template <class Stored>
  __device__ static bool has_whole_groups(const char* at, u32 left) {
    return is_aligned(at, N * Stored::BYTES) && (left % N == 0 || left >= ROWS * ROW_LEN);
  }

  template <class Stored>
  __device__ void load(Stored codec, const char* at, u32 left) {
    constexpr int BYTES = N * Stored::BYTES;
    uint4 held[ROWS] = {};
    if (has_whole_groups<Stored>(at, left)) {
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        if (row * ROW_LEN < left) held[row] = load_aligned<BYTES>(at + row * WARP * BYTES);
    } else {
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        if (row * ROW_LEN < left)
          held[row] = load_unaligned(at + row * WARP * BYTES,
                                     min(left - row * ROW_LEN, u32(N)) * Stored::BYTES);
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++)
#pragma unroll
      for (int i = 0; i < N; i++) rows[row][i] = codec.widen(element<Stored::BYTES>(held[row], i));
  }

  template <class Stored>
  __device__ void store(Stored codec, char* at, u32 left) const {
    constexpr int BYTES = N * Stored::BYTES;
    const bool whole = has_whole_groups<Stored>(at, left);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      if (row * ROW_LEN >= left) break;
      const uint4 packed = pack(codec, rows[row]);
      if (whole)
        store_aligned<BYTES>(at + row * WARP * BYTES, packed);
      else
        store_unaligned(at + row * WARP * BYTES, packed,
                        min(left - row * ROW_LEN, u32(N)) * Stored::BYTES);
    }
  }

  template <class Change>
  __device__ void change_each(Change change) {
#pragma unroll
    for (int row = 0; row < ROWS; row++)
#pragma unroll
      for (int i = 0; i < N; i++) rows[row][i] = change(rows[row][i]);
  }

  __device__ void combine(Codec codec, Operator op, const Accumulators& other) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) codec.combine(op, rows[row], other.rows[row]);
  }
};

// Calls `act` with the codec that an operand is stored in, and the address of element `at`.
template <class Codec, class Act>
__device__ inline void with_stored(Codec codec, StepTile work, u32 index, const Piece& piece,
                                   u32 at, Act act) {
  char* start = work.locate(index, piece);
  if constexpr (Codec::IS_FLOAT && Codec::BYTES < 4) {
    if (running.is_wide(work.operand(index))) return act(Fp32(), start + at * 4);
  }
  act(codec, start + at * Codec::BYTES);
}

// Runs the step's stack machine on this thread's elements from `at` on. The top of the stack stays
// in registers.
template <class Codec>
__device__ inline void combine_rows(Codec codec, StepTile work, const Piece& piece, u32 at) {
  typedef typename Codec::Wide Wide;
  const Operator op = operator_of(running.call.signature);
  const u32 left = piece.len - at, sources = work.step->sources;
  Accumulators<Codec> below[MAX_STACK - 2], top = {}, value;
  u32 depth = 0;
#pragma unroll 1
  for (u32 index = 0; index < sources; index++) {
    const Operand source = work.operand(index);
    if (index > 0 && source.merges == 0) below[depth++] = top;
    with_stored(codec, work, index, piece, at,
                [&](auto stored, const char* from) { value.load(stored, from, left); });
    if (work.scales(source)) {
      const Wide scalar = codec.widen(running.call.scalar);
      value.change_each([&](Wide leaf) { return codec.times(leaf, scalar); });
    }
#pragma unroll 1
    for (u32 merge = 0; merge < source.merges; merge++) {
      if (merge > 0) top = below[--depth];
      value.combine(codec, op, top);
    }
    top = value;
  }
  if (op == AVG && work.operand(sources).form == FINISHED)
    top.change_each([&](Wide sum) { return codec.average(sum, running.ranks); });
#pragma unroll 1
  for (u32 index = sources; index < work.operands(); index++)
    with_stored(codec, work, index, piece, at,
                [&](auto stored, char* to) { top.store(stored, to, left); });
}

template <class Codec>
__device__ __noinline__ void combine_pieces(Codec codec, StepTile work) {
  typedef Accumulators<Codec> Shape;
  constexpr u32 WARP_LEN = Shape::ROWS * Shape::ROW_LEN;
  u32 first_warp = 0;
  work.for_each_piece([&](const Piece& piece) {
    const u32 thread = thread_index();
    u32 at = (thread / WARP - first_warp) % WARPS * WARP_LEN + thread % WARP * Shape::N;
#pragma unroll 1
    for (; at < piece.len; at += WARPS * WARP_LEN) combine_rows(codec, work, piece, at);
    first_warp += (piece.len + WARP_LEN - 1) / WARP_LEN;
  });
}

// For the whole block, once the messages are ready.
__device__ inline void move_data(StepTile work) {
  if (work.only_copies()) return copy_pieces(work);
  with_codec(type_of(running.call.signature), [&](auto codec) { combine_pieces(codec, work); });
}
