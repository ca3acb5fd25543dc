#pragma once

// Turns the lists that an indexer's splits have left into a token's results. IndexerSchedule describes the
// steps.

#include "cpu/scalar/shortlist.h"

namespace attnkit::cpu {

constexpr int64_t first_token(const detail::IndexerProblem& p, const AttentionItem& item) {
  return item.kv.tokens.begin + item.rows.begin / p.group;
}

// Writes `best` to these ranks of a token's results, and -1 to any that are left.
void write_ranks(const detail::IndexerProblem& problem, int64_t token, int64_t head, Range ranks,
                 std::span<const Candidate> best);

struct Selection {
  void merge() const;
  void rescore(int64_t part) const;
  void rank(int64_t part) const;

  const detail::IndexerProblem& p;
  const IndexerSchedule& schedule;
  const SplitToken& token;
  std::byte* shared;
  // The thread's own memory for one Shortlist.
  std::byte* list;
  Candidate* spare;
  Rescorer rescorer;
};

}  // namespace attnkit::cpu
