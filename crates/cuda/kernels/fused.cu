// A fused all-reduce between 2, 4 or 8 ranks, which normalises the sums while they are in
// registers. A chunk is whole rows, and every rank normalises all of them.
//
// No rank writes to a peer's input or output. The ranks read each other's inputs in place if all
// can, and otherwise first copy them to each other's slots. In one shot, each rank sums a whole
// chunk. In two, it sums one *piece* of each stripe into its own slots, and the peers read that
// from there.
//
// A block that waits for its peers leaves that to one warp, and the others load the residual.
#include "chunk_norm.cuh"
#include "collective.cuh"

// In registers, these would make a chunk spill.
__shared__ char* volatile slots_by_parity[2][8];
__shared__ volatile u32 piece_bytes;

template <class Codec, int Stripes>
struct AllReduceNormProtocol {
  typedef ChunkVectors<Codec, Stripes> Chunk;

  static constexpr bool TWO_SHOTS = Stripes == MAX_STRIPES;
  // Beyond this the user's data outgrows the L2, and would push the slots out of it.
  static constexpr u32 MAX_CACHED_TILES = 2;

  const Block& block;
  const CollectiveParams& call;
  const NormParams& norm = call.norm;
  const ChunkedSpan& input = call.peers[0].send;

  __device__ bool is_direct() const {
    return call.protocol == DIRECT && block.shared.all_reachable;
  }
  // Where our arrays are not aligned, the kernel only sums, and another applies the norm.
  __device__ bool normalizes() const { return norm.residual != nullptr; }
  __device__ Access user_data() const {
    return TWO_SHOTS ? Access(call.tiles > MAX_CACHED_TILES) : Access();
  }

  // In two shots, the stage that sums a tile. Staging the input takes the stage before.
  __device__ u32 sum_stage(u32 tile) const { return is_direct() ? tile : 2 * tile + 1; }

  __device__ u32 row_bytes() const { return norm.hidden * Codec::BYTES; }
  __device__ ChunkRows rows_of(u32 tile) const {
    const u32 first = (tile * call.blocks + blockIdx.x) * call.chunk_rows;
    return {first, u32(min(max(int(norm.rows - first), 0), int(call.chunk_rows))),
            row_bytes() / SEGMENT};
  }
  __device__ u32 chunk_bytes(u32 tile) const { return rows_of(tile).count * row_bytes(); }
  __device__ Chunk chunk_of(u32 tile) const {
    return {block.offset(input, tile), chunk_bytes(tile)};
  }

  // Complete after the next barrier.
  __device__ void locate_slots() const {
    const u32 rank = thread_index() / 2, parity = thread_index() % 2;
    if (rank < call.ranks) slots_by_parity[parity][rank] = block.slots(rank, parity);
    if (thread_index() == 0) piece_bytes = STRIPE / call.ranks;
  }
  __device__ static char* slots(u32 rank, u32 stage) { return slots_by_parity[stage % 2][rank]; }
  __device__ u32 piece_owner() const { return thread_index() * call.ranks / THREADS; }

  // For warps that neither wait nor signal. Complete after the next barrier.
  __device__ void copy_weights() const {
    constexpr u32 STEP = STRIPE / 2;
    const u32 first = thread_index() * VECTOR - STRIPE / 4;
    if (!normalizes() || first >= STEP) return;
    uint4 held[WARP * SEGMENT / STEP];
#pragma unroll
    for (u32 i = 0, at = first; i < WARP * SEGMENT / STEP; i++, at += STEP)
      held[i] = at < row_bytes() ? Access().load(norm.weight + at) : uint4{};
#pragma unroll
    for (u32 i = 0, at = first; i < WARP * SEGMENT / STEP; i++, at += STEP)
      if (at < row_bytes()) dynamic_shared()[at / VECTOR] = held[i];
  }

  // Without the norm it loads negative zeros, which change no sum.
  __device__ void load_residual(Chunk& chunk) const {
    if (normalizes()) return chunk.load(norm.residual + chunk.start, user_data());
#pragma unroll
    for (int i = 0; i < Stripes; i++) chunk.x[i] = FastSum<Codec, 2>().identity();
  }

