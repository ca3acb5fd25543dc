#pragma once

// The host's version of src/cuda/common/ptx.h.

#include <cuda_runtime.h>

#include "cuda/common/elements.h"

namespace attnkit::cuda::ptx {

using stand_in::shared_memory;

inline unsigned thread_number() { return threadIdx.x; }
inline unsigned block_threads() { return blockDim.x; }

template <class Arguments>
const Arguments& read_anew(const Arguments& arguments) {
  return arguments;
}

using SharedAddress = std::byte*;

inline SharedAddress address_of(void* pointer) { return static_cast<std::byte*>(pointer); }

inline const std::byte* as_base(const std::byte* global) { return global; }

inline void copy_async(void* to, const void* from, bool present = true) {
  stand_in::start_copy(to, from, present);
}

using stand_in::commit_copies;

template <int Pending>
void wait_for_groups() {
  stand_in::land_copies(Pending);
}

inline void wait_for_copies() {
  commit_copies();
  wait_for_groups<0>();
}

uint32_t transpose(uint32_t pair);

template <bool Transposed>
void load_matrices(uint32_t (&to)[4], const void* row);

void mma(Half, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma(BFloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
uint32_t pack(Half, float low, float high);
uint32_t pack(BFloat16, float low, float high);
float widen(Half x);

inline void widen_e4m3_pair(uint16_t codes, float& low, float& high) {
  const uint32_t pair = e4m3_pair_as_small_halves(codes);
  low = widen(Half{static_cast<uint16_t>(pair)}) * 256;
  high = widen(Half{static_cast<uint16_t>(pair >> 16)}) * 256;
}

uint32_t larger_magnitudes(Half, uint32_t largest, uint32_t pair);
uint32_t larger_magnitudes(BFloat16, uint32_t largest, uint32_t pair);
inline float at_most_zero(float x) { return x > 0 ? 0 : x; }
float fast_exp2(float x);

}  // namespace attnkit::cuda::ptx
