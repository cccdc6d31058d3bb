// A block's reduction of all ranks' data in the fixed order. This is the only code that knows
// types; the protocols move bytes.
#pragma once
#include "memory.cuh"
#include "numbers.cuh"

// In shared memory. A sink may be a source too.
struct Reduction {
  const char* sources[MAX_PEERS];
  char* sinks[MAX_PEERS];
  u64 scalars[MAX_PEERS];
};

// Any type, operator and alignment, from byte `done` on. The fixed tree is walked with a stack:
// rank r completes as many subtrees as r has trailing ones, and the last rank completes them all.
template <class Codec>
__device__ inline void reduce_any(Codec codec, const Reduction& work, Operator op, int ranks,
                                  int sinks, u64 done, u64 bytes) {
  constexpr int N = VECTOR / Codec::BYTES;
  typedef typename Codec::Wide Wide;
  for (u64 at = done + threadIdx.x * VECTOR; at < bytes; at += THREADS * VECTOR) {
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
    const uint4 result = pack(codec, value);
#pragma unroll 1
    for (int sink = 0; sink < sinks; sink++)
      store_vector(work.sinks[sink] + at, result, bytes - at);
  }
}

// The common case, with many loads in flight: aligned float sums of up to `Leaves` ranks. Missing
// ranks count as negative zero, which changes no sum, so the tree can be a full one.
template <class Codec, int Leaves>
__device__ inline void sum_vectors(const Reduction& work, int ranks, int sinks, u64 vectors) {
  constexpr int N = VECTOR / Codec::BYTES, ROWS = IN_FLIGHT / Leaves;
  constexpr u32 ZEROS = Codec::NEGATIVE_ZEROS;
  const Codec codec;
  for (u64 first = threadIdx.x; first < vectors; first += ROWS * THREADS) {
    const u32 left = min(vectors - first, u64(ROWS * THREADS));
    uint4 held[ROWS][Leaves];
#pragma unroll
    for (int rank = 0; rank < Leaves; rank++) {
      const uint4* source = (const uint4*)work.sources[rank] + first;
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        held[row][rank] = rank < ranks && row * THREADS < left
                              ? source[row * THREADS]
                              : make_uint4(ZEROS, ZEROS, ZEROS, ZEROS);
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      float sums[N];
#pragma unroll
      for (int i = 0; i < N; i++) {
        float level[Leaves];
#pragma unroll
        for (int rank = 0; rank < Leaves; rank++)
          level[rank] = codec.widen(element<Codec::BYTES>(held[row][rank], i));
#pragma unroll
        for (int span = 1; span < Leaves; span *= 2)
#pragma unroll
          for (int rank = 0; rank < Leaves; rank += 2 * span)
            level[rank] = add(level[rank], level[rank + span]);
        sums[i] = level[0];
      }
      held[row][0] = pack(codec, sums);
    }
#pragma unroll 1
    for (int sink = 0; sink < sinks; sink++) {
      uint4* to = (uint4*)work.sinks[sink] + first;
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        if (row * THREADS < left) __stcg(to + row * THREADS, held[row][0]);
    }
  }
}

template <class Codec>
__device__ __noinline__ void sum_aligned(const Reduction& work, int ranks, int sinks, u64 vectors) {
  if (ranks <= 2)
    sum_vectors<Codec, 2>(work, ranks, sinks, vectors);
  else if (ranks <= 4)
    sum_vectors<Codec, 4>(work, ranks, sinks, vectors);
  else
    sum_vectors<Codec, 8>(work, ranks, sinks, vectors);
}

__device__ __noinline__ void reduce_rest(const Reduction& work, DataType type, Operator op,
                                         int ranks, int sinks, u64 done, u64 bytes) {
  const auto run = [&](auto codec) { reduce_any(codec, work, op, ranks, sinks, done, bytes); };
  switch (type) {
    case I8:
    case U8:
      return run(Integer<u32, 1>(type == I8));
    case I16:
    case U16:
      return run(Integer<u32, 2>(type == I16));
    case I32:
    case U32:
      return run(Integer<u32, 4>(type == I32));
    case I64:
    case U64:
      return run(Integer<u64, 8>(type == I64));
    case E4M3:
    case E5M2:
      return run(Quarter(type == E4M3));
    case F16:
      return run(Half());
    case BF16:
      return run(Brain());
    case F32:
      return run(Single());
    case F64:
      return run(Double());
  }
}

// Combines `bytes` of each rank's source into the first `sinks` sinks, which are global memory.
__device__ inline void reduce(const Reduction& work, const Signature& call, int ranks, int sinks,
                              u64 bytes) {
  const DataType type = type_of(call);
  const Operator op = operator_of(call);
  if (ranks == 1 && op != PRE_MUL_SUM) {
    if (work.sinks[0] != work.sources[0]) copy(work.sinks[0], work.sources[0], bytes);
    return;
  }
  const int lane = threadIdx.x % 32;
  const bool aligned = __all_sync(~0u, (lane >= ranks || is_aligned(work.sources[lane])) &&
                                           (lane >= sinks || is_aligned(work.sinks[lane])));
  u64 vectors = op == SUM && ranks <= 8 && aligned ? bytes / VECTOR : 0;
  if (type == F32)
    sum_aligned<Single>(work, ranks, sinks, vectors);
  else if (type == BF16)
    sum_aligned<Brain>(work, ranks, sinks, vectors);
  else if (type == F16)
    sum_aligned<Half>(work, ranks, sinks, vectors);
  else
    vectors = 0;
  if (vectors * VECTOR < bytes) reduce_rest(work, type, op, ranks, sinks, vectors * VECTOR, bytes);
}
