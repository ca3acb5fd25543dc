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

// A split's list gives the others one *sample* for each this many of its candidates.
inline constexpr int64_t kCandidatesPerSample = 8;

// One token whose keys are split. Its splits' lists of candidates follow one another, as do its parts'.
struct SplitToken {
  AttentionItem item;  // its first_state is its first list
  int64_t parts = 1;   // the items that share its selection
  int64_t first_part = 0;
};

// Phase 0 scores whole tokens of one KV head over one KV split. Where there are splits, the next phase merges
// each token's lists. If those tokens are fewer than the threads, two phases do that in parts:
//
//   rescore   finds from all the splits' samples a bar that top_k keys reach, and sorts those of some splits
//   by
//             their exact scores
//   rank      takes the keys within one range of scores from all the sorted lists, and writes them out
struct IndexerSchedule : Schedule {
  using Schedule::Schedule;
  double cost(int phase, int64_t item) const override { return phase == 0 ? score[item].cost : 0; }

  struct Part {
    int64_t token;  // an index into `split_tokens`
    int64_t index;
  };

  std::vector<AttentionItem> score;  // costliest first
  std::vector<SplitToken> split_tokens;
  std::vector<Part> parts;     // none if each token's lists are merged by one item
  int64_t max_tokens = 0;      // of any item
  int64_t list_capacity = 0;   // in candidates
  int64_t split_capacity = 0;  // the same for a split's list
  int64_t splits = 0;          // of all the tokens
  int64_t samples = 0;         // of each split

  // A list is stored as its length and then its candidates.
  static constexpr int64_t list_bytes(int64_t capacity) {
    return round_up(capacity * int64_t{sizeof(Candidate)} + 8, kCacheLine);
  }
  constexpr int64_t list_bytes() const { return list_bytes(list_capacity); }

  // These three are places in the shared workspace.
  constexpr int64_t split_list(int64_t split) const { return split * list_bytes(split_capacity); }
  constexpr int64_t split_samples(int64_t split) const {
    return split_list(splits) + split * round_up(samples * 4, kCacheLine);
  }
  constexpr int64_t part_list(int64_t part) const { return split_samples(splits) + part * list_bytes(); }
};

std::shared_ptr<IndexerSchedule> make_schedule(const detail::IndexerProblem& problem,
                                               const Platform& platform);

}  // namespace attnkit::cpu
