#pragma once

#include "cpu/schedule/indexer.h"

namespace attnkit::cpu {

// Gives candidates their exact scores, and an error of 0.
struct Rescorer {
  void (*rescore)(void* context, Candidate* candidates, int64_t count);
  void* context;
};

// An exact top-k over a stream of scores that are known only within a bound. It drops a key once top_k
// others are certain to beat it, so only the finalists need an exact score.
class Shortlist {
 public:
  // `memory` has the schedule's list_bytes. `spare` has `capacity` candidates, and lists may share it.
  Shortlist(std::byte* memory, Candidate* spare, int64_t capacity, int64_t top_k);

  // Takes the scores of at most a tile of keys. `error` bounds the error of every finite score. Keys have to
  // come in the order of their positions, here and in `merge`.
  void offer(const float* scores, detail::Range positions, float error, Rescorer rescorer);
  // Takes in the list that another Shortlist left in `memory`.
  void merge(const std::byte* memory, Rescorer rescorer);
  // Writes the token's results.
  void finish(const detail::IndexerProblem& problem, int64_t token, int64_t head, Rescorer rescorer);

 private:
  void make_room(Rescorer rescorer);
  void drop_beaten();
  void keep_best(Rescorer rescorer);

  int64_t* count_;
  Candidate* candidates_;  // those with equal exact scores stay in the order of their positions
  Candidate* spare_;
  int64_t capacity_;
  int64_t top_k_;
  float bar_;  // a score that top_k candidates are certain to reach
};

}  // namespace attnkit::cpu
