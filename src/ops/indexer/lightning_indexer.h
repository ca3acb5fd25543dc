#pragma once

#include <bit>

#include "attnkit/lightning_indexer.h"
#include "ops/attention/problem.h"

namespace attnkit::detail {

// The indexer walks its keys as attention would if those keys were the values too.
struct IndexerProblem : AttentionProblem {
  View weights;  // [token, head]
  int64_t top_k = 0;
  View best_positions;  // [token, KV head, rank]
  View best_scores;

  template <class Visit>
  void for_each_plan_key(Memory memory, Visit visit) const {
    visit(top_k);
    AttentionProblem::for_each_plan_key(memory, visit);
  }
};

// Maps scores to integers in the same order. A NaN becomes 0, and so ranks last.
[[gnu::always_inline]] constexpr uint32_t rank_of(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // the addition makes -0 into 0
  return score != score ? 0 : bits ^ ((bits >> 31) != 0 ? 0xffffffff : 0x80000000);
}

[[gnu::always_inline]] constexpr float score_of_rank(uint32_t rank) {
  return std::bit_cast<float>((rank >> 31) != 0 ? rank ^ 0x80000000 : ~rank);
}

IndexerProblem make_problem(const LightningIndexer& op, Memory memory = Memory::kHost);

}  // namespace attnkit::detail
