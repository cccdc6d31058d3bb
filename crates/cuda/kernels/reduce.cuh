// A block's reduction of all ranks' data in the fixed, deterministic order. It knows the types, and
// the protocols move bytes.
#pragma once
#include "memory.cuh"
#include "numbers.cuh"

// What a block is to reduce. A sink may be a source too.
struct Reduction {
  // Chunks of `chunk` bytes, `stride` apart from `offset` on, as far as `end`. They count the
  // sources' bytes, of which a call that narrows has twice as many as the sinks.
  u64 offset, end;
  u32 chunk, stride;
  Signature call;
  u32 ranks, sink_count;
  u32 own;           // Our rank.
  bool evict_first;  // Applies to our source and the first sink.
  bool aligned;
  const char* sources[MAX_PEERS];
  char* sinks[MAX_PEERS];
  u64 scalars[MAX_PEERS];

  __device__ void begin(const Signature& signature, u32 rank, u32 size, bool two_shot) {
    call = signature, own = rank, ranks = size, sink_count = two_shot ? size : 1;
  }

  __device__ void set_chunks(u64 from, u64 to, u32 bytes, u32 blocks, bool evicts_first) {
    offset = from, end = to, chunk = bytes, stride = bytes * blocks, evict_first = evicts_first;
  }

  // For a whole warp, of which a lane for each rank has that rank's source and one of the sinks.
  __device__ void set_places(u32 lane, const char* source, u32 sink_index, char* sink) {
    if (lane < ranks) sources[lane] = source, sinks[sink_index] = sink;
    const bool all = __all_sync(
        ~0u, lane >= ranks || is_aligned(source) && (sink_index >= sink_count || is_aligned(sink)));
    if (lane == 0) aligned = all;
  }
};

__shared__ Reduction reduction;

// Any type, operator and alignment, from byte `done` on. The fixed tree is walked with a stack:
// rank r completes as many subtrees as r has trailing ones, and the last rank completes them all.
template <class Codec>
__device__ inline void reduce_any(Codec codec, const Reduction& work, Operator op, int ranks,
                                  int sinks, u64 done, u64 bytes) {
  constexpr int N = VECTOR / Codec::BYTES;
  typedef typename Codec::Wide Wide;
  for (u64 at = done + threadIdx.x * VECTOR; at < bytes; at += STRIPE) {
    Wide stack[4][N], value[N];
    int depth = 0;
#pragma unroll 1
    for (int rank = 0;; rank++) {
      const uint4 vector = load_vector(work.sources[rank] + at, bytes - at);
#pragma unroll
      for (int i = 0; i < N; i++) value[i] = codec.widen(element<Codec::BYTES>(vector, i));
      if (op == PRE_MUL_SUM) {
        const Wide scalar = codec.widen(work.scalars[rank]);
#pragma unroll
        for (int i = 0; i < N; i++) value[i] = codec.times(value[i], scalar);
      }
      const bool last = rank + 1 == ranks;
#pragma unroll 1
      for (int merges = last ? depth : __ffs(~rank) - 1; merges > 0; merges--)
        codec.combine(op, value, stack[--depth]);
      if (last) break;
#pragma unroll
      for (int i = 0; i < N; i++) stack[depth][i] = value[i];
      depth++;
    }
    if (op == AVG) {
#pragma unroll
      for (int i = 0; i < N; i++) value[i] = codec.average(value[i], ranks);
    }
    const u32 narrows = Codec::IS_FLOAT && Codec::BYTES == 4 ? narrowing_of(work.call) : 0;
    uint4 result = pack(codec, value);
    if (narrows) result = narrow_vector(result, type_of(work.call));
#pragma unroll 1
    for (int sink = 0; sink < sinks; sink++)
      store_vector(work.sinks[sink] + (at >> narrows), result,
                   min(bytes - at, u64(VECTOR)) >> narrows);
  }
}

// The common case: a float sum of one vector from each of up to `Leaves` ranks. Missing ranks count
// as negative zero, which changes no sum, so the tree can be a full one.
template <class Codec, int Leaves>
struct FastSum {
  static constexpr int LEAVES = Leaves;
  static constexpr bool CAN_NARROW = Codec::BYTES == 4;
  int ranks;
  float scale;

