#pragma once

// As much of CUDA's runtime and language as the kernels use, on the host. Device memory is the host's, and a
// launch has finished when it returns.

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

#include "block.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the names are CUDA's.
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

[[noreturn]] inline void __trap() { __builtin_trap(); }

inline int __syncthreads_or(int flag) { return stand_in::meet_block(flag != 0) ? 1 : 0; }
inline void __syncthreads() { stand_in::meet_block(false); }

inline void __syncwarp() {
  stand_in::meet_warp(nullptr, [](void* const*) {});
}

template <class T>
T __shfl_sync(unsigned /*all_lanes*/, T value, int source) {
  struct Exchange {
    T given, taken;
    int source;
  } own{value, value, source};
  stand_in::meet_warp(&own, [](void* const* lanes) {
    for (int lane = 0; lane < stand_in::kLanes; ++lane) {
      auto& exchange = *static_cast<Exchange*>(lanes[lane]);
      exchange.taken = static_cast<Exchange*>(lanes[exchange.source % stand_in::kLanes])->given;
    }
  });
  return own.taken;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  return __shfl_sync(lanes, value, stand_in::lane() ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned lanes, T value, int distance) {
  return __shfl_sync(lanes, value, stand_in::lane() - (stand_in::lane() >= distance ? distance : 0));
}

template <class Combine>
uint32_t stand_in_reduce(uint32_t x, Combine /*stateless*/) {
  stand_in::meet_warp(&x, [](void* const* lanes) {
    const auto of = [&](int lane) -> uint32_t& { return *static_cast<uint32_t*>(lanes[lane]); };
    for (int lane = 1; lane < stand_in::kLanes; ++lane) of(0) = Combine{}(of(0), of(lane));
    for (int lane = 1; lane < stand_in::kLanes; ++lane) of(lane) = of(0);
  });
  return x;
}

inline uint32_t __ballot_sync(unsigned /*all_lanes*/, bool flag) {
  return stand_in_reduce(flag ? 1U << stand_in::lane() : 0, std::bit_or<>{});
}

inline uint32_t __reduce_min_sync(unsigned /*all_lanes*/, uint32_t x) {
  return stand_in_reduce(x, [](uint32_t a, uint32_t b) { return a < b ? a : b; });
}

inline uint32_t __reduce_max_sync(unsigned lanes, uint32_t x) { return ~__reduce_min_sync(lanes, ~x); }

inline float __fdividef(float x, float y) { return x / y; }
inline int __popc(uint32_t bits) { return std::popcount(bits); }

// Threads change only where they meet, so these are atomic as they stand.
template <class T>
T atomicAdd(T* address, T x) {
  return (*address += x) - x;
}

template <class T>
void atomicMax(T* address, T x) {
  if (x > *address) *address = x;
}

template <class T>
T atomicCAS(T* address, T expected, T x) {
  const T old = *address;
  if (old == expected) *address = x;
  return old;
}

inline float __uint_as_float(uint32_t x) { return std::bit_cast<float>(x); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }

inline int __float2int_rn(float x) {
  return x != x ? 0 : x >= 0x1p31F ? INT32_MAX : x <= -0x1p31F ? INT32_MIN : static_cast<int>(std::rint(x));
}

// Each of the selector's four digits picks one of the eight bytes.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= static_cast<uint32_t>((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff)
              << 8 * i;
  }
  return result;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidDevice };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace stand_in {

// There are two devices. What the tests ask about the calls made:
struct Calls {
  int launches = 0;
  int waits = 0;
  unsigned most_blocks = 0;  // of any launch that took shared memory
  int last_device = -1;
  cudaStream_t last_stream = nullptr;
};
inline Calls calls;

cudaError_t allow_shared_bytes(void (*kernel)(), int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, void (*kernel)(), const std::function<void()>& thread);

}  // namespace stand_in

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
cudaError_t cudaMemset(void* memory, int value, size_t bytes);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, T& symbol) {
  *address = &symbol;
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Arguments), cudaFuncAttribute /*shared_bytes*/, int bytes) {
  return stand_in::allow_shared_bytes(reinterpret_cast<void (*)()>(kernel), bytes);
}

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(std::is_trivially_copyable_v<Arguments>);
  return stand_in::launch(*config, reinterpret_cast<void (*)()>(kernel), [&] { kernel(arguments); });
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
