#pragma once

// What is built from the vector layer's primitives for bytes.

#include "cpu/simd/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using BytePairs = uint16_t __attribute__((vector_size(kVectorBytes)));

// Returns the bytes make(0), make(1), and so on. `make` has to be a constant function.
template <class Make>
[[gnu::always_inline]] inline Bytes make_bytes(Make /*make*/) {
  return []<int... Byte>(std::integer_sequence<int, Byte...>) {
    return Bytes{std::integral_constant<uint8_t, static_cast<uint8_t>(Make{}(Byte))>::value...};
  }
  (std::make_integer_sequence<int, kVectorBytes>{});
}

// Byte i of the result is byte source(i) of `a` followed by `b`. `source` has to be a constant function.
template <class Source>
[[gnu::always_inline]] inline Bytes shuffle_bytes(Bytes a, Bytes b, Source /*source*/) {
  return [&]<int... Byte>(std::integer_sequence<int, Byte...>) {
    return __builtin_shufflevector(a, b, Source{}(Byte)...);
  }
  (std::make_integer_sequence<int, kVectorBytes>{});
}

inline Bytes min_bytes(Bytes a, Bytes b) { return a < b ? a : b; }

// Interleaves one half of each chunk of `a` and of `b`, in units of `Size` bytes.
template <int Size, int Half>
inline Bytes interleave(Bytes a, Bytes b) {
  return shuffle_bytes(a, b, [](int i) {
    const int unit = i % kChunkBytes / Size;
    return i - i % kChunkBytes + Half * kChunkBytes / 2 + unit / 2 * Size + i % Size +
           unit % 2 * kVectorBytes;
  });
}

// Deals the vector's `Parts` equal parts out to its chunks, so that each chunk has a unit of each part, in
// order. Interleaving within the chunks then keeps the bytes in their order.
template <int Parts>
inline Bytes spread_over_chunks(Bytes x) {
  constexpr int kWords = kChunkBytes / 4 / Parts;  // of a unit
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return as<Bytes>(
        __builtin_shufflevector(as<Bits>(x), as<Bits>(x),
                                (Lane % 4 / kWords * kLanes / Parts + Lane / 4 * kWords + Lane % kWords)...));
  }
  (std::make_integer_sequence<int, kLanes>{});
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
