#pragma once

// Moves rows of any dtype and stride to and from dense floats.

#include <algorithm>

#include "cpu/kernels/base.h"
#include "ops/common/checker.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Returns body(the dtype as a Constant), for a dtype that the checks have limited to the three float ones.
template <class Body>
[[gnu::always_inline]] inline decltype(auto) with_float_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32: return body(Constant<DType::kFloat32>{});
    case DType::kFloat16: return body(Constant<DType::kFloat16>{});
    case DType::kBFloat16: return body(Constant<DType::kBFloat16>{});
    case DType::kInt8:
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kUInt8:
    case DType::kBool: break;
  }
  __builtin_trap();
}

// The same for a mask's dtype, which may also be bool.
template <class Body>
[[gnu::always_inline]] inline decltype(auto) with_mask_type(DType dtype, Body body) {
  return dtype == DType::kBool ? body(Constant<DType::kInt8>{}) : with_float_type(dtype, body);
}

// Loads kLanes dense elements.
template <DType Type>
inline Vec load_as_float(const std::byte* source) {
  if constexpr (Type == DType::kFloat32) {
    return load(source);
  } else if constexpr (Type == DType::kFloat16) {
    return load_f16(source);
  } else if constexpr (Type == DType::kBFloat16) {
    return as<Vec>(load_u16(source) << 16);
  } else if constexpr (Type == DType::kInt8) {
    return to_float(load_i8(source));
  } else if constexpr (Type == DType::kInt32) {
    return to_float(load<Ints>(source));
  } else {
    static_assert(Type == DType::kInt64);
    Vec values{};
    for (int lane = 0; lane < kLanes; ++lane)
      values[lane] = static_cast<float>(load<int64_t>(source + 8 * lane));
    return values;
  }
}

// Stores two vectors, at two places that may be apart. It rounds half to even; int8 saturates, and takes NaN
// as 0.
template <DType Type>
inline void store_from_float(VecPair values, std::byte* first, std::byte* second) {
  const auto store_each = [&](auto store_one) {
    store_one(first, values.first);
    store_one(second, values.second);
  };
  if constexpr (Type == DType::kFloat32) store_each(store<Vec>);
  if constexpr (Type == DType::kFloat16) store_each(store_f16);
  if constexpr (Type == DType::kBFloat16) store_halves(first, second, pack_bf16(values.first, values.second));
  static_assert(Type == DType::kFloat32 || Type == DType::kFloat16 || Type == DType::kBFloat16 ||
                Type == DType::kInt8);
  if constexpr (Type == DType::kInt8) {
    store_each([](std::byte* target, Vec x) {
      const Vec clamped = min(splat(127), max(splat(-128), x));
      store_i8(target, round_to_ints(clamped <= 127 ? clamped : Vec{}));
    });
  }
}

// Room for any head, and for a vector that runs over its end.
struct alignas(kCacheLine) FloatRow {
  float values[detail::kMaxHeadSize + kBlock];
};

template <int Size>
void copy_each(const std::byte* source, int64_t source_stride, std::byte* target, int64_t target_stride,
               int count) {
  for (int i = 0; i < count; ++i) {
    __builtin_memcpy(target + i * target_stride, source + i * source_stride, Size);
  }
}

// Loads `count` elements that lie `stride` bytes apart, and pads `target` with zeros to a whole number of
// vectors.
void load_row(const std::byte* source, DType dtype, int64_t stride, int count, float* target);

template <DType Type>
[[gnu::always_inline]] inline void load_row(const std::byte* source, int64_t stride, int count,
                                            float* target) {
  constexpr int kSize = size_of(Type);
  if (stride == kSize && count >= kLanes) {
    // The last vector overlaps the one before it.
    if (count % kLanes != 0) store(target + count / kLanes * kLanes, Vec{});
    for (int done = 0; done + kLanes < count; done += kLanes) {
      store(target + done, load_as_float<Type>(source + done * kSize));
    }
    return store(target + count - kLanes, load_as_float<Type>(source + (count - kLanes) * kSize));
  }
  for (int done = 0; done < count; done += kLanes) {
    std::byte dense[kLanes * kSize] = {};
    copy_each<kSize>(source + done * stride, stride, dense, kSize, std::min(+kLanes, count - done));
    store(target + done, load_as_float<Type>(dense));
  }
}

void store_row(const float* source, int count, std::byte* target, DType dtype, int64_t stride);

// Copies elements of `size` bytes unchanged.
void copy_strided(const std::byte* source, int64_t source_stride, std::byte* target, int64_t target_stride,
                  int size, int count);

// Copies a short run, where calling memcpy would take longer than the copy.
[[gnu::always_inline]] inline void copy_bytes(const std::byte* source, std::byte* target, int64_t bytes) {
  for (; bytes >= kVectorBytes; bytes -= kVectorBytes, source += kVectorBytes, target += kVectorBytes) {
    store(target, load(source));
  }
  unroll<kLevels + 2>([&](auto step) __attribute__((always_inline)) {
    constexpr int kBytes = kVectorBytes / 2 >> step;
    if ((bytes & kBytes) == 0) return;
    __builtin_memcpy(target, source, kBytes);
    source += kBytes;
    target += kBytes;
  });
}

template <DType Type>
[[gnu::always_inline]] inline void store_row(const float* source, int count, std::byte* target,
                                             int64_t stride) {
  constexpr int kSize = size_of(Type);
  int done = 0;
  for (; stride == kSize && done + kBlock <= count; done += kBlock) {
    std::byte* block = target + done * stride;
    store_from_float<Type>({load(source + done), load(source + done + kLanes)}, block,
                           block + kLanes * stride);
  }
  if (stride == kSize && done < count && count >= kLanes) {
    // The last two vectors may overlap each other, and the ones before them.
    const int last = count - kLanes;
    done = std::min(done, last);
    return store_from_float<Type>({load(source + done), load(source + last)}, target + done * stride,
                                  target + last * stride);
  }
  for (; done < count; done += kLanes) {
    std::byte dense[kLanes * kSize];
    store_from_float<Type>({load(source + done), load(source + done)}, dense, dense);
    if (stride == kSize) {
      copy_bytes(dense, target + done * stride, std::min(+kLanes, count - done) * stride);
    } else {
      copy_each<kSize>(dense, kSize, target + done * stride, stride, std::min(+kLanes, count - done));
    }
  }
}

inline void copy_elements(const std::byte* source, int64_t source_stride, std::byte* target,
                          int64_t target_stride, int size, int count) {
  if (source_stride == size && target_stride == size) {
    copy_bytes(source, target, int64_t{count} * size);
  } else {
    copy_strided(source, source_stride, target, target_stride, size, count);
  }
}

// Returns one head of a per-channel parameter as floats: in place where it can be, and otherwise in `buffer`.
inline const float* channel_values(const View& parameter, int64_t head, int channels, FloatRow& buffer) {
  if (parameter.dtype == DType::kFloat32 && parameter.strides[1] == 4 && channels % kLanes == 0) {
    return reinterpret_cast<const float*>(parameter.at(head));
  }
  load_row(parameter.at(head), parameter.dtype, parameter.strides[1], channels, buffer.values);
  return buffer.values;
}

// Returns NaN if the row holds one.
float largest_magnitude(const float* row, int channels);

bool all_finite(const float* values, int64_t count);

}  // namespace attnkit::cpu::ATTNKIT_ISA
