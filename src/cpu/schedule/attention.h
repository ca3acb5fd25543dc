#pragma once

#include <memory>
#include <vector>

#include "cpu/schedule/schedule.h"
#include "ops/attention/paged_attention.h"

namespace attnkit::detail {

// A row is one query head of one token. A history has tokens * group of them to each KV head, ordered
// token by token. Up to this many are streamed: they take their keys straight from the cache. More
// than that repay packing each tile of keys first.
inline constexpr int64_t kMaxStreamedRows = 16;

// The online-softmax state that one part of a history leaves for one row: the unnormalised output,
// then the maximum and the sum.
constexpr int64_t partial_state_floats(int64_t value_channels) { return round_up(value_channels + 2, 16); }

// Some rows of some KV heads, over one part of a history.
struct AttentionItem {
  History history;
  Range kv_heads;
  Range rows;  // of each head
  Range keys;
  int64_t part = 0;
  int64_t parts = 1;
  int64_t first_state = 0;  // of the history's partial states, which lie as [head][row][part]
  bool packed = false;
  double cost = 0;
};

// Phase 0 attends; phase 1 merges the parts of the histories that were cut.
struct AttentionSchedule : Schedule {
  using Schedule::Schedule;
  double cost(int phase, int64_t item) const override { return phase == 0 ? attend[item].cost : 0; }

  std::vector<AttentionItem> attend;  // costliest first
  std::vector<AttentionItem> merge;
  int64_t max_rows = 0;  // of any item, over all its heads
  bool any_packed = false;
};

// Part `part` of `keys` cut evenly between tiles.
Range part_keys(Range keys, int64_t parts, int64_t part);
// Puts the costliest items first, where several threads share them.
void order_by_cost(std::vector<AttentionItem>& items, const Schedule& schedule);

std::shared_ptr<AttentionSchedule> make_schedule(const AttentionProblem& problem, const Platform& platform);

}  // namespace attnkit::detail
