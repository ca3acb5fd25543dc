#pragma once

#include <memory>
#include <vector>

#include "cpu/schedule/schedule.h"
#include "ops/attention/problem.h"

namespace attnkit::cpu {

using detail::AttentionProblem;
using detail::KvSequence;

// A *row* is one query head of one token. A KV sequence has tokens * group rows for each KV head, ordered
// token by token. Up to this many take the decode path, which reads keys straight from the cache. More rows
// repay the prefill path, which first packs each tile of keys for the GEMM. Dense attention has the panel
// path in place of that, and takes it for fewer rows too if it has few keys, or dropout. With AMX, fewer rows
// repay packing.
inline constexpr int64_t kMaxDecodeRows = 16;
// The panel path's items are cut at multiples of this many rows: whole panels on any instruction set.
inline constexpr int64_t kPanelRowStep = 64;

// Split-KV: a long KV sequence is cut into *splits*, which threads take separately. Each split leaves an
// online-softmax state for each row: the unnormalised output, then the maximum and the sum.
constexpr int64_t partial_state_floats(int64_t value_channels) { return round_up(value_channels + 2, 16); }

// One of the KV sequences that read a shared prefix together. Their rows follow one another.
struct Sharer {
  KvSequence kv;
  int64_t first_row;
  int64_t first_state;
  int64_t first_split;  // the one of its splits at which the prefix starts
  int64_t splits;       // all that it has
};

// Cuts `keys` into even splits at the edges of tiles, and returns one of them.
Range split_keys(Range keys, int64_t splits, int64_t split);

// Some rows of some KV heads, over a *run* of neighbouring KV splits.
struct AttentionItem {
  // The keys of one of its splits.
  Range keys_of(int64_t index) const;

  KvSequence kv;  // for a shared prefix, any of those whose tables list it
  Range kv_heads;
  Range rows;  // the same ones of each head
  Range keys;
  int64_t split = 0;   // its first
  int64_t splits = 1;  // all that the KV sequence has
  int64_t run = 1;     // how many it takes; on the panel path always one
  // These keys are shared out among these splits, which include the item's.
  Range cut_keys = {};
  Range cut_splits = {0, 1};
  int64_t first_state = 0;  // where the KV sequence's partial states start; they lie as [head][row][split]
  bool prefill = false;     // whether it takes the prefill path
  bool in_panels = false;   // whether it takes dense attention's panel path instead of either
  // Whether it goes through all the splits itself and merges them as it goes, which needs no shared states.
  bool in_turn = false;
  const Sharer* sharers = nullptr;  // for a shared prefix: the one that has its first row, and those after it
  double cost = 0;
};

// Phase 0 attends; phase 1 merges the splits of the KV sequences that were cut.
struct AttentionSchedule : Schedule {
  using Schedule::Schedule;
  double cost(int phase, int64_t item) const override { return phase == 0 ? attend[item].cost : 0; }
  // Refuses a call whose tables do not share the prefixes that the plan's did.
  void check_serves(const AttentionProblem& problem) const;

  struct Prefix {
    std::vector<Sharer> sharers;
    Range keys;
  };

  std::vector<Prefix> prefixes;
  std::vector<AttentionItem> attend;  // costliest first
  std::vector<AttentionItem> merge;
  int64_t max_rows = 0;        // the most that an item on the decode or prefill path has, over all its heads
  int64_t max_panel_rows = 0;  // the most that an item on the panel path has in one head
  bool any_prefill = false;
  bool any_in_turn = false;
};

// Puts the costliest items first, where several threads share them.
void order_by_cost(std::vector<AttentionItem>& items, const Schedule& schedule);

std::shared_ptr<AttentionSchedule> make_schedule(const AttentionProblem& problem, const Platform& platform);

}  // namespace attnkit::cpu
