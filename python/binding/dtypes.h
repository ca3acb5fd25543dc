#pragma once

// How NumPy and DLPack spell each DType.

#include <nanobind/ndarray.h>

#include <optional>

#include "attnkit/tensor.h"

namespace attnkit::python {

struct Spelling {
  char numpy;  // dtype.char
  nanobind::dlpack::dtype_code dlpack;
};

constexpr Spelling spelling_of(DType dtype) {
  using Code = nanobind::dlpack::dtype_code;
  switch (dtype) {
    case DType::kFloat32: return {'f', Code::Float};
    case DType::kFloat16: return {'e', Code::Float};
    case DType::kBFloat16: return {'E', Code::Bfloat};  // from the package ml_dtypes
    case DType::kInt8: return {'b', Code::Int};
    case DType::kInt32: return {'i', Code::Int};
    case DType::kInt64: return {'q', Code::Int};
    case DType::kBool: return {'?', Code::Bool};
    // These two are from ml_dtypes too. Older versions of nanobind have no names for their codes.
    case DType::kFloat8E4M3: return {'4', static_cast<Code>(10)};
    case DType::kFloat8E5M2: return {'5', static_cast<Code>(12)};
    case DType::kUInt8: return {'B', Code::UInt};
  }
  return {};
}

// `size_of` gives 0 for a number past the last DType.
constexpr std::optional<DType> find_dtype(auto matches) {
  for (int number = 0; size_of(static_cast<DType>(number)) != 0; ++number) {
    if (const auto dtype = static_cast<DType>(number); matches(dtype)) return dtype;
  }
  return std::nullopt;
}

constexpr std::optional<DType> from_numpy(char letter) {
  if (letter == 'l') letter = sizeof(long) == 8 ? 'q' : 'i';
  return find_dtype([&](DType dtype) { return spelling_of(dtype).numpy == letter; });
}

constexpr std::optional<DType> from_dlpack(nanobind::dlpack::dtype given) {
  return find_dtype([&](DType dtype) {
    return given.code == static_cast<uint8_t>(spelling_of(dtype).dlpack) &&
           given.bits == 8 * size_of(dtype) && given.lanes == 1;
  });
}

}  // namespace attnkit::python
