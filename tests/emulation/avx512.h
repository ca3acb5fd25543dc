#pragma once

// The AVX-512 intrinsics that the vector layer uses, lane by lane, as Intel's manual defines them.

#include <immintrin.h>

#include <cstdint>

namespace emulated {

using Floats = float __attribute__((vector_size(64)));
using Doubles = double __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Shorts = int16_t __attribute__((vector_size(64)));
using Bytes = uint8_t __attribute__((vector_size(64)));
using HalfWords = uint16_t __attribute__((vector_size(32)));
using HalfBytes = int8_t __attribute__((vector_size(32)));
using QuarterBytes = int8_t __attribute__((vector_size(16)));

template <class To, class From>
static To cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Result, class Lanes = Result, class Lane>
static Result lanes(Lane lane) {
  Lanes result;
  for (unsigned i = 0; i < sizeof result / sizeof result[0]; ++i) result[i] = lane(i);
  return cast<Result>(result);
}

static float from_bf16(int16_t bits) { return cast<float>(uint32_t{static_cast<uint16_t>(bits)} << 16); }

static int16_t to_bf16(float x) {
  const auto bits = cast<uint32_t>(x);
  if (__builtin_isnan(x) != 0) return static_cast<int16_t>(bits >> 16 | 0x40);
  if ((bits & 0x7f800000) == 0) return static_cast<int16_t>(bits >> 16 & 0x8000);
  return static_cast<int16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Not inlined, to keep the build short.
#define EMULATED [[gnu::noinline, maybe_unused]] static

EMULATED Floats set1_ps(float x) {
  return lanes<Floats>([&](int) { return x; });
}
EMULATED Floats fmadd_ps(Floats a, Floats b, Floats c) {
  return lanes<Floats>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
EMULATED Doubles fmadd_pd(Doubles a, Doubles b, Doubles c) {
  return lanes<Doubles>([&](int i) { return __builtin_fma(a[i], b[i], c[i]); });
}
EMULATED Floats max_ps(Floats a, Floats b) { return a > b ? a : b; }
EMULATED Floats min_ps(Floats a, Floats b) { return a < b ? a : b; }
EMULATED __m512i max_epi32(__m512i a, __m512i b) {
  return cast<__m512i>(cast<Ints>(a) > cast<Ints>(b) ? cast<Ints>(a) : cast<Ints>(b));
}
EMULATED int cmp_ps_mask(Floats a, Floats b, int predicate) {
  if (predicate != _CMP_GT_OQ) __builtin_trap();
  int mask = 0;
  for (int i = 0; i < 16; ++i) mask |= static_cast<int>(a[i] > b[i]) << i;
  return mask;
}
EMULATED Floats roundscale_ps(Floats x, int mode) {
  if (mode != _MM_FROUND_TO_NEAREST_INT) __builtin_trap();
  return lanes<Floats>([&](int i) { return __builtin_rintf(x[i]); });
}
EMULATED Floats reduce_ps(Floats x, int mode) {
  if (mode != _MM_FROUND_TO_NEG_INF) __builtin_trap();
  return lanes<Floats>([&](int i) { return __builtin_isinf(x[i]) != 0 ? 0 : x[i] - __builtin_floorf(x[i]); });
}
EMULATED Floats scalef_ps(Floats x, Floats t) {
  return lanes<Floats>(
      [&](int i) { return static_cast<float>(x[i] * __builtin_exp2(__builtin_floor(t[i]))); });
}
EMULATED Floats shuffle_ps(Floats a, Floats b, int picks) {
  return lanes<Floats>([&](int i) { return (i % 4 < 2 ? a : b)[i / 4 * 4 + (picks >> i % 4 * 2 & 3)]; });
}
EMULATED Floats shuffle_f32x4(Floats a, Floats b, int picks) {
  return lanes<Floats>([&](int i) { return (i < 8 ? a : b)[(picks >> i / 4 * 2 & 3) * 4 + i % 4]; });
}
EMULATED __m512i unpack_epi16(__m512i a, __m512i b, int start) {
  return lanes<__m512i, Shorts>(
      [&](int i) { return cast<Shorts>(i % 2 == 0 ? a : b)[i / 8 * 8 + start + i % 8 / 2]; });
}
EMULATED __m512i packs_epi32(__m512i a, __m512i b) {
  return lanes<__m512i, Shorts>([&](int i) {
    const int value = cast<Ints>(i % 8 < 4 ? a : b)[i / 8 * 4 + i % 4];
    return static_cast<int16_t>(value < INT16_MIN ? INT16_MIN : value > INT16_MAX ? INT16_MAX : value);
  });
}
EMULATED __m512i cvtps_epi32(Floats x) {
  return lanes<__m512i, Ints>([&](int i) { return _mm_cvtss_si32(_mm_set_ss(x[i])); });
}
EMULATED __m512i cvtepu16_epi32(__m256i x) {
  return cast<__m512i>(__builtin_convertvector(cast<HalfWords>(x), Ints));
}
EMULATED __m512i cvtepi8_epi32(__m128i x) {
  return cast<__m512i>(__builtin_convertvector(cast<QuarterBytes>(x), Ints));
}
EMULATED __m512i cvtepi8_epi16(__m256i x) {
  return cast<__m512i>(__builtin_convertvector(cast<HalfBytes>(x), Shorts));
}
EMULATED __m128i cvtepi32_epi8(__m512i x) {
  return cast<__m128i>(__builtin_convertvector(cast<Ints>(x), QuarterBytes));
}
EMULATED Floats cvtph_ps(__m256i x) {
  return lanes<Floats>([&](int i) { return _cvtsh_ss(cast<HalfWords>(x)[i]); });
}
EMULATED __m256i cvtps_ph(Floats x, int mode) {
  if (mode != _MM_FROUND_TO_NEAREST_INT) __builtin_trap();
  return lanes<__m256i, HalfWords>([&](int i) { return _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT); });
}
EMULATED __m512i dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  const auto product = [&](int i) { return static_cast<uint32_t>(cast<Shorts>(a)[i] * cast<Shorts>(b)[i]); };
  return lanes<__m512i, Ints>(
      [&](int i) { return static_cast<int>(cast<Ints>(sums)[i] + product(2 * i) + product(2 * i + 1)); });
}
// The product of an unsigned byte of `a` and a signed one of `b`.
static int byte_product(__m512i a, __m512i b, int i) {
  return cast<Bytes>(a)[i] * static_cast<int8_t>(cast<Bytes>(b)[i]);
}
EMULATED __m512i dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  return lanes<__m512i, Ints>([&](int i) {
    auto sum = static_cast<uint32_t>(cast<Ints>(sums)[i]);
    for (int byte = 4 * i; byte < 4 * i + 4; ++byte) sum += byte_product(a, b, byte);
    return static_cast<int>(sum);
  });
}
EMULATED __m512i maddubs_epi16(__m512i a, __m512i b) {
  return lanes<__m512i, Shorts>([&](int i) {
    const int sum = byte_product(a, b, 2 * i) + byte_product(a, b, 2 * i + 1);
    return static_cast<int16_t>(sum < INT16_MIN ? INT16_MIN : sum > INT16_MAX ? INT16_MAX : sum);
  });
}
EMULATED __m512i add_epi16(__m512i a, __m512i b) {
  return lanes<__m512i, Shorts>(
      [&](int i) { return static_cast<int16_t>(cast<Shorts>(a)[i] + cast<Shorts>(b)[i]); });
}
EMULATED __m512i mask_shuffle_epi8(__m512i others, uint64_t mask, __m512i table, __m512i indices) {
  return lanes<__m512i, Bytes>([&](int i) -> uint8_t {
    const int index = cast<Bytes>(indices)[i];
    if ((mask >> i & 1) == 0) return cast<Bytes>(others)[i];
    return index >= 128 ? 0 : cast<Bytes>(table)[i / 16 * 16 + index % 16];
  });
}
EMULATED __m512i broadcast_i32x4(__m128i x) {
  return lanes<__m512i>([&](int i) { return x[i % 2]; });
}
EMULATED __m512i inserti32x4(__m512i others, __m128i x, int place) {
  return lanes<__m512i>([&](int i) { return i / 2 == place ? x[i % 2] : others[i]; });
}
EMULATED Floats dpbf16_ps(Floats sums, __m512bh a, __m512bh b) {
  const auto add = [&](int i, float sum) {
    return __builtin_fmaf(from_bf16(cast<Shorts>(a)[i]), from_bf16(cast<Shorts>(b)[i]), sum);
  };
  return lanes<Floats>([&](int i) { return add(2 * i, add(2 * i + 1, sums[i])); });
}
EMULATED __m512bh cvtne2ps_pbh(Floats high, Floats low) {
  return lanes<__m512bh, Shorts>([&](int i) { return to_bf16(i < 16 ? low[i] : high[i - 16]); });
}

}  // namespace emulated

