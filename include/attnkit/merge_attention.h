#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "attnkit/error.h"
#include "attnkit/plan.h"
#include "attnkit/platform.h"
#include "attnkit/tensor.h"

namespace attnkit {

// Both operators merge two attention results for the same queries over different keys into the result over
// all those keys. A side that saw no key has no effect, whatever its output holds; if neither saw one, the
// output is 0. A result may be the very same view as either input of its kind.

struct MergeAttention {
  Tensor out_a = {};  // [..., D]
  Tensor lse_a = {};  // [...], fp32
  Tensor out_b = {};  // in any float dtype
  Tensor lse_b = {};

  MutableTensor out = {};  // in the dtype of out_a
  MutableTensor lse = {};
};

// Each statistic is fp32, and its last axis holds C copies of one number: the first is read, and all are
// written.
enum class RingLayout : uint8_t {
  kSbh,            // outputs [S, B, N * D], statistics [B, N, S, C]
  kTndTokenMajor,  // outputs [T, N, D], statistics [T, N, C]
  kTndHeadMajor,   // the same shapes, but the statistics are dense and hold [N, its length, C] for each
                   // sequence
};

// The form that keeps the largest score and the sum of exp(score - largest) apart.
struct RingAttentionUpdate {
  Tensor prev_out = {};
  Tensor prev_max = {};
  Tensor prev_sum = {};
  Tensor cur_out = {};  // in any float dtype
  Tensor cur_max = {};
  Tensor cur_sum = {};

  RingLayout layout = RingLayout::kSbh;
  std::optional<Tensor> sequence_starts = {};  // [B + 1], from 0 up to T; read only for kTndHeadMajor

  MutableTensor out = {};  // in the dtype of prev_out
  MutableTensor softmax_max = {};
  MutableTensor softmax_sum = {};
};

ATTNKIT_API void check(const MergeAttention& op);
ATTNKIT_API Plan plan(const MergeAttention& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const MergeAttention& op, const Plan& plan, std::span<std::byte> workspace);
ATTNKIT_API void merge_attention(const MergeAttention& op, const Platform& platform = Platform::host());

ATTNKIT_API void check(const RingAttentionUpdate& op);
ATTNKIT_API Plan plan(const RingAttentionUpdate& op, const Platform& platform = Platform::host());
ATTNKIT_API void run(const RingAttentionUpdate& op, const Plan& plan, std::span<std::byte> workspace);
ATTNKIT_API void ring_attention_update(const RingAttentionUpdate& op,
                                       const Platform& platform = Platform::host());

}  // namespace attnkit
