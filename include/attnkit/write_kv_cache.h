#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "attnkit/error.h"
#include "attnkit/plan.h"
#include "attnkit/platform.h"
#include "attnkit/tensor.h"

namespace attnkit {

// A paged cache to write to. Float rows go to an int8 cache as clamp(round_half_even(x / scale + zero));
// rows of the cache's own dtype are copied.
struct CacheTarget {
  MutableTensor pages = {};                       // [P, S, Hkv, D], or [P, S, Hkv, D / c, c]
  std::optional<Tensor> channel_scale = {};       // broadcasts to [Hkv, D]
  std::optional<Tensor> zero = {};                // broadcasts to [Hkv, D]; needs channel_scale
  std::optional<MutableTensor> token_scale = {};  // [P, S, Hkv, 1]; gets each row's largest magnitude / 127
};

// Stores token t's key and value at slots[t] = page * S + offset. A negative slot is skipped, and of
// equal slots the last wins.
struct WriteKvCache {
  Tensor key = {};                   // [T, Hkv, D]
  std::optional<Tensor> value = {};  // [T, Hkv, Dv]
  CacheTarget key_cache = {};
  std::optional<CacheTarget> value_cache = {};
  Tensor slots = {};  // [T]
};

ATTNKIT_API void check(const WriteKvCache& op);
ATTNKIT_API Plan plan(const WriteKvCache& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const WriteKvCache& op, const Plan& plan, std::span<std::byte> workspace);

// Checks, plans and runs in one call.
ATTNKIT_API void write_kv_cache(const WriteKvCache& op, const Platform& platform = Platform::host());

}  // namespace attnkit
