#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "attnkit/error.h"
#include "attnkit/plan.h"
#include "attnkit/platform.h"
#include "attnkit/tensor.h"

namespace attnkit {

// Attention over pairs: pair (n, m) attends over the pivots k, with the key key1[n, k] + key2[k, m] and the
// value value1[n, k] + value2[k, m]. docs/training.md gives the formula.
struct FloydAttention {
  Tensor query = {};   // [B, H, N, M, D]
  Tensor key1 = {};    // [B, H, N, K, D]
  Tensor value1 = {};  // [B, H, N, K, D]
  Tensor key2 = {};    // [B, H, K, M, D]
  Tensor value2 = {};  // [B, H, K, M, D]

  std::optional<Tensor> mask = {};   // broadcasts to [B, H, N, M, K]; true attends, a float is added
  std::optional<double> scale = {};  // 1 / sqrt(2 D) by default
  std::optional<double> softcap = {};
  // With it, a boolean mask is true for the pivots to exclude, and this replaces their scores.
  std::optional<double> excluded_score = {};

  double dropout = 0;  // the chance that a weight is dropped
  // [], int64: with the shapes, decides which ones are. A tensor, so that a replayed CUDA graph can have a
  // new one.
  std::optional<Tensor> seed = {};

  MutableTensor out = {};  // [B, H, N, M, D], in the query's dtype or fp32
  // [B, H, N, M], fp32: each pair's largest score, and its sum of exp(score - largest).
  std::optional<MutableTensor> softmax_max = {};
  std::optional<MutableTensor> softmax_sum = {};
};

// The gradients of a loss, each with the shape and dtype of what it is the gradient of.
struct FloydAttentionGrad {
  FloydAttention forward = {};  // the call after it has run with both statistics; it is only read
  Tensor grad_out = {};

  MutableTensor grad_query = {};
  MutableTensor grad_key1 = {};
  MutableTensor grad_value1 = {};
  MutableTensor grad_key2 = {};
  MutableTensor grad_value2 = {};
  std::optional<MutableTensor> grad_mask = {};  // for a float mask; it is always fp32
};

ATTNKIT_API void check(const FloydAttention& op);
ATTNKIT_API Plan plan(const FloydAttention& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const FloydAttention& op, const Plan& plan, std::span<std::byte> workspace);
ATTNKIT_API void floyd_attention(const FloydAttention& op, const Platform& platform = Platform::host());

ATTNKIT_API void check(const FloydAttentionGrad& op);
ATTNKIT_API Plan plan(const FloydAttentionGrad& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const FloydAttentionGrad& op, const Plan& plan, std::span<std::byte> workspace);
ATTNKIT_API void floyd_attention_grad(const FloydAttentionGrad& op,
                                      const Platform& platform = Platform::host());

}  // namespace attnkit
