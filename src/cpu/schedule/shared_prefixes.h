#pragma once

// Finds the keys that several KV sequences have in the same pages, from their start on.

#include <vector>

#include "ops/attention/problem.h"

namespace attnkit::cpu {

// A stretch of keys that some KV sequences share. It starts where the stretches that they share with more
// sequences end, and lies on the edges of tiles.
struct SharedPrefix {
  std::vector<int64_t> sequences;  // indices into the list that was searched
  detail::Range keys;
};

// The stretches form a tree, and each comes before those that continue it. A stretch that is too short to pay
// for a split of its own is left to its continuations.
std::vector<SharedPrefix> find_shared_prefixes(const detail::AttentionProblem& problem,
                                               const std::vector<detail::KvSequence>& sequences);

}  // namespace attnkit::cpu
