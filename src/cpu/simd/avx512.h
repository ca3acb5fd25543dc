#pragma once

// AVX-512 (F, BW, DQ and VL), and with ATTNKIT_BF16_DOT also BF16 and VNNI. portable.h defines each
// primitive but the two for bf16.

#include <immintrin.h>

#include "cpu/simd/types.h"

namespace attnkit::cpu::ATTNKIT_ISA {

inline constexpr int kRegisters = 32;

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline Vec max_magnitude(Vec a, Vec b) { return as<Vec>(_mm512_max_epi32(as<__m512i>(a), as<__m512i>(b))); }
inline uint32_t lanes_greater(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
inline Vec round_even(Vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
inline Ints round_to_ints(Vec x) { return as<Ints>(_mm512_cvtps_epi32(x)); }

inline Vec fraction(Vec t) { return _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF); }
inline Vec scale_by_floor(Vec x, Vec t) { return _mm512_scalef_ps(x, t); }

template <int Level>
inline VecPair unzip(Vec a, Vec b) {
  if constexpr (Level < 2) return {_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xdd)};
  return {_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xdd)};
}

inline Bits load_u16(const void* source) { return as<Bits>(_mm512_cvtepu16_epi32(load<__m256i>(source))); }
inline Ints load_i8(const void* source) { return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(source))); }
inline void store_i8(void* target, Ints values) { store(target, _mm512_cvtepi32_epi8(as<__m512i>(values))); }
inline Vec load_f16(const void* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }
inline void store_f16(void* target, Vec values) {
  store(target, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline Vec load_i8_pairs(const void* source) { return as<Vec>(_mm512_cvtepi8_epi16(load<__m256i>(source))); }

inline VecPair interleave_pairs(Vec a, Vec b) {
  return {as<Vec>(_mm512_unpacklo_epi16(as<__m512i>(a), as<__m512i>(b))),
          as<Vec>(_mm512_unpackhi_epi16(as<__m512i>(a), as<__m512i>(b)))};
}

inline Vec pack_i16(Ints first, Ints second) {
  const auto packed = as<Vec>(_mm512_packs_epi32(as<__m512i>(first), as<__m512i>(second)));
  return __builtin_shufflevector(packed, packed, 0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
}

inline Bytes look_up(Bytes table, Bytes indices) {
  return as<Bytes>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(indices)));
}

inline __m512i broadcast_chunk(const std::byte* source) {
  return _mm512_broadcast_i32x4(load<__m128i>(source));
}

inline Vec load_chunks(const std::byte* const* rows, int64_t offset) {
  __m512i chunks = broadcast_chunk(rows[0] + offset);
  chunks = _mm512_inserti32x4(chunks, load<__m128i>(rows[4] + offset), 1);
  chunks = _mm512_inserti32x4(chunks, load<__m128i>(rows[8] + offset), 2);
  return as<Vec>(_mm512_inserti32x4(chunks, load<__m128i>(rows[12] + offset), 3));
}

inline Bits load_quads(const std::byte* a, const std::byte* b, const std::byte* c, const std::byte* d) {
  constexpr uint64_t kFirstBytes = 0x1111111111111111;
  const auto spread = as<__m512i>(Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x01010101);
  __m512i quads = _mm512_shuffle_epi8(broadcast_chunk(a), spread);
  quads = _mm512_mask_shuffle_epi8(quads, kFirstBytes << 1, broadcast_chunk(b), spread);
  quads = _mm512_mask_shuffle_epi8(quads, kFirstBytes << 2, broadcast_chunk(c), spread);
  return as<Bits>(_mm512_mask_shuffle_epi8(quads, kFirstBytes << 3, broadcast_chunk(d), spread));
}

#ifdef ATTNKIT_BF16_DOT

inline constexpr bool kByteSumsAreShort = false;
inline Ints dot_bytes(Vec a, Bits b, Ints sums) {
  return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sums), as<__m512i>(b), as<__m512i>(a)));
}

inline Ints dot_i16(Vec a, Vec b, Ints sums) {
  return as<Ints>(_mm512_dpwssd_epi32(as<__m512i>(sums), as<__m512i>(a), as<__m512i>(b)));
}

// Adds to each lane the products of its two bf16 values in `a` and in `b`.
inline Vec dot_bf16(Vec a, Vec b, Vec sums) {
  return _mm512_dpbf16_ps(sums, as<__m512bh>(a), as<__m512bh>(b));
}

// All of `first` and then all of `second`, rounded to bf16.
inline Vec pack_bf16(Vec first, Vec second) { return as<Vec>(_mm512_cvtne2ps_pbh(second, first)); }

#else

inline constexpr bool kByteSumsAreShort = true;
inline Ints dot_bytes(Vec a, Bits b, Ints sums) {
  return as<Ints>(_mm512_add_epi16(as<__m512i>(sums), _mm512_maddubs_epi16(as<__m512i>(b), as<__m512i>(a))));
}

inline Ints dot_i16(Vec a, Vec b, Ints sums) {
  return sums + as<Ints>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
}

#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
