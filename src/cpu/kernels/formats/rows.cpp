#include "cpu/kernels/formats/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {

void load_row(const std::byte* source, DType dtype, int64_t stride, int count, float* target) {
  switch (dtype) {
    case DType::kFloat32: return load_row<DType::kFloat32>(source, stride, count, target);
    case DType::kFloat16: return load_row<DType::kFloat16>(source, stride, count, target);
    case DType::kBFloat16: return load_row<DType::kBFloat16>(source, stride, count, target);
    case DType::kBool:
    case DType::kInt8: return load_row<DType::kInt8>(source, stride, count, target);
    case DType::kInt32: return load_row<DType::kInt32>(source, stride, count, target);
    case DType::kInt64: return load_row<DType::kInt64>(source, stride, count, target);
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kUInt8: break;
  }
  __builtin_trap();  // only caches have those dtypes, and their codecs read them
}

void store_row(const float* source, int count, std::byte* target, DType dtype, int64_t stride) {
  switch (dtype) {
    case DType::kFloat32: return store_row<DType::kFloat32>(source, count, target, stride);
    case DType::kFloat16: return store_row<DType::kFloat16>(source, count, target, stride);
    case DType::kBFloat16: return store_row<DType::kBFloat16>(source, count, target, stride);
    case DType::kInt8: return store_row<DType::kInt8>(source, count, target, stride);
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kUInt8:
    case DType::kBool: break;
  }
  __builtin_trap();  // no operator stores floats in those dtypes, except through a codec
}

void copy_strided(const std::byte* source, int64_t source_stride, std::byte* target, int64_t target_stride,
                  int size, int count) {
  switch (size) {
    case 1: return copy_each<1>(source, source_stride, target, target_stride, count);
    case 2: return copy_each<2>(source, source_stride, target, target_stride, count);
    default: return copy_each<4>(source, source_stride, target, target_stride, count);
  }
}

float largest_magnitude(const float* row, int channels) {
  Vec top{};
  for (int c = 0; c < channels; c += kLanes) top = max_magnitude(abs(load(row + c)), top);
  return reduce_max_magnitude(top);
}

bool all_finite(const float* values, int64_t count) {
  Bits nan_bits{};
  for (int64_t i = 0; i < count; i += kLanes) nan_bits |= as<Bits>(load(values + i) * 0.0F);
  return !any_greater(as<Vec>(nan_bits & 0x40000000), Vec{});
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
