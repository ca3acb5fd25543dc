#pragma once

#include <string_view>

#include "attnkit/floyd_attention.h"
#include "ops/common/score_rule.h"

namespace attnkit::detail {

// The query, the keys and the values, or their gradients. All are [batch, head, slice, row, channel]: the
// query's slices and the first pair's are n, and the second pair's are m.
struct FloydOperands {
  View query;
  View key1;
  View value1;
  View key2;
  View value2;
};

struct FloydProblem {
  static constexpr std::string_view name() { return "floyd_attention"; }

  int64_t batch = 0;
  int64_t heads = 0;
  int64_t n = 0;
  int64_t m = 0;
  int64_t pivots = 0;
  int channels = 0;

  FloydOperands inputs = {};
  ScoreRule rule = {};  // its keys are the pivots, and its mask's rows are [batch, head, n, m]
  View out = {};
  View softmax_max = {};  // [batch, head, n, m]
  View softmax_sum = {};

  template <class Visit>
  void for_each_plan_key(Memory /*memory*/, Visit visit) const {
    visit(static_cast<int64_t>(inputs.query.dtype));
    for (const int64_t size : {batch, heads, n, m, pivots, int64_t{channels}}) visit(size);
  }
};

struct FloydGradProblem : FloydProblem {
  static constexpr std::string_view name() { return "floyd_attention_grad"; }

  View grad_out;
  FloydOperands gradients;
  MaskGradient grad_mask;

  template <class Visit>
  void for_each_plan_key(Memory memory, Visit visit) const {
    FloydProblem::for_each_plan_key(memory, visit);
    for (const int64_t size : grad_mask.sizes) visit(size);
  }
};

FloydProblem make_problem(const FloydAttention& op, Memory memory = Memory::kHost);
FloydGradProblem make_problem(const FloydAttentionGrad& op, Memory memory = Memory::kHost);

}  // namespace attnkit::detail
