#include "attnkit/tensor.h"

#include <algorithm>
#include <string>

#include "attnkit/error.h"

namespace attnkit {

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return "float32";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kInt8: return "int8";
    case DType::kInt32: return "int32";
    case DType::kInt64: return "int64";
    case DType::kBool: return "bool";
    case DType::kFloat8E4M3: return "float8_e4m3fn";
    case DType::kFloat8E5M2: return "float8_e5m2";
    case DType::kUInt8: return "uint8";
  }
  return "unknown";
}

Dims::Dims(std::span<const int64_t> values) {
  if (values.size() > kMaxRank) {
    throw Error("a tensor has " + std::to_string(values.size()) + " axes, but may have at most " +
                std::to_string(kMaxRank));
  }
  std::copy(values.begin(), values.end(), values_.begin());
  rank_ = static_cast<int>(values.size());
}

Tensor::Tensor(const void* data, DType dtype, const Dims& shape) : Tensor(data, dtype, shape, shape) {
  uint64_t stride = 1;  // may wrap: the operators refuse a shape that large
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(shape[axis]);
  }
}

}  // namespace attnkit
