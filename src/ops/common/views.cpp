#include "ops/common/views.h"

#include <bit>
#include <cstring>

namespace attnkit::detail {
namespace {

template <class T>
T read(const std::byte* element) {
  T value;
  std::memcpy(&value, element, sizeof value);
  return value;
}

float half_to_float(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t exponent_bias = magnitude >= 0x7c00 ? 224 : 112;
  const float value = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F
                                        : std::bit_cast<float>((magnitude << 13) + (exponent_bias << 23));
  return (bits & 0x8000) != 0 ? -value : value;
}

}  // namespace

float View::number(int64_t i, int64_t j, int64_t k) const {
  const std::byte* element = at(i, j, k);
  switch (dtype) {
    case DType::kFloat32: return read<float>(element);
    case DType::kFloat16: return half_to_float(read<uint16_t>(element));
    case DType::kBFloat16: return std::bit_cast<float>(uint32_t{read<uint16_t>(element)} << 16);
    case DType::kBool:
    case DType::kInt8: return read<int8_t>(element);
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kUInt8: __builtin_trap();  // only caches have these dtypes, and only codecs read those
    case DType::kInt32:
    case DType::kInt64: break;
  }
  return static_cast<float>(integer(i, j, k));
}

}  // namespace attnkit::detail
