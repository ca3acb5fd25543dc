#pragma once

#include "attnkit/write_kv_cache.h"

namespace attnkit {

// Stores a shortened KV sequence for each (sequence, head), in consecutive slots, for paged attention with
// a KV sequence per head. Without `merge_starts` a head keeps its last `windows` tokens. With it, a head
// keeps all its tokens, except that `windows` of them from `merge_starts` on become one, their mean.
struct CompressKvCache {
  Tensor key = {};                   // [T, Hkv, D], the sequences packed in order
  std::optional<Tensor> value = {};  // [T, Hkv, Dv]
  CacheTarget key_cache = {};        // its head axis is Hkv, or 1 for pages that hold one head each
  std::optional<CacheTarget> value_cache = {};
  Tensor first_slots = {};                  // [B, Hkv]; negative skips the head
  Tensor sequence_lens = {};                // [B], sum T
  Tensor windows = {};                      // [B, Hkv]
  std::optional<Tensor> merge_starts = {};  // [B, Hkv]; -1 merges nothing

  std::optional<MutableTensor> context_lens = {};  // [B, Hkv], int32: gets the tokens stored
};

ATTNKIT_API void check(const CompressKvCache& op);
ATTNKIT_API Plan plan(const CompressKvCache& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const CompressKvCache& op, const Plan& plan, std::span<std::byte> workspace);

// Checks, plans and runs in one call.
ATTNKIT_API void compress_kv_cache(const CompressKvCache& op, const Platform& platform = Platform::host());

}  // namespace attnkit
