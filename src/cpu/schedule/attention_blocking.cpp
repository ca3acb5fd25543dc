#include "cpu/schedule/attention_blocking.h"

#include <algorithm>
#include <cmath>

namespace attnkit::cpu {
namespace {

// The rows whose queries and outputs stay in the core's cache.
int64_t row_budget(const AttentionProblem& p, int64_t fast_memory) {
  return std::clamp<int64_t>(fast_memory / (int64_t{p.keys.channels + p.values.channels} * 4), 128, 512);
}

// The largest items that the core's cache allows. Many heads read whole pages, many rows share one packing,
// and many splits share one loading of the queries.
Blocking coarsest_blocking(const AttentionProblem& p, const AttentionItem& whole, int64_t fast_memory) {
  const int64_t rows = std::min(whole.rows.size(), row_budget(p, fast_memory));
  return {ceil_div(whole.kv_heads.size(), row_budget(p, fast_memory) / rows),
          ceil_div(whole.rows.size(), rows), 1};
}

double largest_item_cost(const AttentionProblem& p, const AttentionItem& whole, const Blocking& blocking) {
  const int64_t splits = whole.cut_splits.size();
  // A state that goes to another core, and is merged there, costs about as much as this many keys.
  const int64_t state_keys = blocking.runs > 1 ? 20 : 0;
  return cost_of(p, ceil_div(whole.kv_heads.size(), blocking.head_blocks),
                 ceil_div(whole.rows.size(), blocking.row_blocks),
                 (whole.keys.size() / splits + state_keys) * ceil_div(splits, blocking.runs));
}

// For items that differ in cost, or that share the threads with other sequences' items. They shrink until the
// costliest can be balanced by the rest.
Blocking shrink_until_balanced(const AttentionProblem& p, const AttentionItem& whole,
                               const BlockingGoal& goal) {
  constexpr int64_t kLeastPrefillRows = 48;
  Blocking blocking = coarsest_blocking(p, whole, goal.fast_memory);
  if (goal.threads == 1 ||
      largest_item_cost(p, whole, blocking) * (goal.threads - 1) <= 1.01 * goal.later_cost)
    return blocking;
  const double run_cost = goal.thread_cost / (goal.saves_states ? 2 : 7.5);
  blocking.runs = std::min(whole.cut_splits.size(),
                           static_cast<int64_t>(std::ceil(largest_item_cost(p, whole, blocking) / run_cost)));
  // Reading only some of a page's heads wastes bandwidth, so decode items shrink less.
  const double largest_cost =
      whole.prefill && !(goal.saves_states && whole.splits > 1) ? goal.thread_cost / 3 : goal.thread_cost;
  while (largest_item_cost(p, whole, blocking) > largest_cost) {
    if (blocking.head_blocks < whole.kv_heads.size()) {
      blocking.head_blocks = std::min(2 * blocking.head_blocks, whole.kv_heads.size());
    } else if (whole.rows.size() / blocking.row_blocks >= 2 * kLeastPrefillRows) {
      blocking.row_blocks *= 2;
    } else {
      break;
    }
  }
  return blocking;
}

// For a sequence that has several threads to itself, and items of one cost. They come in a few whole rounds,
// and are cut along whichever axes waste the least.
Blocking fill_threads(const AttentionProblem& p, const AttentionItem& whole, const BlockingGoal& goal,
                      int64_t threads) {
  constexpr int64_t kLeastRows = 4;
  const Blocking coarsest = coarsest_blocking(p, whole, goal.fast_memory);
  const int64_t splits = whole.cut_splits.size();
  const auto time_of = [&](const Blocking& blocking) {
    const int64_t rounds = ceil_div(blocking.head_blocks * blocking.row_blocks * blocking.runs, threads);
    // Threads never keep quite in step, and short pieces of a page's rows are slower to read.
    const auto heads = static_cast<double>(ceil_div(whole.kv_heads.size(), blocking.head_blocks));
    return (static_cast<double>(rounds) + 0.05) * largest_item_cost(p, whole, blocking) *
           (whole.prefill ? 1 : 1 + 0.7 / heads);
  };
  Blocking best = coarsest;
  double best_time = time_of(best);
  for (const int64_t rounds : {1, 2, 3, 4, 8}) {
    for (int64_t heads = ceil_div(whole.kv_heads.size(), coarsest.head_blocks);; heads = ceil_div(heads, 2)) {
      Blocking blocking = coarsest;
      blocking.head_blocks = ceil_div(whole.kv_heads.size(), heads);
      const int64_t items = std::max<int64_t>(rounds * threads / blocking.head_blocks, 1);
      for (const int64_t most_runs : {std::max<int64_t>(items / coarsest.row_blocks, 1), int64_t{1}}) {
        blocking.runs = ceil_div(splits, ceil_div(splits, most_runs));
        blocking.row_blocks =
            std::max(std::min(items / blocking.runs, whole.rows.size() / kLeastRows), coarsest.row_blocks);
        if (const double time = time_of(blocking); time < best_time) {
          best = blocking;
          best_time = time;
        }
      }
      if (heads == 1) break;
    }
  }
  return best;
}

// The panel path takes an item's heads one after another, so they need no room in the cache. Many heads
// prefetch one another, and share one scan of the mask.
Blocking choose_panel_blocking(const AttentionProblem& p, const AttentionItem& whole,
                               const BlockingGoal& goal) {
  constexpr int kItemsPerThread = 16;
  const int64_t steps = ceil_div(whole.rows.size(), kPanelRowStep);
  int64_t item_steps = std::min(steps, row_budget(p, goal.fast_memory) / kPanelRowStep);
  int64_t heads = whole.kv_heads.size();
  const auto exceeds = [&](int items) {
    const int64_t rows = std::min(item_steps * kPanelRowStep, whole.rows.size());
    return goal.threads > 1 &&
           cost_of(p, heads, rows, whole.keys.size() / whole.cut_splits.size()) * items > goal.thread_cost;
  };
  while (p.heads_share_mask_rows() && item_steps > 2 && exceeds(kItemsPerThread))
    item_steps = ceil_div(item_steps, 2);
  while (heads > 1 && exceeds(kItemsPerThread)) heads = ceil_div(heads, 2);
  while (item_steps > 1 && exceeds(kItemsPerThread / 4)) item_steps = ceil_div(item_steps, 2);
  return {ceil_div(whole.kv_heads.size(), heads), ceil_div(steps, item_steps), whole.cut_splits.size(),
          kPanelRowStep};
}

}  // namespace

double cost_of(const AttentionProblem& p, int64_t heads, int64_t rows, int64_t keys) {
  return static_cast<double>(heads * (p.keys.channels + p.values.channels)) * static_cast<double>(rows + 6) *
         static_cast<double>(keys + 16);
}

Blocking choose_blocking(const AttentionProblem& p, const AttentionItem& whole, const BlockingGoal& goal) {
  if (whole.in_panels) return choose_panel_blocking(p, whole, goal);
  const double cost = cost_of(p, whole.kv_heads.size(), whole.rows.size(), whole.keys.size());
  const auto own_threads = static_cast<int64_t>(cost / goal.thread_cost + 0.01);
  // Under a causal mask, the rows of many tokens see very different numbers of keys.
  const bool costs_are_even = 8 * whole.kv.tokens.size() <= whole.keys.size();
  return own_threads > 1 && costs_are_even ? fill_threads(p, whole, goal, own_threads)
                                           : shrink_until_balanced(p, whole, goal);
}

}  // namespace attnkit::cpu
