#pragma once

// The two ends of an attention item: its queries on their way in, and its results on their way out.

#include "cpu/kernels/scores.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// An item's rows, head after head.
struct ItemRows {
  Row* rows;
  Matrix queries;  // words of the dot instruction
  Matrix outputs;
};

// Reorders each block between channel order and its even channels followed by its odd ones.
void to_even_odd(float* row, int channels);
void from_even_odd(float* row, int channels);

template <class Dot>
void load_queries(const AttentionProblem& problem, const AttentionItem& item, bool even_odd,
                  const ItemRows& rows);

// Writes the results, or if the history was cut, this part's `states`.
void finish_rows(const AttentionProblem& problem, const AttentionItem& item, bool even_odd,
                 const ItemRows& rows, float* states);

// Merges the parts in order and writes the results.
void merge_parts(const AttentionProblem& problem, const AttentionItem& item, float* states);

}  // namespace attnkit::cpu::ATTNKIT_ISA
