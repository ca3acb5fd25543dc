#pragma once

// AVX2 with FMA and F16C. portable.h defines each primitive.

#include <immintrin.h>

#include "cpu/simd/types.h"

namespace attnkit::cpu::ATTNKIT_ISA {

inline constexpr int kRegisters = 16;

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline Vec max_magnitude(Vec a, Vec b) { return as<Vec>(_mm256_max_epi32(as<__m256i>(a), as<__m256i>(b))); }
inline uint32_t lanes_greater(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)); }
inline Vec round_even(Vec x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
inline Ints round_to_ints(Vec x) { return as<Ints>(_mm256_cvtps_epi32(x)); }

inline Vec clamped_floor(Vec t) { return _mm256_floor_ps(max(splat(-127), t)); }
inline Vec fraction(Vec t) { return max(splat(-127), t) - clamped_floor(t); }
inline Vec scale_by_floor(Vec x, Vec t) {
  // The addition leaves the biased exponent in the low bits.
  return x * as<Vec>(as<Bits>(clamped_floor(t) + (0x1p23F + 127)) << 23);
}

template <int Level>
inline VecPair unzip(Vec a, Vec b) {
  if constexpr (Level < 2) return {_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd)};
  return {_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(a, b, 0x31)};
}

inline Bits load_u16(const void* source) { return as<Bits>(_mm256_cvtepu16_epi32(load<__m128i>(source))); }
inline Ints load_i8(const void* source) {
  return as<Ints>(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i_u*>(source))));
}
inline void store_i8(void* target, Ints values) {
  const auto all = as<__m256i>(values);
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  store(target, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
}
inline Vec load_f16(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }
inline void store_f16(void* target, Vec values) {
  store(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline Vec load_i8_pairs(const void* source) { return as<Vec>(_mm256_cvtepi8_epi16(load<__m128i>(source))); }
inline VecPair interleave_pairs(Vec a, Vec b) {
  return {as<Vec>(_mm256_unpacklo_epi16(as<__m256i>(a), as<__m256i>(b))),
          as<Vec>(_mm256_unpackhi_epi16(as<__m256i>(a), as<__m256i>(b)))};
}
inline Vec pack_i16(Ints first, Ints second) {
  return as<Vec>(_mm256_permute4x64_epi64(_mm256_packs_epi32(as<__m256i>(first), as<__m256i>(second)), 0xd8));
}
inline Ints dot_i16(Vec a, Vec b, Ints sums) {
  return sums + as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
}

inline Bytes look_up(Bytes table, Bytes indices) {
  return as<Bytes>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(indices)));
}
inline Vec load_chunks(const std::byte* const* rows, int64_t offset) {
  return _mm256_set_m128(load<__m128>(rows[4] + offset), load<__m128>(rows[0] + offset));
}
inline Bits load_quads(const std::byte* a, const std::byte* b, const std::byte* c, const std::byte* d) {
  const auto eight = [](const void* source) {
    return _mm_loadl_epi64(static_cast<const __m128i_u*>(source));
  };
  const __m128i first = _mm_unpacklo_epi8(eight(a), eight(b));
  const __m128i second = _mm_unpacklo_epi8(eight(c), eight(d));
  return as<Bits>(_mm256_set_m128i(_mm_unpackhi_epi16(first, second), _mm_unpacklo_epi16(first, second)));
}

inline constexpr bool kByteSumsAreShort = true;
inline Ints dot_bytes(Vec a, Bits b, Ints sums) {
  return as<Ints>(_mm256_add_epi16(as<__m256i>(sums), _mm256_maddubs_epi16(as<__m256i>(b), as<__m256i>(a))));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
