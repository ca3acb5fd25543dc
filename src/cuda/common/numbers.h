#pragma once

// Reading and writing elements of any dtype as floats.

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "core/arithmetic.h"
#include "cuda/common/ptx.h"
#include "ops/kv_cache/cache.h"

#define ATTNKIT_DEVICE __device__ __forceinline__

namespace attnkit::cuda {

using detail::ceil_div;
using detail::Constant;
using detail::kNoMaximum;
using detail::Range;
using detail::round_up;
using detail::View;

template <class T>
inline constexpr bool kIsFloat32 = std::is_same_v<T, float>;

// These two take values, as device code cannot take a reference to a host's constant.
template <class T>
constexpr T smaller(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}

template <class T>
constexpr T larger(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}

template <class T>
ATTNKIT_DEVICE T& element(void* address) {
  return *static_cast<T*>(address);
}

template <class T>
ATTNKIT_DEVICE T element(const void* address) {
  return *static_cast<const T*>(address);
}

ATTNKIT_DEVICE bool is_finite(float x) { return fabsf(x) <= FLT_MAX; }

ATTNKIT_DEVICE float widen(float x) { return x; }
ATTNKIT_DEVICE float widen(Half x) { return ptx::widen(x); }
ATTNKIT_DEVICE float widen(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }

// Rounds half to even. int8 saturates, and takes a NaN as 0.
template <class T>
ATTNKIT_DEVICE T narrow(float x) {
  if constexpr (kIsFloat32<T>) {
    return x;
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return static_cast<int8_t>(larger(smaller(__float2int_rn(x), 127), -128));
  } else {
    return {static_cast<uint16_t>(ptx::pack(T{}, x, 0))};
  }
}

inline constexpr float kLog2OfE = 1.44269504F;

// e^x. A weight that will be rounded to 16 bits needs no exact exponential.
template <class T>
ATTNKIT_DEVICE float exp_for(float x) {
  return kIsFloat32<T> ? expf(x) : ptx::fast_exp2(x * kLog2OfE);
}

// Only a codec reads fp8 and 4-bit codes.
ATTNKIT_DEVICE float load_number(const std::byte* at, DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return element<float>(at);
    case DType::kFloat16: return widen(element<Half>(at));
    case DType::kBFloat16: return widen(element<BFloat16>(at));
    case DType::kInt32: return static_cast<float>(element<int32_t>(at));
    case DType::kInt64: return static_cast<float>(element<int64_t>(at));
    case DType::kInt8:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kUInt8:
    case DType::kBool: break;
  }
  return element<int8_t>(at);
}

// Calls body(an element of this dtype), for a dtype in which the checks let a result be stored.
template <class Body>
ATTNKIT_DEVICE void with_stored_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32: return body(float{});
    case DType::kFloat16: return body(Half{});
    case DType::kBFloat16: return body(BFloat16{});
    case DType::kInt8: return body(int8_t{});
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kUInt8:
    case DType::kBool: break;
  }
  __trap();
}

ATTNKIT_DEVICE float any_number(const View& view, int64_t i, int64_t j = 0, int64_t k = 0) {
  return load_number(view.at(i, j, k), view.dtype);
}

// The same in less code, for a view that the checks allow only the float dtypes, as they do scales and score
// options.
ATTNKIT_DEVICE float number(const View& view, int64_t i, int64_t j = 0, int64_t k = 0) {
  const std::byte* at = view.at(i, j, k);
  if (view.dtype == DType::kFloat32) return element<float>(at);
  const auto bits = element<uint16_t>(at);
  return view.dtype == DType::kFloat16 ? widen(Half{bits}) : widen(BFloat16{bits});
}

ATTNKIT_DEVICE void store_number(std::byte* at, DType dtype, float x) {
  with_stored_type(dtype, [&]<class T>(T) { element<T>(at) = narrow<T>(x); });
}

// As many 32-bit words as one instruction moves, or two do.
template <int Count>
struct alignas(Count < 4 ? 4 * Count : 16) Words {
  uint32_t at[Count];

  // Drops the first bits. A loop that is not unrolled can so keep the rest in registers.
  template <int Bits>
  ATTNKIT_DEVICE void shift_down(Constant<Bits> /*dropped*/) {
#pragma unroll
    for (int i = 0; i + Bits / 32 < Count; ++i) {
      const int from = i + Bits / 32;
      at[i] = static_cast<uint32_t>((uint64_t{from + 1 < Count ? at[from + 1] : 0} << 32 | at[from]) >>
                                    Bits % 32);
    }
  }
};

