// Each type's arithmetic, which gives the same bits as crates/reduce. A codec widens the bits of an
// element to an accumulator and narrows it back.
#pragma once
#include "abi.cuh"

// The operations on accumulators. The intrinsics are never fused.
__device__ inline float add(float a, float b) { return __fadd_rn(a, b); }
__device__ inline double add(double a, double b) { return __dadd_rn(a, b); }
__device__ inline float multiply(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double multiply(double a, double b) { return __dmul_rn(a, b); }

// The two picks differ only for zeros and NaN, and or-ing them keeps the sign and the NaN.
__device__ inline float least(float a, float b) {
  return __uint_as_float(__float_as_uint(a < b ? a : b) | __float_as_uint(b < a ? b : a));
}
__device__ inline double least(double a, double b) {
  return __longlong_as_double(__double_as_longlong(a < b ? a : b) |
                              __double_as_longlong(b < a ? b : a));
}

__device__ __noinline__ float divide(float sum, u32 ranks) { return __fdiv_rn(sum, float(ranks)); }
__device__ __noinline__ double divide(double sum, u32 ranks) {
  return __ddiv_rn(sum, double(ranks));
}
__device__ __noinline__ u32 divide(u32 sum, u32 ranks) { return sum / ranks; }
__device__ __noinline__ u64 divide(u64 sum, u32 ranks) { return sum / ranks; }

template <class Accumulator, int Bytes>
struct Float {
  typedef Accumulator Wide;
  static constexpr int BYTES = Bytes;
  static constexpr bool IS_FLOAT = true;

  __device__ Wide times(Wide a, Wide b) const { return multiply(a, b); }
  __device__ Wide average(Wide sum, u32 ranks) const { return divide(sum, ranks); }

  template <int N>
  __device__ void combine(Operator op, Wide (&into)[N], const Wide (&other)[N]) const {
    if (op == PROD) {
#pragma unroll
      for (int i = 0; i < N; i++) into[i] = multiply(other[i], into[i]);
    } else if (op == MIN || op == MAX) {
      const Wide sign = op == MIN ? 1 : -1;
#pragma unroll
      for (int i = 0; i < N; i++)
        into[i] = multiply(sign, least(multiply(sign, other[i]), multiply(sign, into[i])));
    } else {
#pragma unroll
      for (int i = 0; i < N; i++) into[i] = add(other[i], into[i]);
    }
  }
};

// In every float type a NaN result is all ones but the sign.
struct Fp64 : Float<double, 8> {
  __device__ double widen(u64 bits) const { return __longlong_as_double(bits); }
  __device__ u64 narrow(double wide) const {
    return wide != wide ? ~0ull >> 1 : __double_as_longlong(wide);
  }
};

struct Fp32 : Float<float, 4> {
  static constexpr u32 NEGATIVE_ZEROS = 0x80000000;
  __device__ float widen(u32 bits) const { return __uint_as_float(bits); }
  __device__ u32 narrow(float wide) const {
    return wide != wide ? ~0u >> 1 : __float_as_uint(wide);
  }
};

struct Fp16 : Float<float, 2> {
  static constexpr u32 NEGATIVE_ZEROS = 0x80008000;
  __device__ float widen(u32 bits) const {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(bits)));
    return wide;
  }
  __device__ u32 narrow(float wide) const {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
    return wide != wide ? 0x7fff : bits;
  }
};

struct Bf16 : Float<float, 2> {
  static constexpr u32 NEGATIVE_ZEROS = 0x80008000;
  __device__ float widen(u32 bits) const { return __uint_as_float(bits << 16); }
  __device__ u32 narrow(float wide) const {
    const u32 bits = __float_as_uint(wide);
    return wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Both 8-bit formats. They saturate.
struct Fp8 : Float<float, 1> {
  u32 dropped;  // Mantissa bits of a float that this format lacks.
  u32 rebias;   // Its exponent bias below a float's, in a float's exponent field.
  u32 largest;

  __device__ explicit Fp8(bool e4m3)
      : dropped(e4m3 ? 20 : 21), rebias((e4m3 ? 120 : 112) << 23), largest(e4m3 ? 0x7e : 0x7b) {}

  __device__ float widen(u32 bits) const {
    const u32 magnitude = bits & 0x7f;
    const float finite =
        multiply(__uint_as_float(magnitude << dropped), __uint_as_float(rebias + (127 << 23)));
    return __uint_as_float(
        (magnitude > largest ? magnitude << dropped | 0x7f800000 : __float_as_uint(finite)) |
        bits >> 7 << 31);
  }

  __device__ u32 narrow(float wide) const {
    const u32 bits = __float_as_uint(fabsf(wide));
    // A float whose last mantissa bit is worth our smallest subnormal.
    const u32 anchor = rebias + (dropped + 1 << 23);
    const u32 subnormal = __float_as_uint(add(fabsf(wide), __uint_as_float(anchor))) - anchor;
    const u32 normal =
        min((bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1) - rebias) >> dropped, largest);
    const u32 magnitude = bits < rebias + (1 << 23) ? subnormal : normal;
    return wide != wide ? 0x7f : magnitude | __float_as_uint(wide) >> 31 << 7;
  }
};

// Signed or not. Sums and products may carry garbage above the element's bits, which narrowing
// drops.
template <class Accumulator, int Bytes>
struct Integer {
  typedef Accumulator Wide;
  static constexpr int BYTES = Bytes;
  static constexpr bool IS_FLOAT = false;
  static constexpr Wide MASK = ~Wide(0) >> 8 * (sizeof(Wide) - Bytes);
  Wide sign;

