#pragma once

#include <bit>

#include "attnkit/lightning_indexer.h"
#include "cpu/schedule/attention.h"

namespace attnkit::detail {

// A checked call. It walks its keys as attention does whose values are those same keys.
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

// Integers in the order of the scores, with 0 for a NaN.
[[gnu::always_inline]] constexpr uint32_t rank_of(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // which makes -0 into 0
  return score != score ? 0 : bits ^ ((bits >> 31) != 0 ? 0xffffffff : 0x80000000);
}

[[gnu::always_inline]] constexpr float score_of_rank(uint32_t rank) {
  return std::bit_cast<float>((rank >> 31) != 0 ? rank ^ 0x80000000 : ~rank);
}

// A key that may be among a token's best. Its exact score lies within `error` of `score`.
struct Candidate {
  float score;
  float error;
  int32_t position;
};

// Phase 0 scores whole tokens of one KV head over one part of a history. Phase 1 merges the parts' lists of
// candidates, which lie as [token][part] from an item's first_state on.
struct IndexerSchedule : Schedule {
  using Schedule::Schedule;
  double cost(int phase, int64_t item) const override { return phase == 0 ? score[item].cost : 0; }

  std::vector<AttentionItem> score;  // costliest first
  std::vector<AttentionItem> merge;  // one token each
  int64_t max_tokens = 0;            // of any item
  int64_t list_capacity = 0;         // in candidates

  // A list's length comes before its candidates.
  int64_t list_bytes() const { return round_up(list_capacity * int64_t{sizeof(Candidate)} + 8, kCacheLine); }
};

IndexerProblem make_problem(const LightningIndexer& op, Memory memory = Memory::kHost);
std::shared_ptr<IndexerSchedule> make_schedule(const IndexerProblem& problem, const Platform& platform);

}  // namespace attnkit::detail
