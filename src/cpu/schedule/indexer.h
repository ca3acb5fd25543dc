#pragma once

#include "cpu/schedule/attention.h"
#include "ops/indexer/lightning_indexer.h"

namespace attnkit::cpu {

// A key that may be among a token's best. Its exact score lies within `error` of `score`.
struct Candidate {
  float score;
  float error;
  int32_t position;
};

// Phase 0 scores whole tokens of one KV head over one KV split. Phase 1 merges the splits' lists of
// candidates, which lie as [token][split] from an item's first_state on.
struct IndexerSchedule : Schedule {
  using Schedule::Schedule;
  double cost(int phase, int64_t item) const override { return phase == 0 ? score[item].cost : 0; }

  std::vector<AttentionItem> score;  // costliest first
  std::vector<AttentionItem> merge;  // one token each
  int64_t max_tokens = 0;            // of any item
  int64_t list_capacity = 0;         // in candidates

  // A list is stored as its length and then its candidates.
  int64_t list_bytes() const { return round_up(list_capacity * int64_t{sizeof(Candidate)} + 8, kCacheLine); }
};

std::shared_ptr<IndexerSchedule> make_schedule(const detail::IndexerProblem& problem,
                                               const Platform& platform);

}  // namespace attnkit::cpu