  // Copies our input to the ranks that sum it, and makes what they copy here the sources. With two
  // shots, each rank's data takes the place of that rank's piece. Complete after the next barrier.
  __device__ void stage_input(u32 tile) const {
    Chunk chunk = chunk_of(tile);
    const char* from = input.start + chunk.start;
    if (is_aligned(input.start)) {
      chunk.load(from, user_data());
    } else {
#pragma unroll
      for (int i = 0; i < Stripes; i++)
        chunk.x[i] = load_unaligned(from + i * STRIPE, chunk.has(i) ? VECTOR : 0);
    }
    const auto place = [&](u32 at, u32 of) {
      return slots(at, 2 * tile) + int(TWO_SHOTS ? (of - at) * piece_bytes : of * input.chunk);
    };
    if constexpr (TWO_SHOTS) {
      chunk.store(place(piece_owner(), call.rank) + thread_index() * VECTOR);
    } else {
#pragma unroll 1
      for (u32 distance = 1; distance <= call.ranks; distance++)
        chunk.store(place(block.peer_at(distance), call.rank) + thread_index() * VECTOR);
    }
    block.signal(2 * tile + 1);
    if (block.in_header_warp()) {
      if (call.protocol == SIMPLE && tile == 0) block.receive_headers<SIMPLE>(true);
      // As an integer, since it is outside the slots until the offset is added back.
      if (const u32 rank = block.header_source(); rank < call.ranks)
        reduction.sources[rank] = (char*)((u64)place(call.rank, rank) - block.offset(input, tile));
    }
    block.await(2 * tile + 1);
  }

  // Four stripes imply two ranks.
  template <class Act>
  __device__ void with_sum(Act act) const {
    with_leaves<Codec>(Stripes == 4 ? 2 : call.ranks, 1, act);
  }

  // Gives `take` the sums of up to `Count` vectors, `stride` apart in the `left` bytes from `at`.
  template <int Count, class Sum, class Take>
  __device__ void sum_vectors(Sum sum, u64 at, int left, int stride, Take take) const {
    uint4 held[Count][Sum::LEAVES];
#pragma unroll
    for (int rank = 0; rank < Sum::LEAVES; rank++) {
      // Read afresh, since eight addresses would not fit in the registers.
      const char* source = ((const char* volatile*)reduction.sources)[rank] + at;
#pragma unroll
      for (int i = 0; i < Count; i++)
        held[i][rank] = i * stride < left ? user_data().load(source + i * stride) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < Count; i++)
      if (i * stride < left) take(i, sum(held[i]));
  }

  __device__ void add_inputs(Chunk& chunk) const {
    with_sum([&](auto sum) {
      constexpr int AT_ONCE = Stripes * sum.LEAVES > IN_FLIGHT ? 1 : Stripes;
#pragma unroll
      for (int first = 0; first < Stripes && chunk.has(first); first += AT_ONCE) {
        uint4* x = chunk.x + first;
        sum_vectors<AT_ONCE>(sum, chunk.start + first * STRIPE, chunk.left - first * STRIPE, STRIPE,
                             [&](int i, uint4 sums) { x[i] = add_vectors(Codec(), sums, x[i]); });
      }
    });
  }

  // All threads share our pieces, whose sums go to the same offsets in our slots.
  __device__ void sum_own_pieces(u32 tile) const {
    with_sum([&](auto sum) {
      constexpr u32 RANKS = sum.LEAVES, PIECE = STRIPE / RANKS, STRIDE = RANKS * STRIPE;
      const u32 place = thread_index() * VECTOR,
                at = place / PIECE * STRIPE + call.rank * PIECE + place % PIECE;
      char* to = slots(call.rank, sum_stage(tile)) + at;
      sum_vectors<Stripes / RANKS>(
          sum, block.offset(input, tile) + at, chunk_bytes(tile) - at, STRIDE,
          [&](int i, uint4 sums) { Access().store(to + i * STRIDE, sums); });
    });
  }

