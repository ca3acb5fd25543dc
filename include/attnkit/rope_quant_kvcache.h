#pragma once

#include "attnkit/write_kv_cache.h"

namespace attnkit {

// Rotates the first R channels of the query and the key as x * cos + rotate(x) * sin, and does `write`
// with the rotated key, in one pass over the tokens.
struct RopeQuantKvCache {
  Tensor query = {};  // [T, Hq, D]
  WriteKvCache write = {};
  Tensor cos = {};           // [T, R], R even and at most D
  Tensor sin = {};           // [T, R]
  bool interleaved = false;  // pairs neighbouring channels, not d with d + R / 2

  // Shaped and typed as the query and the key. Each may be the very view that it is computed from.
  MutableTensor query_out = {};
  MutableTensor key_out = {};
};

ATTNKIT_API void check(const RopeQuantKvCache& op);
ATTNKIT_API Plan plan(const RopeQuantKvCache& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const RopeQuantKvCache& op, const Plan& plan, std::span<std::byte> workspace);

// Checks, plans and runs in one call.
ATTNKIT_API void rope_quant_kvcache(const RopeQuantKvCache& op, const Platform& platform = Platform::host());

}  // namespace attnkit
