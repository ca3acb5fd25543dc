#pragma once

// AVX-512 with AMX's eight tile registers. These are assembly, because GCC 12's intrinsics take only literal
// register numbers and do not tell the compiler that a load reads memory.

#include "cpu/simd/avx512.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Both take the 64 bytes that give each tile's shape.
inline void save_tile_config(void* config) { asm volatile("sttilecfg (%0)" : : "r"(config) : "memory"); }
inline void load_tile_config(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

template <int Tile>
inline void tile_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// The rows lie `stride` words apart.
template <int Tile>
inline void tile_load(const float* words, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(words), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
inline void tile_store(float* words, int64_t stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(words), "r"(stride), "i"(Tile) : "memory");
}

// C += A x B, where a word holds two bf16 values, or four int8 values.
template <int C, int A, int B>
inline void tile_dot_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
}

template <int C, int A, int B>
inline void tile_dot_i8() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
