#pragma once

// The checks that every operator on a paged cache shares.

#include "ops/common/checker.h"
#include "ops/common/views.h"

namespace attnkit::detail {

// The arguments that belong to the keys, or to the values.
struct CacheNames {
  std::string_view rows, cache, scale, zero, channels;
};
inline constexpr CacheNames kKeyNames{"key", "key_cache", "key_scale", "key_zero", "D"};
inline constexpr CacheNames kValueNames{"value", "value_cache", "value_scale", "value_zero", "Dv"};

// [P, S, Hkv, D] or [P, S, Hkv, D / c, c].
Cache check_cache(Checker& checker, const CacheNames& names, const Tensor& cache, DTypes dtypes);

// The value cache must be paged as the key cache is.
void check_same_pages(const Checker& checker, const Cache& keys, const Cache& values);

// Fills in the cache's scale and zero point; either may be null. `heads` is the head axis of per-channel
// ones.
void check_quantization(Checker& checker, const CacheNames& names, Cache& cache, const Tensor* scale,
                        const Tensor* zero, Axis heads);

template <class T>
const Tensor* tensor_or_null(const std::optional<T>& tensor) {
  return tensor ? &*tensor : nullptr;
}

}  // namespace attnkit::detail
