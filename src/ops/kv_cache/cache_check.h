#pragma once

// The checks that every operator on a paged cache shares.

#include "ops/common/checker.h"
#include "ops/kv_cache/cache.h"

namespace attnkit::detail {

// The dtypes that a cache's tensor may have.
inline constexpr DTypes kCacheTypes = [] {
  DTypes dtypes;
  for (const Encoding encoding : kEncodings) dtypes.add(traits_of(encoding).storage);
  return dtypes;
}();

// Whether a cache of this dtype is quantised.
constexpr bool holds_codes(DType dtype) {
  return traits_of(encoding_of(dtype).value_or(Encoding::kFloat32)).quantized;
}

// Whether it is a 16-bit float cache for fp32 rows or queries.
constexpr bool narrows(DType activations, DType cache) {
  return activations == DType::kFloat32 && (cache == DType::kFloat16 || cache == DType::kBFloat16);
}

// What the errors call the arguments that belong to the keys, or to the values.
struct CacheNames {
  std::string_view rows, cache, scale, zero, channels;
};
inline constexpr CacheNames kKeyNames{"key", "key_cache", "key_scale", "key_zero", "D"};
inline constexpr CacheNames kValueNames{"value", "value_cache", "value_scale", "value_zero", "Dv"};

// Admits a cache of shape [P, S, Hkv, D] or [P, S, Hkv, D / c, c], as yet without scales. With 4-bit codes
// the last axis counts bytes.
Cache check_cache(Checker& checker, const CacheNames& names, const Tensor& cache);

// The value cache must be paged as the key cache is.
void check_same_pages(const Checker& checker, const Cache& keys, const Cache& values);

// Gives the cache its scale and zero point, either of which may be null, and so completes its format. `heads`
// is the head axis of per-channel ones.
void check_quantization(Checker& checker, const CacheNames& names, Cache& cache, const Tensor* scale,
                        const Tensor* zero, Axis heads);

template <class T>
const Tensor* tensor_or_null(const std::optional<T>& tensor) {
  return tensor ? &*tensor : nullptr;
}

}  // namespace attnkit::detail
