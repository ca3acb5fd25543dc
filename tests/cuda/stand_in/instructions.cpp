// The fragments are as the PTX manual gives them, in "Matrix Fragments for mma.m16n8k16 with floating point
// type" and "Warp-level matrix load instruction: ldmatrix". There a lane's group is lane / 4, and its place
// lane % 4.

#include <immintrin.h>

#include <cfloat>

#include "cuda/common/ptx.h"

namespace attnkit::cuda::ptx {
namespace {

using stand_in::kLanes;

struct Load {
  uint32_t* to;
  const uint16_t* row;
};

struct Product {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

float value_of(Half x) { return _cvtsh_ss(x.bits); }
float value_of(BFloat16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

template <class T>
void multiply(void* const* lanes) {
  float a[16][16];
  float b[16][8];
  const auto element = [](const uint32_t* registers, int i) {
    return value_of(T{static_cast<uint16_t>(registers[i / 2] >> i % 2 * 16)});
  };
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& own = *static_cast<Product*>(lanes[lane]);
    const int group = lane / 4;
    const int place = lane % 4;
    for (int i = 0; i < 8; ++i)
      a[group + (i < 2 || (i >= 4 && i < 6) ? 0 : 8)][place * 2 + i % 2 + (i < 4 ? 0 : 8)] =
          element(own.a, i);
    for (int i = 0; i < 4; ++i) b[place * 2 + i % 2 + (i < 2 ? 0 : 8)][group] = element(own.b, i);
  }
  __m256 c[16] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) c[row] += a[row][k] * _mm256_loadu_ps(b[k]);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i)
      static_cast<Product*>(lanes[lane])->c[i] += c[lane / 4 + (i < 2 ? 0 : 8)][lane % 4 * 2 + i % 2];
  }
}

uint32_t to_bfloat16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint32_t to_half(float x) {
  return _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(x), _MM_FROUND_TO_NEAREST_INT), 0);
}

template <class T>
uint32_t larger_halves(uint32_t largest, uint32_t pair) {
  uint32_t result = 0;
  for (const int shift : {0, 16}) {
    const T old{static_cast<uint16_t>(largest >> shift)};
    const T size{static_cast<uint16_t>(pair >> shift & 0x7fff)};
    result |= uint32_t{(value_of(size) > value_of(old) ? size : old).bits} << shift;
  }
  return result;
}

}  // namespace

uint32_t transpose(uint32_t pair) {
  stand_in::meet_warp(&pair, [](void* const* lanes) {
    uint16_t matrix[8][8];
    for (int lane = 0; lane < kLanes; ++lane) std::memcpy(&matrix[lane / 4][lane % 4 * 2], lanes[lane], 4);
    for (int lane = 0; lane < kLanes; ++lane) {
      *static_cast<uint32_t*>(lanes[lane]) =
          matrix[lane % 4 * 2][lane / 4] | uint32_t{matrix[lane % 4 * 2 + 1][lane / 4]} << 16;
    }
  });
  return pair;
}

template <bool Transposed>
void load_matrices(uint32_t (&to)[4], const void* row) {
  stand_in::require_shared(row, 16);
  Load own{to, static_cast<const uint16_t*>(row)};
  stand_in::meet_warp(&own, [](void* const* lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto at = [&](int r, int c) -> uint32_t {
        return static_cast<Load*>(lanes[8 * matrix + (Transposed ? c : r)])->row[Transposed ? r : c];
      };
      for (int lane = 0; lane < kLanes; ++lane) {
        static_cast<Load*>(lanes[lane])->to[matrix] =
            at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

template void load_matrices<false>(uint32_t (&)[4], const void*);
template void load_matrices<true>(uint32_t (&)[4], const void*);

void mma(Half, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Product own{c, a, {b0, b1}};
  stand_in::meet_warp(&own, multiply<Half>);
}

void mma(BFloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Product own{c, a, {b0, b1}};
  stand_in::meet_warp(&own, multiply<BFloat16>);
}

uint32_t pack(Half, float low, float high) { return to_half(low) | to_half(high) << 16; }
uint32_t pack(BFloat16, float low, float high) { return to_bfloat16(low) | to_bfloat16(high) << 16; }
float widen(Half x) { return value_of(x); }

uint32_t larger_magnitudes(Half, uint32_t largest, uint32_t pair) {
  return larger_halves<Half>(largest, pair);
}

uint32_t larger_magnitudes(BFloat16, uint32_t largest, uint32_t pair) {
  return larger_halves<BFloat16>(largest, pair);
}

float fast_exp2(float x) {
  const float power = std::exp2(x);
  return power < FLT_MIN ? 0 : power;
}

}  // namespace attnkit::cuda::ptx
