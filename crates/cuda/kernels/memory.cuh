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

__device__ inline void store_relaxed(u16* at, u16 value) {
  asm volatile("st.relaxed.sys.global.u16 [%0], %1;" ::"l"(at), "h"(value) : "memory");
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

__device__ inline ulonglong2 load_acquire(const ulonglong2* at) {
  ulonglong2 pair;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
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

// A kernel that is launched to overlap the one before it may touch nothing before this that an
// earlier kernel could still be using.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets such a kernel start, once every block has said so. It must follow `await_earlier_kernels`,
// since norm.cu relies on the kernels before this one having ended.
__device__ inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// `threadIdx.x`, read afresh. Otherwise the compiler works out all that depends on it in advance,
// and keeps that in the registers that the loads in flight need.
__device__ inline u32 thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ inline u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ inline uint4* dynamic_shared() {
  extern __shared__ uint4 vectors[];
  return vectors;
}

__device__ inline bool is_aligned(const void* at, u64 to = VECTOR) { return (u64)at % to == 0; }

__device__ __noinline__ uint4 load_unaligned(const char* at, u32 bytes) {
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

__device__ __noinline__ void store_unaligned(char* at, uint4 vector, u32 bytes) {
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
                                          : load_unaligned(at, min(left, u64(VECTOR)));
}

__device__ inline void store_vector(char* at, uint4 vector, u64 left) {
  if (left >= VECTOR && is_aligned(at))
    *(uint4*)at = vector;
  else
    store_unaligned(at, vector, min(left, u64(VECTOR)));
}

// The first 4, 8 or 16 bytes of a vector, at an address that is a multiple of that.
template <int Bytes>
__device__ inline uint4 load_aligned(const char* at) {
  if constexpr (Bytes == VECTOR) return __ldcg((const uint4*)at);
  const u64 bits = Bytes == 8 ? *(const u64*)at : *(const u32*)at;
  return make_uint4(u32(bits), bits >> 32, 0, 0);
}

template <int Bytes>
__device__ inline void store_aligned(char* at, uint4 vector) {
  if constexpr (Bytes == VECTOR)
    __stcg((uint4*)at, vector);
  else if constexpr (Bytes == 8)
    *(u64*)at = vector.x | u64(vector.y) << 32;
  else
    *(u32*)at = vector.x;
}

// Loads that a thread keeps in flight, which is what hides the latency of memory.
constexpr int IN_FLIGHT = 8;

// Accesses to aligned vectors that bypass the L1. With `evict_first` they are marked to leave the
// L2 first, which is for a user's data beside staging: it is seen once, and the staging should
// stay.
struct Access {
  bool hinted = false;
  u64 policy = 0;

  Access() = default;

  __device__ explicit Access(bool evict_first) {
#if __CUDA_ARCH__ >= 800
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    hinted = true, policy = evict_first ? first : normal;
#endif
  }

  __device__ uint4 load(const char* at) const {
    if (!hinted) return __ldcg((const uint4*)at);
    uint4 data = {};
#if __CUDA_ARCH__ >= 800
    asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w)
                 : "l"(at), "l"(policy)
                 : "memory");
#endif
    return data;
  }

  __device__ void store(char* at, uint4 data) const {
    if (!hinted) return __stcg((uint4*)at, data);
#if __CUDA_ARCH__ >= 800
    asm volatile("st.global.cg.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(at),
                 "r"(data.x), "r"(data.y), "r"(data.z), "r"(data.w), "l"(policy)
                 : "memory");
#endif
  }
};

// A warp copies a *batch* at a time, which has a segment for each load in flight.
constexpr u32 BATCH = IN_FLIGHT * SEGMENT, WARPS = THREADS / WARP;

__device__ inline u32 batches(u32 bytes) { return (bytes + BATCH - 1) / BATCH; }

// Copies whole vectors to each of `count` places. The warps take batches round-robin, from
// `first_warp` on.
template <class Place>
__device__ inline void copy_vectors(Place place, u32 count, const char* from, u32 bytes,
                                    u32 first_warp, Access reading, Access writing) {
  const auto copy_batch = [&](u32 at, u32 left) {
    uint4 held[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      held[i] = i * SEGMENT < left ? reading.load(from + at + i * SEGMENT) : uint4{};
#pragma unroll 1
    for (u32 index = 0; index < count; index++) {
      char* to = place(index) + at;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        if (i * SEGMENT < left) writing.store(to + i * SEGMENT, held[i]);
    }
  };
  const u32 thread = thread_index();
  u32 at = (thread / WARP - first_warp) % WARPS * BATCH + thread % WARP * VECTOR;
#pragma unroll 1
  for (; at + BATCH - SEGMENT < bytes; at += WARPS * BATCH) copy_batch(at, BATCH);
  if (at < bytes) copy_batch(at, min(bytes - at, BATCH - SEGMENT));
}

__device__ __noinline__ void copy_unaligned(char* to, const char* from, u32 done, u32 bytes) {
#pragma unroll 1
  for (u32 at = done + threadIdx.x * VECTOR; at < bytes; at += STRIPE)
    store_vector(to + at, load_vector(from + at, bytes - at), bytes - at);
}

enum CopyDirection { FROM_STAGING, TO_STAGING, NEITHER };

// Short copies that start at different warps run side by side.
template <CopyDirection direction>
__device__ inline void copy_inlined(char* to, const char* from, u32 bytes, u32 first_warp) {
  const u32 whole = (u32((u64)to) | u32((u64)from)) % VECTOR == 0 ? bytes / VECTOR * VECTOR : 0;
  copy_vectors([&](u32) { return to; }, 1, from, whole, first_warp,
               direction == TO_STAGING ? Access(true) : Access(),
               direction == FROM_STAGING ? Access(true) : Access());
  if (whole < bytes) copy_unaligned(to, from, whole, bytes);
}

template <CopyDirection direction = NEITHER>
__device__ __noinline__ void copy(char* to, const char* from, u32 bytes, u32 first_warp = 0) {
  copy_inlined<direction>(to, from, bytes, first_warp);
}

// All ones is NaN in every float type.
__device__ __noinline__ void poison(ByteSpan span) {
  for (u64 at = threadIdx.x * VECTOR; at < span.bytes; at += STRIPE)
    store_vector(span.start + at, make_uint4(~0u, ~0u, ~0u, ~0u), span.bytes - at);
}

// At most `max_bytes` bytes of a span, from `offset` on.
__device__ inline ByteSpan window(ByteSpan span, u64 offset, u64 max_bytes) {
  offset = min(offset, span.bytes);
  return {span.start + offset, min(max_bytes, span.bytes - offset)};
}
