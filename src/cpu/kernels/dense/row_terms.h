#pragma once

// What dense attention's backward pass computes from its rows alone.

#include "cpu/kernels/dense/seen_keys.h"

namespace attnkit::cpu::ATTNKIT_ISA {

template <class Body>
void for_tiles(Range tokens, Body body) {
  for (int64_t first = tokens.begin; first < tokens.end; first += kTileKeys) {
    body(tokens.intersect({first, first + kTileKeys}));
  }
}

// Takes at most a tile of tokens.
void find_row_terms(const detail::AttentionGradProblem& problem, const DenseHead& head,
                    const Queries& queries, RowTerms* terms);

void add_up_sink_gradient(const detail::AttentionGradProblem& problem, int64_t query_head);

}  // namespace attnkit::cpu::ATTNKIT_ISA
