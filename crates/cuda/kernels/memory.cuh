// Accesses that other ranks and the host take part in, all at system scope, and a block's bulk
// copies.
#pragma once
#include "abi.cuh"

__device__ inline u32 load_relaxed(const u32* at) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

__device__ inline u64 load_relaxed(const u64* at) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

__device__ inline u64 load_acquire(const u64* at) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

__device__ inline void store_relaxed(u32* at, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

__device__ inline void store_relaxed(u64* at, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

// Each half is atomic, but not the pair.
__device__ inline ulonglong2 load_relaxed(const ulonglong2* at) {
  ulonglong2 pair;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pair.x), "=l"(pair.y)
               : "l"(at)
               : "memory");
  return pair;
}

__device__ inline void store_relaxed(ulonglong2* at, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(first), "l"(second)
               : "memory");
}

// Before a relaxed store this releases, and after a relaxed load it acquires. With a barrier on the
// other side, it does so for the whole block.
__device__ inline void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Also keeps an earlier store ahead of a later load.
__device__ inline void full_fence() { asm volatile("fence.sc.sys;" ::: "memory"); }

__device__ inline u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

constexpr int VECTOR = 16;

__device__ inline bool is_aligned(const void* at, u64 to = VECTOR) { return (u64)at % to == 0; }

__device__ __noinline__ uint4 load_ragged(const char* at, u32 bytes) {
  u32 words[4] = {};
  if (is_aligned(at, 4) && bytes % 4 == 0) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (4 * i < bytes) words[i] = ((const u32*)at)[i];
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
      if (i < bytes) words[i / 4] |= u32(u8(at[i])) << i % 4 * 8;
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

__device__ __noinline__ void store_ragged(char* at, uint4 vector, u32 bytes) {
  const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
  if (is_aligned(at, 4) && bytes % 4 == 0) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (4 * i < bytes) ((u32*)at)[i] = words[i];
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
      if (i < bytes) at[i] = char(words[i / 4] >> i % 4 * 8);
  }
}

// A vector at any alignment, of which only the first `left` bytes may exist.
__device__ inline uint4 load_vector(const char* at, u64 left) {
  return left >= VECTOR && is_aligned(at) ? *(const uint4*)at
                                          : load_ragged(at, min(left, u64(VECTOR)));
}

__device__ inline void store_vector(char* at, uint4 vector, u64 left) {
  if (left >= VECTOR && is_aligned(at))
    *(uint4*)at = vector;
  else
    store_ragged(at, vector, min(left, u64(VECTOR)));
}

// Loads that a thread keeps in flight, which is what hides the latency of memory.
constexpr int IN_FLIGHT = 8;

// A user's data is seen once, so it is marked to leave the cache before the staging does.
enum Route { FROM_STAGING, TO_STAGING, NEITHER };

template <Route route = NEITHER>
__device__ __noinline__ void copy(char* to, const char* from, u64 bytes) {
  u64 done = 0;
  if (is_aligned(to) && is_aligned(from)) {
    const u64 vectors = bytes / VECTOR;
    for (u64 first = threadIdx.x; first < vectors; first += IN_FLIGHT * THREADS) {
      const u32 left = min(vectors - first, u64(IN_FLIGHT * THREADS));
      uint4 held[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const uint4* at = (const uint4*)from + first + i * THREADS;
        held[i] = i * THREADS >= left ? uint4{} : route == TO_STAGING ? __ldcs(at) : __ldcg(at);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        uint4* at = (uint4*)to + first + i * THREADS;
        if (i * THREADS < left) route == FROM_STAGING ? __stcs(at, held[i]) : __stcg(at, held[i]);
      }
    }
    done = vectors * VECTOR;
  }
  for (u64 at = done + threadIdx.x * VECTOR; at < bytes; at += THREADS * VECTOR)
    store_vector(to + at, load_vector(from + at, bytes - at), bytes - at);
}

// All ones is NaN in every float type.
__device__ __noinline__ void poison(Piece piece) {
  for (u64 at = threadIdx.x * VECTOR; at < piece.bytes; at += THREADS * VECTOR)
    store_vector(piece.start + at, make_uint4(~0u, ~0u, ~0u, ~0u), piece.bytes - at);
}

// At most `most` bytes of a piece, from `offset` on.
__device__ inline Piece window(Piece piece, u64 offset, u64 most) {
  offset = min(offset, piece.bytes);
  return {piece.start + offset, min(most, piece.bytes - offset)};
}

// One of `count` nearly equal parts of a piece. The two ranks that handle a piece cut it alike.
__device__ inline Piece stripe(Piece piece, u32 index, u32 count) {
  constexpr u64 GRAIN = 128;
  const u64 grains = (piece.bytes + GRAIN - 1) / GRAIN;
  // Dividing 64 bits is slow enough to show in a small call.
  const u64 each = grains >> 31 ? (grains + count - 1) / count : (u32(grains) + count - 1) / count;
  return window(piece, index * each * GRAIN, each * GRAIN);
}