#define _mm512_set1_ps emulated::set1_ps
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_fmadd_pd emulated::fmadd_pd
#define _mm512_max_ps emulated::max_ps
#define _mm512_min_ps emulated::min_ps
#define _mm512_max_epi32 emulated::max_epi32
#define _mm512_cmp_ps_mask emulated::cmp_ps_mask
#define _mm512_roundscale_ps emulated::roundscale_ps
#define _mm512_reduce_ps emulated::reduce_ps
#define _mm512_scalef_ps emulated::scalef_ps
#define _mm512_shuffle_ps emulated::shuffle_ps
#define _mm512_shuffle_f32x4 emulated::shuffle_f32x4
#define _mm512_packs_epi32 emulated::packs_epi32
#define _mm512_cvtps_epi32 emulated::cvtps_epi32
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtepi8_epi32 emulated::cvtepi8_epi32
#define _mm512_cvtepi8_epi16 emulated::cvtepi8_epi16
#define _mm512_cvtepi32_epi8 emulated::cvtepi32_epi8
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph emulated::cvtps_ph
#define _mm512_dpwssd_epi32 emulated::dpwssd_epi32
#define _mm512_dpbusd_epi32 emulated::dpbusd_epi32
#define _mm512_maddubs_epi16 emulated::maddubs_epi16
#define _mm512_add_epi16 emulated::add_epi16
#define _mm512_mask_shuffle_epi8 emulated::mask_shuffle_epi8
#define _mm512_broadcast_i32x4 emulated::broadcast_i32x4
#define _mm512_inserti32x4 emulated::inserti32x4
#define _mm512_shuffle_epi8(table, indices) \
  emulated::mask_shuffle_epi8(__m512i{}, ~uint64_t{0}, table, indices)
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps_pbh
#define _mm512_madd_epi16(a, b) emulated::dpwssd_epi32(__m512i{}, a, b)
#define _mm512_unpacklo_epi16(a, b) emulated::unpack_epi16(a, b, 0)
#define _mm512_unpackhi_epi16(a, b) emulated::unpack_epi16(a, b, 4)
