#pragma once

#include <span>

#include "cpu/schedule/indexer.h"

namespace attnkit::cpu {

// Gives candidates their exact scores, and an error of 0.
struct Rescorer {
  void (*rescore)(void* context, Candidate* candidates, int64_t count);
  void* context;
};

// The candidates that a Shortlist has left in its memory.
std::span<const Candidate> candidates_in(const std::byte* memory);

// Returns a rank that at least `wanted` of `ranks` reach. Unless many are equal, hardly more of them do.
uint32_t rank_reached_by(std::span<const uint32_t> ranks, int64_t wanted);

// An exact top-k over a stream of scores that are known only within a bound. It drops a key once top_k
// others are certain to beat it, so only the finalists need an exact score.
class Shortlist {
 public:
  // `memory` has the schedule's list_bytes. `spare` has `capacity` candidates, and lists may share it.
  Shortlist(std::byte* memory, Candidate* spare, int64_t capacity, int64_t top_k);

  // Takes the scores of at most a tile of keys. `error` bounds the error of every finite score. Keys have to
  // come in the order of their positions, here and in `merge`.
  void offer(const float* scores, detail::Range positions, float error, Rescorer rescorer);
  void merge(std::span<const Candidate> candidates, Rescorer rescorer);
  // Says that top_k keys, here or elsewhere, are certain to reach this score.
  void raise_bar(float bar);
  // Sample i is the rank of a score that (i + 1) * kCandidatesPerSample candidates are certain to reach, or
  // 0.
  void take_samples(std::span<uint32_t> samples);
  // Leaves the best top_k in order, with their exact scores.
  std::span<const Candidate> finish(Rescorer rescorer);

 private:
  void make_room(Rescorer rescorer);
  void drop_beaten();
  void keep_best(Rescorer rescorer);
  std::span<uint32_t> least_ranks() const;

  int64_t* count_;
  Candidate* candidates_;  // those with equal exact scores stay in the order of their positions
  Candidate* spare_;
  int64_t capacity_;
  int64_t top_k_;
  float bar_;  // a score that top_k candidates are certain to reach
};

}  // namespace attnkit::cpu
