#pragma once

// How one KV sequence's heads, rows and splits are shared out among items. No bit depends on it.

#include "cpu/schedule/attention.h"

namespace attnkit::cpu {

// Counts multiply-adds. Fetching a key costs about as much as using it for several rows, and setting up a
// row about as much as several keys.
double cost_of(const AttentionProblem& problem, int64_t heads, int64_t rows, int64_t keys);

struct Blocking {
  int64_t head_blocks;
  int64_t row_blocks;
  int64_t runs;          // of splits
  int64_t row_step = 1;  // blocks of rows start at multiples of this
};

struct BlockingGoal {
  int64_t fast_memory;
  int threads;
  double thread_cost;  // each thread's share of the call
  double later_cost;   // of the sequences that are still to be cut, whose items can even out the threads
  bool saves_states;   // whether the workspace is too full to cut splits apart for a slight gain
};

Blocking choose_blocking(const AttentionProblem& problem, const AttentionItem& whole,
                         const BlockingGoal& goal);

}  // namespace attnkit::cpu
