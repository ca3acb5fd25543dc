#pragma once

// The two ends of an attention item: its queries on their way in, and its results on their way out.

#include "cpu/kernels/attention/online_softmax.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// An item's rows, head after head.
struct ItemRows {
  Row* rows;
  Matrix queries;  // words of the dot instruction
  Matrix outputs;
};

template <class Dot>
void load_queries(const AttentionProblem& problem, const AttentionItem& item, const ChannelOrder& order,
                  const ItemRows& rows);

// Writes the results, or if the history was cut, this part's `states`.
void finish_rows(const AttentionProblem& problem, const AttentionItem& item, const ChannelOrder& order,
                 const ItemRows& rows, float* states);

// Merges the parts in order and writes the results.
void merge_parts(const AttentionProblem& problem, const AttentionItem& item, float* states);

}  // namespace attnkit::cpu::ATTNKIT_ISA