template <int Count>
struct Floats {
  float at[Count];

  // Appends `last`, and drops and returns the first. A loop that is not unrolled can so keep the floats in
  // registers.
  ATTNKIT_DEVICE float shift_in(float last) {
    const float first = at[0];
#pragma unroll
    for (int i = 1; i < Count; ++i) at[i - 1] = at[i];
    at[Count - 1] = last;
    return first;
  }

  template <class T>
  static ATTNKIT_DEVICE Floats load(const void* from) {
    const auto words = element<Words<Count * sizeof(T) / 4>>(from);
    Floats x;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if constexpr (kIsFloat32<T>) {
        x.at[i] = __uint_as_float(words.at[i]);
      } else if constexpr (sizeof(T) == 2) {
        x.at[i] = widen(T{static_cast<uint16_t>(words.at[i / 2] >> i % 2 * 16)});
      } else {
        static_assert(std::is_same_v<T, int8_t>);
        // This puts 128 + the code in the low bits of 2^23: a conversion instruction would be several times
        // as slow.
        const uint32_t bits = __byte_perm(words.at[i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4);
        x.at[i] = __uint_as_float(bits) - (0x1p23F + 128);
      }
    }
    return x;
  }

  template <class T>
  ATTNKIT_DEVICE void store(void* to) const {
    Words<Count * sizeof(T) / 4> words{};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if constexpr (kIsFloat32<T>) {
        words.at[i] = __float_as_uint(at[i]);
      } else if constexpr (sizeof(T) == 2) {
        if (i % 2 == 1) words.at[i / 2] = ptx::pack(T{}, at[i - 1], at[i]);
      } else {
        words.at[i / 4] |= uint32_t{static_cast<uint8_t>(narrow<T>(at[i]))} << i % 4 * 8;
      }
    }
    element<decltype(words)>(to) = words;
  }
};

inline constexpr int kRun = 8;

// Up to kRun elements of a row. They move as vectors where the row allows it.
struct Run {
  std::byte* data;
  DType dtype;
  int64_t stride;
  int count;

  ATTNKIT_DEVICE bool is_vector() const {
    const uintptr_t alignment = smaller(kRun * size_of(dtype), 16);
    return count == kRun && stride == size_of(dtype) &&
           (reinterpret_cast<uintptr_t>(data) & (alignment - 1)) == 0;
  }

  // Zeros fill the places past `count`.
  ATTNKIT_DEVICE Floats<kRun> load() const {
    if (is_vector()) {
      if (dtype == DType::kBFloat16) return Floats<kRun>::load<BFloat16>(data);
      if (dtype == DType::kFloat16) return Floats<kRun>::load<Half>(data);
      if (dtype == DType::kFloat32) return Floats<kRun>::load<float>(data);
    }
    Floats<kRun> x{};
#pragma unroll 1
    for (int i = 0; i < kRun; ++i) x.shift_in(i < count ? load_number(data + i * stride, dtype) : 0);
    return x;
  }

  ATTNKIT_DEVICE void store(Floats<kRun> x) const {
    if (is_vector()) return with_stored_type(dtype, [&]<class T>(T) { x.store<T>(data); });
#pragma unroll 1
    for (int i = 0; i < count; ++i) store_number(data + i * stride, dtype, x.shift_in(0));
  }

  // Copies every bit to a run of the same dtype.
  ATTNKIT_DEVICE void copy_to(const Run& to) const {
    const int size = size_of(dtype);
    if (is_vector() && to.is_vector()) {
      const std::byte* from = data;
      if (size == 1) element<Words<2>>(to.data) = element<Words<2>>(from);
      if (size == 2) element<Words<4>>(to.data) = element<Words<4>>(from);
      if (size == 4) element<Words<8>>(to.data) = element<Words<8>>(from);
      return;
    }
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
#pragma unroll 1
      for (int byte = 0; byte < size; ++byte) to.data[i * to.stride + byte] = data[i * stride + byte];
    }
  }
};

// A row of `size` elements.
struct Line {
  std::byte* data;
  DType dtype;
  int64_t stride;
  int64_t size;

  ATTNKIT_DEVICE Run run(int64_t first, int64_t most = kRun) const {
    return {data + first * stride, dtype, stride,
            static_cast<int>(smaller(size - first, smaller(most, kRun)))};
  }
};

}  // namespace attnkit::cuda
