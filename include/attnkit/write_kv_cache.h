#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "attnkit/error.h"
#include "attnkit/plan.h"
#include "attnkit/platform.h"
#include "attnkit/tensor.h"

namespace attnkit {

// A paged cache to write to. Float rows go to a quantised cache as the code nearest to x / scale + zero; rows
// of the cache's own dtype are copied. docs/formats.md says how a write chooses the scales that it stores.
struct CacheTarget {
  MutableTensor pages = {};                  // [P, S, Hkv, D], or [P, S, Hkv, D / c, c]
  std::optional<Tensor> channel_scale = {};  // broadcasts to [Hkv, D]
  std::optional<Tensor> zero = {};           // broadcasts to [Hkv, D]; needs channel_scale
  // The scales that the write chooses: [P, S, Hkv, 1] for each row, or [P, 1, Hkv, 2, D] for each page and
  // channel, with their zero points.
  std::optional<MutableTensor> token_scale = {};
  std::optional<MutableTensor> token_zero = {};  // [P, S, Hkv, 1]; gets each row's zero point
};

// Stores token t's key and value at slots[t] = page * S + offset. A negative slot is skipped, and of
// equal slots the last wins.
struct WriteKvCache {
  Tensor key = {};                   // [T, Hkv, D]
  std::optional<Tensor> value = {};  // [T, Hkv, Dv]
  CacheTarget key_cache = {};
  std::optional<CacheTarget> value_cache = {};
  Tensor slots = {};  // [T]

  // For keys with scales for each page: what rounding took from the codes of unfinished pages, in 256ths.
  std::optional<MutableTensor> key_residuals = {};  // [N, S, Hkv, D], int8
  std::optional<Tensor> residual_pages = {};        // [P]: which of the N each page has, or -1
};

ATTNKIT_API void check(const WriteKvCache& op);
ATTNKIT_API Plan plan(const WriteKvCache& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const WriteKvCache& op, const Plan& plan, std::span<std::byte> workspace);

// Checks, plans and runs in one call.
ATTNKIT_API void write_kv_cache(const WriteKvCache& op, const Platform& platform = Platform::host());

}  // namespace attnkit