  __device__ void add_pieces(Chunk& chunk, u32 tile) const {
    constexpr int AT_ONCE = 4;
    const char* from = slots(piece_owner(), sum_stage(tile)) + thread_index() * VECTOR;
#pragma unroll
    for (int first = 0; first < Stripes && chunk.has(first); first += AT_ONCE) {
      uint4 sums[AT_ONCE], *x = chunk.x + first;
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) sums[i] = chunk.read(from, first + i);
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) x[i] = add_vectors(Codec(), sums[i], x[i]);
    }
  }

  // Returns false if the block has failed. In one shot, the peers may still be reading our input,
  // which may be our output too.
  __device__ bool store_results(Chunk& chunk, u32 tile) const {
    if (!normalizes()) {
#pragma unroll
      for (int i = 0; i < Stripes; i++)
        if (chunk.has(i)) store_unaligned(norm.data + chunk.start + i * STRIPE, chunk.x[i], VECTOR);
      return true;
    }
    chunk.store_residual(norm, user_data());
    // The totals are in shared memory before this barrier, so the inputs have been read by then.
    const bool shares_input = !TWO_SHOTS && is_direct();
    shares_input ? DirectProtocol{block, call}.release_inputs() : __syncthreads();
    chunk.normalize(norm, rows_of(tile), user_data(), TWO_SHOTS);
    if (!TWO_SHOTS) {
      if (shares_input && !DirectProtocol{block, call}.drain()) return false;
      chunk.store(norm.data + chunk.start);
    }
    chunk.quantize(norm, rows_of(tile));
    return true;
  }

  // These return false if the block has failed.
  __device__ bool run_one_shot() const {
    Chunk chunk = chunk_of(0);
    if (call.protocol == DIRECT) {
      DirectProtocol{block, call}.handshake(), load_residual(chunk), copy_weights();
      if (block.all_failed()) return false;
    }
    if (!is_direct()) {
      locate_slots(), __syncthreads();
      stage_input(0), load_residual(chunk), copy_weights();
      if (block.all_failed()) return false;
      launch_dependents();
    }
    add_inputs(chunk);
    if (!store_results(chunk, 0)) return false;
    block.finish(1);
    return true;
  }

  __device__ bool run_two_shots() const {
    if (call.protocol == DIRECT) DirectProtocol{block, call}.handshake();
    locate_slots(), copy_weights();
    if (block.all_failed()) return false;
#pragma unroll 1
    for (u32 tile = 0; tile < call.tiles; tile++) {
      if (!is_direct() && (stage_input(tile), block.all_failed())) return false;
      sum_own_pieces(tile);
      block.signal(sum_stage(tile) + 1);
      block.await(sum_stage(tile) + 1);
      Chunk chunk = chunk_of(tile);
      load_residual(chunk);
      if (block.all_failed()) return false;
      if (tile + 1 == call.tiles) launch_dependents();
      add_pieces(chunk, tile);
      store_results(chunk, tile);
    }
    block.finish(sum_stage(call.tiles - 1) + 1);
    return true;
  }
};

template <class Codec, int Stripes>
__device__ inline bool run_fused(const Block& block) {
  const CollectiveParams& call = block.call;
  const auto run = [&] {
    const AllReduceNormProtocol<Codec, Stripes> protocol{block, call};
    block.send_header();
    if constexpr (Stripes == MAX_STRIPES)
      return protocol.run_two_shots();
    else
      return protocol.run_one_shot();
  };
  if (run_large(block, run)) return true;
  block.for_each_chunk(block.receive(call.rank), [&](u64 at, u32 bytes) {
    if (call.norm.quantized)
      poison({call.norm.quantized + at / Codec::BYTES, bytes / Codec::BYTES});
  });
  return false;
}

// Each type and number of stripes has a kernel. In a kernel for several, the same path through the
// longer code takes up to a microsecond more.
#define FUSED_KERNEL(name, Codec, stripes)                                                        \
  extern "C" __global__ void __launch_bounds__(THREADS, 2)                                        \
      name(const __grid_constant__ CollectiveParams call) {                                       \
    __shared__ BlockState shared;                                                                 \
    run_alone(call, shared, [](const Block& block) { return run_fused<Codec, stripes>(block); }); \
  }

FUSED_KERNEL(fused_bf16_2, Bf16, 2)
FUSED_KERNEL(fused_bf16_4, Bf16, 4)
FUSED_KERNEL(fused_bf16_8, Bf16, 8)
FUSED_KERNEL(fused_f16_2, Fp16, 2)
FUSED_KERNEL(fused_f16_4, Fp16, 4)
FUSED_KERNEL(fused_f16_8, Fp16, 8)
FUSED_KERNEL(fused_f32_2, Fp32, 2)
FUSED_KERNEL(fused_f32_4, Fp32, 4)
FUSED_KERNEL(fused_f32_8, Fp32, 8)
