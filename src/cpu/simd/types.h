#pragma once

// The vector types. Arithmetic, shifts, comparisons and selects come from the compiler's vector
// extension; each instruction set's header adds only what that cannot say well.

#include <cstddef>
#include <cstdint>

namespace attnkit::cpu::ATTNKIT_ISA {

inline constexpr int kVectorBytes = ATTNKIT_VECTOR_BYTES;
inline constexpr int kLanes = kVectorBytes / 4;

using Vec = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Bits = uint32_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

// A vector is one or more *chunks* of this many bytes, within which shuffles are cheapest.
inline constexpr int kChunkBytes = 16;

struct VecPair {
  Vec first;
  Vec second;
};

// The same bits as another type.
template <class To, class From>
inline To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T = Vec>
inline T load(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
inline void store(void* target, T value) {
  // NOLINTNEXTLINE(clang-analyzer-unix.cstring.NullArg): it takes a kernel's arena for one that only counts
  __builtin_memcpy(target, &value, sizeof value);
}

inline void store(float* target, VecPair pair) {
  store(target, pair.first);
  store(target + kLanes, pair.second);
}

inline Vec to_float(Ints values) { return __builtin_convertvector(values, Vec); }

}  // namespace attnkit::cpu::ATTNKIT_ISA
