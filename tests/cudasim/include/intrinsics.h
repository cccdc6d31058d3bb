// CUDA's keywords and intrinsics, for the host's compiler. One that is missing here is a compile
// error. src/device/intrinsics.rs defines the `sim_` functions.
#pragma once

#define __device__
#define __global__ __attribute__((visibility("hidden")))
#define __noinline__ __attribute__((noinline))
#define __forceinline__ inline
#define __launch_bounds__(...)
// The scheduler swaps the module's thread-local storage with each block.
#define __shared__ thread_local

struct uint3 {
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) ulonglong2 {
  unsigned long long x, y;
};

extern "C" {
__attribute__((const)) unsigned sim_thread_index(), sim_block_index(), sim_threads(), sim_blocks();
__attribute__((const)) void* sim_dynamic_shared();
__attribute__((const)) float sim_widen_f16(unsigned short bits);
__attribute__((const)) unsigned short sim_narrow_f16(float value);
unsigned sim_barrier(bool predicate);
unsigned sim_ballot(unsigned mask, bool predicate);
unsigned long long sim_load(const void* at, unsigned long bytes);
void sim_store(void* at, unsigned long bytes, unsigned long long value);
void sim_before_atomic(void* at, unsigned long bytes);
void sim_fence(bool system);
void sim_await_earlier_kernels();
void sim_launch_dependents();
void sim_yield();
unsigned long long sim_nanoseconds();
[[noreturn]] void sim_trap();
[[noreturn]] void sim_misaligned(const void* at);
}

#define threadIdx (uint3{sim_thread_index(), 0, 0})
#define blockIdx (uint3{sim_block_index(), 0, 0})
#define blockDim (uint3{sim_threads(), 1, 1})
#define gridDim (uint3{sim_blocks(), 1, 1})

inline void __syncthreads() { sim_barrier(false); }
inline int __syncthreads_or(int predicate) { return sim_barrier(predicate) != 0; }
inline void __syncwarp(unsigned mask = ~0u) { sim_ballot(mask, false); }
inline unsigned __ballot_sync(unsigned mask, int predicate) { return sim_ballot(mask, predicate); }
inline int __all_sync(unsigned mask, int predicate) { return sim_ballot(mask, !predicate) == 0; }
inline float __shfl_xor_sync(unsigned mask, float value, int distance) {
  static __shared__ volatile float lanes[1024];
  lanes[threadIdx.x] = value;
  __syncwarp(mask);
  value = lanes[threadIdx.x ^ distance];
  __syncwarp(mask);
  return value;
}
inline void __threadfence() { sim_fence(false); }
inline void __threadfence_system() { sim_fence(true); }
inline void __nanosleep(unsigned) { sim_yield(); }
inline void __trap() { sim_trap(); }

namespace sim {

template <class T>
inline T* aligned(T* at, unsigned long to = sizeof(T)) {
  if ((unsigned long)at % to != 0) sim_misaligned(at);
  return at;
}

// The compiler would split an access to a struct.
typedef unsigned Vector __attribute__((vector_size(16)));

// All blocks of a device take turns on one thread, so this need not be atomic on the host.
template <class T, class Update>
__attribute__((no_sanitize_thread, noinline)) T atomic(T* at, Update update) {
  sim_before_atomic(at, sizeof(T));
  const T old = *at;
  *at = update(old);
  return old;
}

// What src/compiler/module.rs reads about a kernel.
struct Kernel {
  void (*run)(void** parameters);
  unsigned long parameter_bytes[32];
};

// Calls a kernel with the parameters that an array points to, taking one at each step.
template <class Function, class... Taken>
inline void call(Function kernel, void (*)(), void**, Taken&... taken) {
  kernel(taken...);
}

template <class T>
struct Value {
  typedef T Type;
};
template <class T>
struct Value<T&> {
  typedef T Type;
};

template <class Function, class Next, class... Rest, class... Taken>
inline void call(Function kernel, void (*)(Next, Rest...), void** parameters, Taken&... taken) {
  call(kernel, (void (*)(Rest...)) nullptr, parameters + 1, taken...,
       *(typename Value<Next>::Type*)*parameters);
}

template <auto kernel, class... Parameter>
constexpr Kernel describe(void (*)(Parameter...)) {
  return {[](void** parameters) { call(kernel, kernel, parameters); }, {sizeof(Parameter)...}};
}

}  // namespace sim

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))
#define SIM_KERNEL(name) SIM_EXPORT const sim::Kernel sim_kernel_##name = sim::describe<name>(name);

// Its address shows where the module's thread-local storage is.
SIM_EXPORT thread_local char sim_shared_anchor = 0;

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

inline uint4 __ldcg(const uint4* at) {
  const sim::Vector vector = *sim::aligned((const sim::Vector*)at);
  return {vector[0], vector[1], vector[2], vector[3]};
}
inline void __stcg(uint4* at, uint4 data) {
  *sim::aligned((sim::Vector*)at) = sim::Vector{data.x, data.y, data.z, data.w};
}

template <class A, class B>
inline auto min(A a, B b) -> decltype(a + b) {
  return a < b ? a : b;
}
template <class A, class B>
inline auto max(A a, B b) -> decltype(a + b) {
  return a < b ? b : a;
}

template <class T, class V>
inline T atomicAdd(T* at, V value) {
  return sim::atomic(at, [=](T old) { return old + T(value); });
}
template <class T, class V>
inline T atomicMax(T* at, V value) {
  return sim::atomic(at, [=](T old) { return max(old, T(value)); });
}
template <class T, class V>
inline T atomicExch(T* at, V value) {
  return sim::atomic(at, [=](T) { return T(value); });
}
template <class T, class V>
inline T atomicCAS(T* at, V expected, V value) {
  return sim::atomic(at, [=](T old) { return old == T(expected) ? T(value) : old; });
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float fabsf(float value) { return __builtin_fabsf(value); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float value) { return __builtin_sqrtf(value); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
