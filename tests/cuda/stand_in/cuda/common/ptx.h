#pragma once

// The host's version of src/cuda/common/ptx.h.

#include <cuda_runtime.h>

#include "cuda/common/elements.h"

namespace attnkit::cuda::ptx {

using stand_in::shared_memory;

template <int Bytes>
void copy_async(void* to, const void* from) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  stand_in::start_copy(to, from, Bytes);
}

inline void wait_for_copies() { stand_in::land_copies(); }

template <bool Transposed>
void load_matrices(uint32_t (&to)[4], const void* row);

void mma(Half, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma(BFloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
uint32_t pack(Half, float low, float high);
uint32_t pack(BFloat16, float low, float high);
float widen(Half x);
float fast_exp(float x);

}  // namespace attnkit::cuda::ptx
