#pragma once

// AArch64's NEON; with ATTNKIT_BYTE_DOT also SDOT, with ATTNKIT_BF16_DOT also BFDOT and BFCVT, and with
// ATTNKIT_MATRIX_UNIT also BFMMLA and SMMLA. portable.h defines each primitive but those.

#include <arm_neon.h>

#include "cpu/simd/types.h"

namespace attnkit::cpu::ATTNKIT_ISA {

inline constexpr int kRegisters = 32;

// The GEMMs take a factor for all lanes from lane 0 of a register, which saves broadcasting it.
#define ATTNKIT_PRODUCTS_BY_LANE
using Factor = float32x2_t;
inline Factor load_factor(const float* word) {
  Factor factor;
  asm("ldr %s0, %1" : "=w"(factor) : "m"(*reinterpret_cast<const char(*)[4]>(word)));
  return factor;
}

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec fma(Factor a, Vec b, Vec c) { return vfmaq_lane_f32(c, b, a, 0); }
// These avoid FMAX and FMIN, which give NaN even where only `a` is NaN.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
inline Vec max_magnitude(Vec a, Vec b) { return as<Vec>(vmaxq_s32(as<Ints>(a), as<Ints>(b))); }
inline uint32_t lanes_greater(Vec a, Vec b) { return vaddvq_u32(vcgtq_f32(a, b) & Bits{1, 2, 4, 8}); }
inline Vec round_even(Vec x) { return vrndnq_f32(x); }
inline Ints round_to_ints(Vec x) { return vcvtnq_s32_f32(x); }

inline Vec clamped(Vec t) { return vmaxq_f32(t, splat(-127)); }
inline Vec fraction(Vec t) { return clamped(t) - vrndmq_f32(clamped(t)); }
inline Vec scale_by_floor(Vec x, Vec t) { return x * as<Vec>((vcvtmq_s32_f32(clamped(t)) + 127) << 23); }

template <int Level>
inline VecPair unzip(Vec a, Vec b) {
  return {vuzp1q_f32(a, b), vuzp2q_f32(a, b)};
}

inline Bits load_u16(const void* source) { return vmovl_u16(load<uint16x4_t>(source)); }
inline Ints load_i8(const void* source) {
  return vmovl_s16(vget_low_s16(vmovl_s8(as<int8x8_t>(vdup_n_s32(load<int32_t>(source))))));
}
inline void store_i8(void* target, Ints values) {
  const int16x4_t halves = vmovn_s32(values);
  store(target, vget_lane_s32(as<int32x2_t>(vmovn_s16(vcombine_s16(halves, halves))), 0));
}
inline Vec load_f16(const void* source) { return vcvt_f32_f16(load<float16x4_t>(source)); }
inline void store_f16(void* target, Vec values) { store(target, vcvt_f16_f32(values)); }

inline Vec load_i8_pairs(const void* source) { return as<Vec>(vmovl_s8(load<int8x8_t>(source))); }
inline VecPair interleave_pairs(Vec a, Vec b) {
  return {as<Vec>(vzip1q_s16(as<int16x8_t>(a), as<int16x8_t>(b))),
          as<Vec>(vzip2q_s16(as<int16x8_t>(a), as<int16x8_t>(b)))};
}
inline Vec pack_i16(Ints first, Ints second) {
  return as<Vec>(vuzp1q_s16(as<int16x8_t>(first), as<int16x8_t>(second)));
}

// Reorders the pairs into their first values and then their second ones. A tile's products that share an
// operand share this too.
inline int16x8_t unpair(Vec pairs) {
  return __builtin_shufflevector(as<int16x8_t>(pairs), as<int16x8_t>(pairs), 0, 2, 4, 6, 1, 3, 5, 7);
}
#ifdef __clang__
inline Ints dot_i16(Vec a, Vec b, Ints sums) {
  return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(unpair(b)), vget_low_s16(unpair(a))), unpair(b),
                        unpair(a));
}
inline Ints dot_i16(Factor a, Vec b, Ints sums) {
  const auto pair = as<int16x4_t>(a);
  return vmlal_high_lane_s16(vmlal_lane_s16(sums, vget_low_s16(unpair(b)), pair, 0), unpair(b), pair, 1);
}
#else
// This is assembly, since GCC 12 copies each sum between the two intrinsics.
inline Ints dot_i16(Vec a, Vec b, Ints sums) {
  asm("smlal %0.4s, %1.4h, %2.4h\n smlal2 %0.4s, %1.8h, %2.8h"
      : "+&w"(sums)
      : "w"(unpair(b)), "w"(unpair(a)));
  return sums;
}
inline Ints dot_i16(Factor a, Vec b, Ints sums) {
  asm("smlal %0.4s, %1.4h, %2.h[0]\n smlal2 %0.4s, %1.8h, %2.h[1]" : "+&w"(sums) : "w"(unpair(b)), "x"(a));
  return sums;
}
#endif