  __device__ bool has(int rank) const { return Leaves == 2 || rank < ranks; }

  __device__ uint4 identity() const {
    constexpr u32 ZEROS = Codec::NEGATIVE_ZEROS;
    return make_uint4(ZEROS, ZEROS, ZEROS, ZEROS);
  }

  __device__ uint4 operator()(const uint4 (&held)[Leaves]) const {
    constexpr int N = VECTOR / Codec::BYTES;
    const Codec codec;
    float sums[N];
#pragma unroll
    for (int i = 0; i < N; i++) {
      float level[Leaves];
#pragma unroll
      for (int rank = 0; rank < Leaves; rank++)
        level[rank] = codec.widen(element<Codec::BYTES>(held[rank], i));
#pragma unroll
      for (int span = 1; span < Leaves; span *= 2)
#pragma unroll
        for (int rank = 0; rank < Leaves; rank += 2 * span)
          level[rank] = add(level[rank], level[rank + span]);
      sums[i] = multiply(level[0], scale);
    }
    return pack(codec, sums);
  }
};

template <class Codec, class Act>
__device__ inline void with_leaves(int ranks, float scale, Act act) {
  if (ranks == 2)
    act(FastSum<Codec, 2>{ranks, scale});
  else if (ranks <= 4)
    act(FastSum<Codec, 4>{ranks, scale});
  else
    act(FastSum<Codec, 8>{ranks, scale});
}

// Calls `act` with the fast sum for a call. Returns false if it has none.
template <class Act>
__device__ inline bool with_fast_sum(const Signature& call, int ranks, Act act) {
  const DataType type = input_type_of(call);
  // Dividing by a power of two gives the same bits as multiplying by its inverse.
  const bool averages = operator_of(call) == AVG && (ranks & ranks - 1) == 0;
  if (operator_of(call) != SUM && !averages || ranks < 2 || ranks > 8) return false;
  const float scale = !averages ? 1 : ranks == 2 ? 0.5f : ranks == 4 ? 0.25f : 0.125f;
  if (type == F32)
    with_leaves<Fp32>(ranks, scale, act);
  else if (type == BF16)
    with_leaves<Bf16>(ranks, scale, act);
  else if (type == F16)
    with_leaves<Fp16>(ranks, scale, act);
  return type == F32 || type == BF16 || type == F16;
}

// Sums `Rows` aligned vectors for each thread, with all their loads in flight at once. Swapping the
// halves of a subtree changes no sum, so ours can be the first leaf.
template <int Rows, bool Narrows, class Sum>
__device__ inline void sum_rows(Sum sum, Access ours, u64 at) {
  uint4 held[Rows][Sum::LEAVES], results[Rows];
#pragma unroll
  for (int leaf = 0; leaf < Sum::LEAVES; leaf++) {
    const int rank = leaf ^ reduction.own;
    const char* source = reduction.sources[rank] + at;
#pragma unroll
    for (int row = 0; row < Rows; row++)
      held[row][leaf] = leaf == 0       ? ours.load(source + row * STRIPE)
                        : sum.has(rank) ? Access().load(source + row * STRIPE)
                                        : sum.identity();
  }
#pragma unroll
  for (int row = 0; row < Rows; row++) results[row] = sum(held[row]);
  if constexpr (Narrows) {
#pragma unroll
    for (int row = 0; row < Rows; row++) {
      const uint4 narrowed = narrow_vector(results[row], type_of(reduction.call));
#pragma unroll 1
      for (u32 sink = 0; sink < reduction.sink_count; sink++)
        store_aligned<VECTOR / 2>(reduction.sinks[sink] + (at + row * STRIPE) / 2, narrowed);
    }
    return;
  }
  const auto store = [&](Access access, char* to) {
#pragma unroll
    for (int row = 0; row < Rows; row++) access.store(to + row * STRIPE, results[row]);
  };
#pragma unroll 1
  for (int sink = 1; sink < int(reduction.sink_count); sink++)
    store(Access(), reduction.sinks[sink] + at);
  if (reduction.evict_first) return store(ours, reduction.sinks[0] + at);
#pragma unroll
  for (int row = 0; row < Rows; row++)
    *(uint4*)(reduction.sinks[0] + at + row * STRIPE) = results[row];
}

