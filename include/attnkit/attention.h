#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "attnkit/error.h"
#include "attnkit/plan.h"
#include "attnkit/platform.h"
#include "attnkit/tensor.h"

namespace attnkit {

// Dense attention, with PagedAttention's formula. Query i stands at position Lk - Lq + i.
//
// B sequences of different lengths may be *packed*: one follows another along the tokens, `cu_seqlens_q` and
// `cu_seqlens_k` say where each starts, and every tensor below with the axes [B, L, ...] has [T, ...]
// instead.
struct Attention {
  Tensor query = {};  // [B, Lq, Hq, D]
  Tensor key = {};    // [B, Lk, Hkv, D]
  Tensor value = {};  // [B, Lk, Hkv, Dv]

  std::optional<double> scale = {};  // 1 / sqrt(D) by default
  bool causal = false;
  std::optional<int64_t> window = {};
  std::optional<double> softcap = {};
  std::optional<Tensor> mask = {};   // broadcasts to [B, Hq, Lq, Lk]
  std::optional<Tensor> sinks = {};  // [Hq]

  MutableTensor out = {};  // [B, Lq, Hq, Dv], in the query's dtype or fp32
  // [B, Lq, Hq], fp32. The gradient needs the last two: the largest score, and the sum of exp(score -
  // largest).
  std::optional<MutableTensor> lse = {};
  std::optional<MutableTensor> softmax_max = {};
  std::optional<MutableTensor> softmax_sum = {};

  // [B + 1] each: they rise from 0 to the tokens of the query and of the keys. A mask then counts tokens from
  // the start of their sequence, and has to cover the longest.
  std::optional<Tensor> cu_seqlens_q = {};
  std::optional<Tensor> cu_seqlens_k = {};
  bool top_left = false;                    // query i stands at position i instead
  std::optional<int64_t> lookahead = {};    // a query sees at most this many keys past its own position
  std::optional<Tensor> alibi_slopes = {};  // [Hq] or [B, Hq]
  double dropout = 0;                       // the chance that a weight is dropped
  std::optional<Tensor> seed = {};          // [], int64: with a row's place in the call, decides which are
};

// The gradients of a loss, each in the dtype of what it is the gradient of, or in fp32. Where `forward` has
// only some of the keys that its results came from, they are those keys' share.
struct AttentionGrad {
  Attention forward = {};  // the forward call after it has run; nothing in it is written
  Tensor grad_out = {};    // in the query's dtype
  std::optional<Tensor> grad_lse = {};

  MutableTensor grad_query = {};
  MutableTensor grad_key = {};
  MutableTensor grad_value = {};
  std::optional<MutableTensor> grad_sinks = {};
  std::optional<MutableTensor> grad_mask = {};  // fp32, in the shape of a float mask
};

ATTNKIT_API void check(const Attention& op);
ATTNKIT_API Plan plan(const Attention& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const Attention& op, const Plan& plan, std::span<std::byte> workspace);
ATTNKIT_API void attention(const Attention& op, const Platform& platform = Platform::host());

ATTNKIT_API void check(const AttentionGrad& op);
ATTNKIT_API Plan plan(const AttentionGrad& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const AttentionGrad& op, const Plan& plan, std::span<std::byte> workspace);
ATTNKIT_API void attention_grad(const AttentionGrad& op, const Platform& platform = Platform::host());

}  // namespace attnkit
