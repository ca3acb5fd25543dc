#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "attnkit/export.h"

namespace attnkit {

enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt32,
  kInt64,
  kBool,
  kFloat8E4M3,  // PyTorch's float8_e4m3fn, which has no infinity
  kFloat8E5M2,
  kUInt8,  // in a cache, two 4-bit codes
};

ATTNKIT_API std::string_view name_of(DType dtype);

// Bytes per element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kUInt8:
    case DType::kBool: return 1;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kInt64: return 8;
  }
  return 0;
}

// One number per axis: a shape, or strides.
class ATTNKIT_API Dims {
 public:
  static constexpr int kMaxRank = 6;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }
  bool operator==(const Dims&) const = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

// A read-only view of memory that the caller owns. Strides count elements, and may be zero or negative.
struct ATTNKIT_API Tensor {
  Tensor() = default;
  // Dense and row-major.
  Tensor(const void* data, DType dtype, const Dims& shape);
  Tensor(const void* data, DType dtype, const Dims& shape, const Dims& strides)
      : data(data), dtype(dtype), shape(shape), strides(strides) {}

  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;
};

// A view that an operator may write through.
struct MutableTensor : Tensor {
  MutableTensor() = default;
  MutableTensor(void* data, DType dtype, const Dims& shape) : Tensor(data, dtype, shape) {}
  MutableTensor(void* data, DType dtype, const Dims& shape, const Dims& strides)
      : Tensor(data, dtype, shape, strides) {}
};

}  // namespace attnkit