inline Bytes look_up(Bytes table, Bytes indices) { return vqtbl1q_u8(table, indices); }
inline Vec load_chunks(const std::byte* const* rows, int64_t offset) { return load(rows[0] + offset); }
inline Bits load_quads(const std::byte* a, const std::byte* b, const std::byte* c, const std::byte* d) {
  const Bits words{load<uint32_t>(a), load<uint32_t>(b), load<uint32_t>(c), load<uint32_t>(d)};
  return as<Bits>(look_up(as<Bytes>(words), Bytes{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}));
}

#ifdef ATTNKIT_BYTE_DOT
// Adds to each lane the products of its four int8 values in `a` and in `b`.
inline Ints dot_i8(Vec a, Vec b, Ints sums) { return vdotq_s32(sums, as<int8x16_t>(a), as<int8x16_t>(b)); }
inline Ints dot_i8(Factor a, Vec b, Ints sums) {
  return vdotq_lane_s32(sums, as<int8x16_t>(b), as<int8x8_t>(a), 0);
}

inline constexpr bool kByteSumsAreShort = false;
inline Ints dot_bytes(Factor a, Bits b, Ints sums) { return dot_i8(a, as<Vec>(b), sums); }
#else
inline constexpr bool kByteSumsAreShort = true;
inline Ints dot_bytes(Factor a, Bits b, Ints sums) {
  const auto factors = as<int8x16_t>(vdupq_lane_f32(a, 0));
  const int16x8_t first = vmull_s8(vget_low_s8(factors), vget_low_s8(as<int8x16_t>(b)));
  return as<Ints>(as<int16x8_t>(sums) + vpaddq_s16(first, vmull_high_s8(factors, as<int8x16_t>(b))));
}
#endif

#ifdef ATTNKIT_BF16_DOT
// This is as in avx512.h, except that BFDOT rounds its two additions to odd: an error of a whole last place,
// without bias.
inline Vec dot_bf16(Vec a, Vec b, Vec sums) {
  // GCC 12 would build a bf16 constant with an instruction for fp16, so it must not know the value.
  if (__builtin_constant_p(b[0])) asm("" : "+w"(b));
  return vbfdotq_f32(sums, as<bfloat16x8_t>(a), as<bfloat16x8_t>(b));
}
inline Vec dot_bf16(Factor a, Vec b, Vec sums) {
  return vbfdotq_lane_f32(sums, as<bfloat16x8_t>(b), as<bfloat16x4_t>(a), 0);
}
inline Vec pack_bf16(Vec first, Vec second) {
  return as<Vec>(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
}
#endif

#ifdef ATTNKIT_MATRIX_UNIT
// `a` holds two words of each of two rows, and `b` of two columns. Their 2 x 2 dot products are added to
// `sums`, row by row.
inline Vec matrix_multiply_add(Vec a, Vec b, Vec sums) {
  return vbfmmlaq_f32(sums, as<bfloat16x8_t>(a), as<bfloat16x8_t>(b));
}
inline Ints matrix_multiply_add(Vec a, Vec b, Ints sums) {
  return vmmlaq_s32(sums, as<int8x16_t>(a), as<int8x16_t>(b));
}
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
