#pragma once

// The indexer's scores in fp64, for the few keys that may be chosen.

#include "cpu/kernels/base.h"
#include "cpu/scalar/shortlist.h"

namespace attnkit::cpu::ATTNKIT_ISA {

class ExactScores {
 public:
  static int64_t doubles_needed(const detail::IndexerProblem& problem);

  ExactScores(const detail::IndexerProblem& problem, const AttentionItem& item, double* memory);

  // The rescorer is valid until the next call.
  Rescorer for_token(int64_t token);

 private:
  void rescore(Candidate* candidates, int64_t count);
  void load_query();
  void load_key(int64_t position, double* target) const;
  detail::Place place_of(int64_t position) const;

  const detail::IndexerProblem& p_;
  const AttentionItem& item_;
  double* weights_;
  double* queries_;  // [panel of heads][channel][head]
  double* keys_;
  int64_t token_ = -1;
  int64_t loaded_token_ = -1;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
