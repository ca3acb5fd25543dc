#pragma once

#include "attnkit/paged_attention.h"

namespace attnkit {

// For each query token and KV head, the top_k visible positions by score: the sum, over the query heads of
// the group, of weight * relu(q . k). Arguments that PagedAttention has too mean the same.
struct LightningIndexer {
  Tensor query = {};  // [T, Hq, D], float
  Tensor key_cache = {};
  Tensor weights = {};  // [T, Hq]
  Tensor block_tables = {};
  Tensor context_lens = {};
  std::optional<Tensor> query_lens = {};
  int64_t top_k = 2048;
  bool causal = true;
  std::optional<Tensor> key_scale = {};

  // [T, Hkv, top_k], int32: by descending score, the lower position first among equals, NaN last, then -1.
  MutableTensor indices = {};
  std::optional<MutableTensor> scores = {};  // the same shape, fp32; -inf beside a -1

  std::optional<int64_t> max_context_len = {};
};

ATTNKIT_API void check(const LightningIndexer& op);
ATTNKIT_API Plan plan(const LightningIndexer& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const LightningIndexer& op, const Plan& plan, std::span<std::byte> workspace);

// Checks, plans and runs in one call.
ATTNKIT_API void lightning_indexer(const LightningIndexer& op, const Platform& platform = Platform::host());

}  // namespace attnkit
