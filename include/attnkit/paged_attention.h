#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "attnkit/error.h"
#include "attnkit/plan.h"
#include "attnkit/platform.h"
#include "attnkit/tensor.h"

namespace attnkit {

// Attention of T packed query tokens, from B sequences, over KV sequences kept in P pages of S slots.
// A *KV sequence* is the keys and values of one sequence's tokens so far. docs/operators.md gives the formula
// and each argument's meaning.
struct PagedAttention {
  Tensor query = {};         // [T, Hq, D]
  Tensor key_cache = {};     // [P, S, Hkv, D], or [P, S, Hkv, D / c, c]
  Tensor value_cache = {};   // [P, S, Hkv, Dv], or [P, S, Hkv, Dv / c, c]
  Tensor block_tables = {};  // [B, W], or [B, Hkv, W] for a KV sequence per head
  Tensor context_lens = {};  // [B], or [B, Hkv]; counts the new tokens

  std::optional<Tensor> query_lens = {};       // [B], sum T; 1 each by default
  std::optional<Tensor> query_positions = {};  // [T]; the end of each KV sequence by default

  std::optional<double> scale = {};  // 1 / sqrt(D) by default
  bool causal = true;
  std::optional<int64_t> window = {};
  std::optional<double> softcap = {};
  std::optional<Tensor> mask = {};            // broadcasts to [T, Hq, longest length or more]
  std::optional<Tensor> alibi_slopes = {};    // [Hq] or [B, Hq]
  std::optional<Tensor> sinks = {};           // [Hq]
  std::optional<Tensor> sequence_scale = {};  // [B]
  std::optional<Tensor> slot_bias = {};       // [P, S]

  // For a quantised cache: broadcasts to [Hkv, D], or is [P, S, Hkv, 1]. A scale may also be
  // [P, 1, Hkv, 2, D], and then holds each page's scales and zero points.
  std::optional<Tensor> key_scale = {};
  std::optional<Tensor> key_zero = {};
  std::optional<Tensor> value_scale = {};
  std::optional<Tensor> value_zero = {};

  // For an int8 query, with which both GEMMs run on integers.
  std::optional<Tensor> query_scale = {};        // broadcasts to [T, Hq]
  std::optional<Tensor> probability_scale = {};  // [Hq]; without it, chosen tile by tile

  MutableTensor out = {};                 // [T, Hq, Dv]: the query's dtype, or any float for int8
  std::optional<MutableTensor> lse = {};  // [T, Hq], fp32

  // Without `causal`, a query sees at most this many keys past its own position.
  std::optional<int64_t> lookahead = {};
  // A promise that no context length exceeds this. On a GPU the workspace then follows it, and not the width
  // of the tables.
  std::optional<int64_t> max_context_len = {};
  // Sequences whose tables start with the same pages read them once. Bits may then depend on the batch.
  bool share_prefixes = false;
};

ATTNKIT_API void check(const PagedAttention& op);
ATTNKIT_API Plan plan(const PagedAttention& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const PagedAttention& op, const Plan& plan, std::span<std::byte> workspace);

// Checks, plans and runs in one call, in a workspace that the calling thread keeps.
ATTNKIT_API void paged_attention(const PagedAttention& op, const Platform& platform = Platform::host());

}  // namespace attnkit
