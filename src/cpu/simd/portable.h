#pragma once

// The vector layer in plain C++, which the compiler maps onto the target's baseline instructions.
// It is also the definition of each primitive: the other instruction sets say the same, faster.

#include "cpu/simd/types.h"

namespace attnkit::cpu::ATTNKIT_ISA {

inline constexpr int kRegisters = 16;

using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Codes = int8_t __attribute__((vector_size(kLanes)));

inline Vec splat(float value) { return Vec{value, value, value, value}; }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// Both return `b` if either is NaN.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

// The larger of two magnitudes. They compare as their bits do, and by its bits a NaN is the largest.
inline Vec max_magnitude(Vec a, Vec b) { return as<Ints>(a) > as<Ints>(b) ? a : b; }

// Has a bit for each lane in which a > b.
inline uint32_t lanes_greater(Vec a, Vec b) {
  const Ints bits = (a > b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

// Rounds half to even, for magnitudes below 2^22.
inline Vec round_even(Vec x) { return (x + 0x1.8p23F) - 0x1.8p23F; }
inline Ints round_to_ints(Vec x) { return as<Ints>(as<Bits>(x + 0x1.8p23F) - as<uint32_t>(0x1.8p23F)); }

// 2^t = scale_by_floor(2^fraction(t), t) for t below 128, and exactly 0 for t below -127.
inline Vec clamped_floor(Vec t) {
  const Vec clamped = max(t, splat(-127));
  const Vec nearest = round_even(clamped);
  return nearest > clamped ? nearest - 1 : nearest;
}
inline Vec fraction(Vec t) { return max(splat(-127), t) - clamped_floor(t); }
inline Vec scale_by_floor(Vec x, Vec t) {
  return x * as<Vec>((__builtin_convertvector(clamped_floor(t), Ints) + 127) << 23);
}

// Levels 0 and 1 take the even and the odd lanes of each group of four, a's and then b's. Higher levels
// do the same with whole groups of four. One pass through the levels transposes, or reduces.
template <int Level>
inline VecPair unzip(Vec a, Vec b) {
  return {Vec{a[0], a[2], b[0], b[2]}, Vec{a[1], a[3], b[1], b[3]}};
}

// Each of these loads or stores kLanes elements.
inline Bits load_u16(const void* source) { return __builtin_convertvector(load<Halves>(source), Bits); }
inline Ints load_i8(const void* source) { return __builtin_convertvector(load<Codes>(source), Ints); }
inline void store_i8(void* target, Ints values) { store(target, __builtin_convertvector(values, Codes)); }

inline Vec load_f16(const void* source) {
  const Bits bits = load_u16(source);
  const auto magnitude = as<Ints>(bits & 0x7fff);
  const Ints rebiased = (magnitude << 13) + (112 << 23);
  const Ints normal = magnitude >= 0x7c00 ? rebiased + (112 << 23) : rebiased;
  const Vec value = magnitude < 0x400 ? to_float(magnitude) * 0x1p-24F : as<Vec>(normal);
  return as<Vec>(as<Bits>(value) | ((bits & 0x8000) << 16));
}

inline void store_f16(void* target, Vec values) {
  const auto magnitude = as<Ints>(as<Bits>(values) & 0x7fffffff);
  // Beside 0.5 a float's last place is that of the subnormal halves, so the addition rounds to them.
  const Ints subnormal = as<Ints>(as<Vec>(magnitude) + 0.5F) - as<Ints>(splat(0.5F));
  const Ints normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  Ints half = magnitude < (113 << 23) ? subnormal : normal;
  half = half > 0x7c00 ? Ints{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? Ints{} + 0x7e00 : half;
  store(target, __builtin_convertvector(as<Bits>(half) | ((as<Bits>(values) >> 16) & 0x8000), Halves));
}

// The rest work on vectors whose lanes each hold two 16-bit values.

inline Vec load_i8_pairs(const void* source) {
  using Narrow = int8_t __attribute__((vector_size(kLanes * 2)));
  return as<Vec>(__builtin_convertvector(load<Narrow>(source), Shorts));
}

// Pairs value i of `a` with value i of `b`, and deals the pairs out to two vectors four pairs at a time.
inline VecPair interleave_pairs(Vec a, Vec b) {
  const auto x = as<Shorts>(a);
  const auto y = as<Shorts>(b);
  return {as<Vec>(__builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11)),
          as<Vec>(__builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15))};
}

// Packs the low halves of all of `first` and then of all of `second`, whose values fit in them.
inline Vec pack_i16(Ints first, Ints second) {
  using Narrow = int16_t __attribute__((vector_size(kLanes * 2)));
  return as<Vec>(__builtin_shufflevector(__builtin_convertvector(first, Narrow),
                                         __builtin_convertvector(second, Narrow), 0, 1, 2, 3, 4, 5, 6, 7));
}

inline Ints dot_i16(Vec a, Vec b, Ints sums) {
  const auto first = [](Vec pairs) { return as<Ints>(as<Bits>(pairs) << 16) >> 16; };
  return sums + first(a) * first(b) + (as<Ints>(a) >> 16) * (as<Ints>(b) >> 16);
}

// These work on bytes.

// Each byte of `indices`, which is below 16, picks a byte from its own chunk of `table`.
inline Bytes look_up(Bytes table, Bytes indices) {
  Bytes found{};
  for (int i = 0; i < kVectorBytes; ++i) found[i] = table[indices[i]];
  return found;
}

// Chunk i is loaded from rows[4 * i] + offset.
inline Vec load_chunks(const std::byte* const* rows, int64_t offset) { return load(rows[0] + offset); }

// Lane i gets byte i of each of the four sources.
inline Bits load_quads(const std::byte* a, const std::byte* b, const std::byte* c, const std::byte* d) {
  const auto bytes =
      as<Bytes>(Bits{load<uint32_t>(a), load<uint32_t>(b), load<uint32_t>(c), load<uint32_t>(d)});
  return as<Bits>(
      __builtin_shufflevector(bytes, bytes, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
}

// Adds the products of a lane's four int8 values in `a` and its four bytes in `b`, which are below 128, to
// the lane. Where the sums are short, the lane holds two of 16 bits, and each takes two of the products.
inline constexpr bool kByteSumsAreShort = true;
inline Ints dot_bytes(Vec a, Bits b, Ints sums) {
  using Pairs = uint16_t __attribute__((vector_size(kVectorBytes)));
  const Shorts first = (as<Shorts>(as<Pairs>(a) << 8) >> 8) * (as<Shorts>(b) & 0xff);
  return as<Ints>(as<Shorts>(sums) + first + (as<Shorts>(a) >> 8) * (as<Shorts>(b) >> 8));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
