// The instructions that kernels write in inline PTX. src/compiler/translate.rs turns each into a
// call of the function that has its name, with its operands in order.
#pragma once
#include "intrinsics.h"

namespace ptx {

typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

inline u32 tid_x() { return sim_thread_index(); }
inline u64 globaltimer() { return sim_nanoseconds(); }
inline void mov_u32(u32& to, u32 from) { to = from; }
inline void mov_u64(u64& to, u64 from) { to = from; }

inline void cvt_f32_f16(float& to, u16 from) { to = sim_widen_f16(from); }
inline void cvt_rn_f16_f32(u16& to, float from) { to = sim_narrow_f16(from); }
inline void cvt_rn_bf16x2_f32(u32& to, float high, float low) {
  const auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  to = round(high) << 16 | round(low);
}

// The nearest of the finite values, of which those with an even code win ties.
inline void cvt_rn_satfinite_e4m3x2_f32(u16& to, float high, float low) {
  const auto round = [](float value) -> u32 {
    if (value != value) return 0x7f;
    const float magnitude = min(fabsf(value), 448.0f);
    const int exponent = max(int(__float_as_uint(magnitude) >> 23) - 127, -6);
    const u32 eighths = __builtin_rintf(__builtin_ldexpf(magnitude, 3 - exponent));
    return 8 * (exponent + 6) + eighths | __float_as_uint(value) >> 31 << 7;
  };
  to = round(high) << 8 | round(low);
}

inline void add_rn_f16x2(u32& to, u32 a, u32 b) {
  const auto sum = [](u16 a, u16 b) -> u32 {
    const float wide = sim_widen_f16(a) + sim_widen_f16(b);
    return wide != wide ? 0x7fff : sim_narrow_f16(wide);
  };
  to = sum(a >> 16, b >> 16) << 16 | sum(a, b);
}
inline void add_rn_bf16x2(u32& to, u32 a, u32 b) {
  const auto sum = [](u32 a, u32 b) { return __uint_as_float(a << 16) + __uint_as_float(b << 16); };
  cvt_rn_bf16x2_f32(to, sum(a >> 16, b >> 16), sum(a, b));
}

inline void fence_acq_rel_gpu() { sim_fence(false); }
inline void fence_acq_rel_sys() { sim_fence(true); }
inline void fence_sc_sys() { sim_fence(true); }

inline void griddepcontrol_wait() { sim_await_earlier_kernels(); }
inline void griddepcontrol_launch_dependents() { sim_launch_dependents(); }

inline void ld_relaxed_sys_global_u32(u32& to, const void* at) { to = sim_load(at, 4); }
inline void ld_relaxed_sys_global_u64(u64& to, const void* at) { to = sim_load(at, 8); }
inline void ld_relaxed_sys_global_v2_u64(u64& x, u64& y, const void* at) {
  x = sim_load(sim::aligned(at, 16), 8), y = sim_load((const u64*)at + 1, 8);
}

// No cache is modelled, so every load acquires.
constexpr auto ld_acquire_sys_global_u64 = ld_relaxed_sys_global_u64;
constexpr auto ld_acquire_sys_global_v2_u64 = ld_relaxed_sys_global_v2_u64;

inline void st_relaxed_sys_global_u16(void* at, u16 value) { sim_store(at, 2, value); }
inline void st_relaxed_sys_global_u32(void* at, u32 value) { sim_store(at, 4, value); }
inline void st_relaxed_sys_global_u64(void* at, u64 value) { sim_store(at, 8, value); }
inline void st_relaxed_sys_global_v2_u64(void* at, u64 x, u64 y) {
  sim_store(sim::aligned(at, 16), 8, x), sim_store((u64*)at + 1, 8, y);
}

inline void createpolicy_fractional_L2_evict_first_b64(u64& policy) { policy = 1; }
inline void createpolicy_fractional_L2_evict_normal_b64(u64& policy) { policy = 0; }
inline void ld_global_cg_L2_cache_hint_v4_u32(u32& x, u32& y, u32& z, u32& w, const void* at, u64) {
  const uint4 data = __ldcg((const uint4*)at);
  x = data.x, y = data.y, z = data.z, w = data.w;
}
inline void st_global_cg_L2_cache_hint_v4_u32(void* at, u32 x, u32 y, u32 z, u32 w, u64) {
  __stcg((uint4*)at, {x, y, z, w});
}

}  // namespace ptx
