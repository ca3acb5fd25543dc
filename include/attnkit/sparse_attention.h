#pragma once

#include "attnkit/paged_attention.h"

namespace attnkit {

// Each query token attends to exactly the positions of its KV sequence that `indices` lists. The other
// arguments are PagedAttention's.
struct SparseAttention {
  Tensor query = {};  // [T, Hq, D], float
  Tensor key_cache = {};
  Tensor value_cache = {};
  Tensor indices = {};  // [T, Hkv, K]; -1 is ignored, and a repeated position counts twice
  Tensor block_tables = {};
  Tensor context_lens = {};
  std::optional<Tensor> query_lens = {};
  std::optional<double> scale = {};

  std::optional<Tensor> key_scale = {};
  std::optional<Tensor> key_zero = {};
  std::optional<Tensor> value_scale = {};
  std::optional<Tensor> value_zero = {};

  MutableTensor out = {};                 // [T, Hq, Dv], the query's dtype
  std::optional<MutableTensor> lse = {};  // [T, Hq], fp32
};

ATTNKIT_API void check(const SparseAttention& op);
// It serves any indices of the same shape.
ATTNKIT_API Plan plan(const SparseAttention& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const SparseAttention& op, const Plan& plan, std::span<std::byte> workspace);

// Checks, plans and runs in one call.
ATTNKIT_API void sparse_attention(const SparseAttention& op, const Platform& platform = Platform::host());

}  // namespace attnkit
