#pragma once

#include "attnkit/attention.h"
#include "cpu/schedule/tiled.h"
#include "ops/attention/paged_attention.h"
#include "ops/common/score_rule.h"

namespace attnkit::detail {

// A checked call. Its views are [batch, head, token, channel or key].
struct AttentionGradProblem {
  static constexpr std::string_view name() { return "attention_grad"; }

  int64_t batch = 0;
  int64_t kv_heads = 0;
  int64_t group = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int channels = 0;
  int value_channels = 0;
  Range band;  // query i sees key j only if j - i lies in this
  ScoreRule rule;

  View query, key, value, mask, sinks;
  View out, softmax_max, softmax_sum;
  View grad_out, grad_lse;
  View grad_query, grad_key, grad_value, grad_sinks;

  template <class Visit>
  void for_each_plan_key(Memory /*memory*/, Visit visit) const {
    visit(static_cast<int64_t>(query.dtype));
    visit(grad_sinks ? 1 : 0);
    for (const int64_t size :
         {batch, kv_heads, group, queries, keys, int64_t{channels}, int64_t{value_channels}}) {
      visit(size);
    }
  }
};

AttentionProblem make_problem(const Attention& op, Memory memory = Memory::kHost);
AttentionGradProblem make_problem(const AttentionGrad& op, Memory memory = Memory::kHost);

// Its n are the queries. After the rounds comes a phase for the sinks' gradient, with an item for each head.
std::shared_ptr<GradientSchedule> make_schedule(const AttentionGradProblem& problem,
                                                const Platform& platform);

}  // namespace attnkit::detail