  __device__ explicit Integer(bool is_signed) : sign(is_signed ? MASK / 2 + 1 : 0) {}
  __device__ Wide widen(Wide bits) const { return bits; }
  __device__ Wide narrow(Wide wide) const { return wide & MASK; }
  __device__ Wide times(Wide a, Wide b) const { return a * b; }

  __device__ Wide average(Wide sum, u32 ranks) const {
    const Wide quotient = divide(narrow(sum & sign ? -sum : sum), ranks);
    return sum & sign ? -quotient : quotient;
  }

  template <int N>
  __device__ void combine(Operator op, Wide (&into)[N], const Wide (&other)[N]) const {
    if (op == MIN || op == MAX) {
      const Wide flip = op == MIN ? sign : ~sign;
#pragma unroll
      for (int i = 0; i < N; i++) into[i] = min(other[i] ^ flip, into[i] ^ flip) ^ flip;
    } else if (op == AND || op == OR || op == XOR) {
      const Wide both = op == XOR ? 0 : MASK, one = op == AND ? 0 : MASK;
#pragma unroll
      for (int i = 0; i < N; i++)
        into[i] = (other[i] & into[i] & both) | ((other[i] ^ into[i]) & one);
    } else {
#pragma unroll
      for (int i = 0; i < N; i++) into[i] = op == PROD ? other[i] * into[i] : other[i] + into[i];
    }
  }
};

// Calls `act` with the codec of a type.
template <class Act>
__device__ inline void with_codec(DataType type, Act act) {
  switch (type) {
    case I8:
    case U8:
      return act(Integer<u32, 1>(type == I8));
    case I16:
    case U16:
      return act(Integer<u32, 2>(type == I16));
    case I32:
    case U32:
      return act(Integer<u32, 4>(type == I32));
    case I64:
    case U64:
      return act(Integer<u64, 8>(type == I64));
    case E4M3:
    case E5M2:
      return act(Fp8(type == E4M3));
    case F16:
      return act(Fp16());
    case BF16:
      return act(Bf16());
    case F32:
      return act(Fp32());
    case F64:
      return act(Fp64());
  }
}

// The bits of element `index` of a vector. `index` must be known at compile time.
template <int Bytes>
__device__ inline u64 element(const uint4& vector, int index) {
  const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
  if constexpr (Bytes == 8)
    return words[2 * index] | u64(words[2 * index + 1]) << 32;
  else
    return words[index * Bytes / 4] >> index * Bytes % 4 * 8 & ~0u >> 32 - 8 * Bytes;
}

template <class Codec, int N>
__device__ inline uint4 pack(const Codec& codec, const typename Codec::Wide (&wide)[N]) {
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < N; i++) {
    const u64 bits = codec.narrow(wide[i]);
    words[i * Codec::BYTES / 4] |= u32(bits) << i * Codec::BYTES % 4 * 8;
    if constexpr (Codec::BYTES == 8) words[2 * i + 1] = bits >> 32;
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

#if __CUDA_ARCH__ >= 800
// The instruction's NaN is ours.
template <int N>
__device__ inline uint4 pack(const Bf16&, const float (&wide)[N]) {
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < N / 2; i++)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(wide[2 * i + 1]), "f"(wide[2 * i]));
  return make_uint4(words[0], words[1], words[2], words[3]);
}
#endif

// Adds in f32, and rounds.
template <class Codec>
__device__ inline uint4 add_vectors(const Codec& codec, uint4 a, uint4 b) {
  float sums[sizeof(a) / Codec::BYTES];
#pragma unroll
  for (int i = 0; i < sizeof(a) / Codec::BYTES; i++)
    sums[i] =
        add(codec.widen(element<Codec::BYTES>(a, i)), codec.widen(element<Codec::BYTES>(b, i)));
  return pack(codec, sums);
}

// Adding in a 16-bit type gives the same bits, since f32 has at least two more than twice its
// digits.
__device__ inline uint4 add_vectors(const Fp16&, uint4 a, uint4 b) {
  const auto add_pairs = [](u32 a, u32 b) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  };
  return {add_pairs(a.x, b.x), add_pairs(a.y, b.y), add_pairs(a.z, b.z), add_pairs(a.w, b.w)};
}

#if __CUDA_ARCH__ >= 900
__device__ inline uint4 add_vectors(const Bf16&, uint4 a, uint4 b) {
  const auto add_pairs = [](u32 a, u32 b) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  };
  return {add_pairs(a.x, b.x), add_pairs(a.y, b.y), add_pairs(a.z, b.z), add_pairs(a.w, b.w)};
}
#endif

template <int N>
__device__ inline uint4 pack_e4m3(const float (&wide)[N]) {
#if __CUDA_ARCH__ >= 900
  // The instruction's NaN is ours. sm_89 has it too, but not with NVRTC 12.0.
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(wide[i + 1]), "f"(wide[i]));
    words[i / 4] |= u32(pair) << i % 4 * 8;
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
#else
  return pack(Fp8(true), wide);
#endif
}

// Rounds a vector of floats to bf16 or f16, in the first half of the result.
__device__ inline uint4 narrow_vector(uint4 floats, DataType type) {
  const float wide[4] = {__uint_as_float(floats.x), __uint_as_float(floats.y),
                         __uint_as_float(floats.z), __uint_as_float(floats.w)};
  return type == BF16 ? pack(Bf16(), wide) : pack(Fp16(), wide);
}