template <bool Narrows, class Sum>
__device__ inline void sum_chunks(Sum sum) {
  constexpr u32 ROWS = IN_FLIGHT / sum.LEAVES;
  const Access ours(reduction.evict_first);
#pragma unroll 1
  for (u64 start = reduction.offset; start < reduction.end; start += reduction.stride) {
    const u32 bytes = u32(min(reduction.end - start, u64(reduction.chunk))) / VECTOR * VECTOR;
    u32 at = thread_index() * VECTOR;
#pragma unroll 1
    for (; ROWS > 1 && at + (ROWS - 1) * STRIPE < bytes; at += ROWS * STRIPE)
      sum_rows<ROWS, Narrows>(sum, ours, start + at);
#pragma unroll 1
    for (; at < bytes; at += STRIPE) sum_rows<1, Narrows>(sum, ours, start + at);
  }
}

// Sums the whole vectors, if there is a fast sum for the call. Returns whether there is.
__device__ __noinline__ bool try_fast_sum() {
  if (!reduction.aligned) return false;
  return with_fast_sum(reduction.call, reduction.ranks, [](auto sum) {
    if constexpr (decltype(sum)::CAN_NARROW)
      if (narrowing_of(reduction.call)) return sum_chunks<true>(sum);
    sum_chunks<false>(sum);
  });
}

// As `try_fast_sum`, for one chunk of whole vectors that are all loaded at once. It is short and
// inline, since code that is far from a kernel's start takes up to a microsecond to fetch.
__device__ inline bool try_short_sum() {
  const u32 stripes = reduction.ranks == 4 ? 2 : 1;
  const bool is_short =
      reduction.chunk <= stripes * STRIPE && reduction.end <= reduction.offset + reduction.stride;
  if (!is_short || !reduction.aligned || reduction.end % VECTOR != 0 ||
      narrowing_of(reduction.call))
    return false;
  return with_fast_sum(reduction.call, reduction.ranks, [](auto sum) {
    constexpr int STRIPES = sum.LEAVES == 4 ? 2 : 1;
    const u64 at = reduction.offset + thread_index() * VECTOR;
    const int left = min(reduction.end, reduction.offset + reduction.chunk) - at;
    if (left <= 0) return;
    uint4 held[STRIPES][sum.LEAVES], results[STRIPES];
#pragma unroll
    for (int rank = 0; rank < sum.LEAVES; rank++)
#pragma unroll
      for (int i = 0; i < STRIPES; i++)
        held[i][rank] = sum.has(rank) && i * STRIPE < left
                            ? Access().load(reduction.sources[rank] + at + i * STRIPE)
                            : sum.identity();
#pragma unroll
    for (int i = 0; i < STRIPES; i++) results[i] = sum(held[i]);
#pragma unroll 1
    for (u32 sink = 0; sink < reduction.sink_count; sink++)
#pragma unroll
      for (int i = 0; i < STRIPES; i++)
        if (i * STRIPE < left) *(uint4*)(reduction.sinks[sink] + at + i * STRIPE) = results[i];
  });
}

// Any reduction, from byte `done` on.
__device__ __noinline__ void reduce_rest(u64 done) {
  with_codec(input_type_of(reduction.call), [&](auto codec) {
#pragma unroll 1
    for (u64 start = reduction.offset; start < reduction.end; start += reduction.stride)
      reduce_any(codec, reduction, operator_of(reduction.call), reduction.ranks,
                 reduction.sink_count, max(start, done),
                 min(start + reduction.chunk, reduction.end));
  });
}

// Carries out `reduction`, whose sources are in global memory, as are all sinks but the first.
__device__ inline void reduce() {
  const bool fast = try_fast_sum();
  if (!fast || reduction.end % VECTOR != 0) reduce_rest(fast ? reduction.end / VECTOR * VECTOR : 0);
}
