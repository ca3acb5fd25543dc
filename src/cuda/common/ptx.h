#pragma once

// Every PTX instruction that the kernels spell out. The tests put a host version of this header in its place.

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "cuda/common/elements.h"

namespace attnkit::cuda::ptx {

__device__ __forceinline__ std::byte* shared_memory() {
  extern __shared__ __align__(16) std::byte memory[];
  return memory;
}

// threadIdx.x, read anew each time. The compiler would otherwise move all that follows from it out of the
// loops, even out of their rare branches, and spill the registers that it fills.
__device__ __forceinline__ unsigned thread_number() {
  unsigned number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  __builtin_assume(number < 1024);
  return number;
}

// The same for blockDim.x.
__device__ __forceinline__ unsigned block_threads() {
  unsigned count;
  asm volatile("mov.u32 %0, %%ntid.x;" : "=r"(count));
  return count;
}

// The same for a kernel's arguments, in code that runs seldom.
template <class Arguments>
__device__ __forceinline__ const Arguments& read_anew(const Arguments& arguments) {
  const Arguments* address = &arguments;
  asm volatile("" : "+l"(address));
  return *address;
}

using SharedAddress = uint32_t;

// The compiler cannot see into the results of these two. A constant that is added to one thus becomes a part
// of the instruction, where each sum would otherwise be computed, or held in a register.
__device__ __forceinline__ SharedAddress address_of(void* pointer) {
  auto address = static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
  asm("" : "+r"(address));
  return address;
}

__device__ __forceinline__ const std::byte* as_base(const std::byte* global) {
  asm("" : "+l"(global));
  return global;
}

// Copies 16 aligned bytes from global to shared memory. Unless `present`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(SharedAddress to, const void* from, bool present = true) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      " cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(to),
      "l"(from), "r"(uint32_t{present})
      : "memory");
}

// Closes a group of the calling thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of the calling thread's groups but the latest `Pending`.
template <int Pending>
__device__ __forceinline__ void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Waits for all of the calling thread's copies.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8 x 8 matrices of 16-bit elements. Lanes 8 i to 8 i + 7 give the rows of matrix i.
template <bool Transposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], SharedAddress row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

// Transposes an 8 x 8 matrix of 16-bit elements, of which each lane has a pair.
__device__ __forceinline__ uint32_t transpose(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// c [16 x 8] += a [16 x 16] b [16 x 8]
__device__ __forceinline__ void mma(Half, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma(BFloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rounds to nearest even. The instruction takes the upper half first.
__device__ __forceinline__ uint32_t pack(Half, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t pack(BFloat16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

__device__ __forceinline__ void widen_e4m3_pair(uint16_t codes, float& low, float& high) {
#if __CUDA_ARCH__ >= 890
  constexpr float kFactor = 1;
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
  constexpr float kFactor = 256;
  const uint32_t pair = e4m3_pair_as_small_halves(codes);
#endif
  low = widen(Half{static_cast<uint16_t>(pair)}) * kFactor;
  high = widen(Half{static_cast<uint16_t>(pair >> 16)}) * kFactor;
}

// For each half, the larger of `largest` and the magnitude of `pair`. A NaN is passed over.
__device__ __forceinline__ uint32_t larger_magnitudes(Half, uint32_t largest, uint32_t pair) {
  asm("{ .reg .b32 size; abs.f16x2 size, %1; max.f16x2 %0, %0, size; }" : "+r"(largest) : "r"(pair));
  return largest;
}

__device__ __forceinline__ uint32_t larger_magnitudes(BFloat16, uint32_t largest, uint32_t pair) {
  asm("{ .reg .b32 size; abs.bf16x2 size, %1; max.bf16x2 %0, %0, size; }" : "+r"(largest) : "r"(pair));
  return largest;
}

// Unlike fminf, it keeps a NaN.
__device__ __forceinline__ float at_most_zero(float x) {
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// 2^x to about 22 bits, with subnormal results flushed.
__device__ __forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace attnkit::cuda::ptx
