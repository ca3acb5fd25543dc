#include "cpu/schedule/attention.h"

#include <algorithm>

namespace attnkit::cpu {
namespace {

int64_t rows_per_head(const AttentionProblem& p, const KvSequence& kv) { return kv.tokens.size() * p.group; }

// Counts multiply-adds. Fetching a key costs about as much as using it for several rows, and setting up a
// row about as much as several keys.
double cost_of(const AttentionProblem& p, int64_t heads, int64_t rows, int64_t keys) {
  return static_cast<double>(heads * (p.keys.channels + p.values.channels)) * static_cast<double>(rows + 6) *
         static_cast<double>(keys + 16);
}

// How many splits a KV sequence is cut into. This decides the bits of the result, so it depends on nothing
// but the KV sequence itself. Each split is long enough that its states are small beside its keys, and the
// states of one head are bounded, so the workspace does not grow with queries x keys.
int64_t count_splits(int64_t rows, int64_t keys) {
  // Each split costs about as much as 25 keys, so short ones serve only to give the first few threads work.
  constexpr int64_t kShortKeys = 512;
  constexpr int64_t kMostShortSplits = 4;
  constexpr int64_t kUsualKeys = 2048;
  constexpr int64_t kLeastKeysPerRow = 8;
  constexpr int64_t kMostSplits = 64;
  constexpr int64_t kMostStates = 2048;
  const int64_t wanted = std::max(keys / kUsualKeys, std::min(keys / kShortKeys, kMostShortSplits));
  return std::max<int64_t>(
      std::min({wanted, keys / (kLeastKeysPerRow * rows), kMostSplits, kMostStates / rows}), 1);
}

// Dense attention has its rows in the lanes of vectors, unless they are too few to repay loading the keys as
// floats. Only that path has dropout.
bool takes_panel_path(const AttentionProblem& p, int64_t rows, int64_t keys) {
  return !p.addressing.has_tables() && (p.rule.dropout || rows > kMaxDecodeRows || keys <= 4 * rows);
}

struct Blocking {
  int64_t head_blocks;
  int64_t row_blocks;
  int64_t row_step = 1;  // blocks of rows start at multiples of this
};

// The rows whose queries and outputs stay in the core's cache.
int64_t row_budget(const AttentionProblem& p, int64_t fast_memory) {
  return std::clamp<int64_t>(fast_memory / (int64_t{p.keys.channels + p.values.channels} * 4), 128, 512);
}

// Items are as large as the core's cache allows, because many heads read whole pages and many rows
// share one packing, and then shrink until the threads can be balanced. No bit depends on this.
Blocking choose_blocking(const AttentionProblem& p, const AttentionItem& whole, int64_t fast_memory,
                         double thread_cost, int threads) {
  constexpr int64_t kLeastPrefillRows = 48;
  // Reading only some of a page's heads wastes a third of the bandwidth, so decode items shrink less.
  const double largest_cost = whole.prefill && threads > 1 ? thread_cost / 4 : thread_cost;
  int64_t rows = std::min(whole.rows.size(), row_budget(p, fast_memory));
  int64_t heads = std::min(row_budget(p, fast_memory) / rows, whole.kv_heads.size());
  while (cost_of(p, heads, rows, whole.keys.size() / whole.splits) > largest_cost) {
    if (heads > 1) {
      heads = ceil_div(heads, 2);
    } else if (rows >= 2 * kLeastPrefillRows) {
      rows = ceil_div(rows, 2);
    } else {
      break;
    }
  }
  return {ceil_div(whole.kv_heads.size(), heads), ceil_div(whole.rows.size(), rows)};
}

// The panel path takes an item's heads one after another, so they need no room in the cache. Many heads
// prefetch one another, and share one scan of the mask.
Blocking choose_panel_blocking(const AttentionProblem& p, const AttentionItem& whole, int64_t fast_memory,
                               double thread_cost, int threads) {
  constexpr int64_t kRowStep = 64;  // whole panels on any instruction set
  constexpr int kItemsPerThread = 16;
  const int64_t steps = ceil_div(whole.rows.size(), kRowStep);
  int64_t item_steps = std::min(steps, row_budget(p, fast_memory) / kRowStep);
  int64_t heads = whole.kv_heads.size();
  const auto exceeds = [&](int items) {
    const int64_t rows = std::min(item_steps * kRowStep, whole.rows.size());
    return threads > 1 && cost_of(p, heads, rows, whole.keys.size() / whole.splits) * items > thread_cost;
  };
  while (p.heads_share_mask_rows() && item_steps > 2 && exceeds(kItemsPerThread))
    item_steps = ceil_div(item_steps, 2);
  while (heads > 1 && exceeds(kItemsPerThread)) heads = ceil_div(heads, 2);
  while (item_steps > 1 && exceeds(kItemsPerThread / 4)) item_steps = ceil_div(item_steps, 2);
  return {ceil_div(whole.kv_heads.size(), heads), ceil_div(steps, item_steps), kRowStep};
}

// Cuts `whole`, which is all of one KV sequence, into items.
void add_items(const AttentionProblem& p, const AttentionItem& whole, Blocking blocking,
               AttentionSchedule& schedule) {
  const KvSequence& kv = whole.kv;
  AttentionItem item = whole;
  for (int64_t row_block = 0; row_block < blocking.row_blocks; ++row_block) {
    const int64_t step = blocking.row_step;
    const Range steps = even_share(ceil_div(whole.rows.size(), step), blocking.row_blocks, row_block);
    item.rows = whole.rows.intersect({steps.begin * step, steps.end * step});
    const Range visible = p.visible_keys(kv, {kv.tokens.begin + item.rows.begin / p.group,
                                              kv.tokens.begin + ceil_div(item.rows.end, p.group)});
    for (item.split = 0; item.split < whole.splits; ++item.split) {
      item.keys = split_keys(kv.keys, whole.splits, item.split).intersect(visible);
      for (int64_t head_block = 0; head_block < blocking.head_blocks; ++head_block) {
        const Range heads = even_share(whole.kv_heads.size(), blocking.head_blocks, head_block);
        item.kv_heads = {whole.kv_heads.begin + heads.begin, whole.kv_heads.begin + heads.end};
        item.cost = cost_of(p, heads.size(), item.rows.size(), item.keys.size());
        int64_t& most = whole.in_panels ? schedule.max_panel_rows : schedule.max_rows;
        most = std::max(most, (whole.in_panels ? 1 : heads.size()) * item.rows.size());
        schedule.attend.push_back(item);
      }
    }
    for (int64_t head = whole.kv_heads.begin; whole.splits > 1 && head < whole.kv_heads.end; ++head) {
      item.kv_heads = {head, head + 1};
      schedule.merge.push_back(item);
    }
  }
}

}  // namespace

Range split_keys(Range keys, int64_t splits, int64_t split) {
  const int64_t first_tile = keys.begin / kTileKeys;
  const Range tiles = even_share(ceil_div(keys.end, kTileKeys) - first_tile, splits, split);
  return keys.intersect({(first_tile + tiles.begin) * kTileKeys, (first_tile + tiles.end) * kTileKeys});
}

void order_by_cost(std::vector<AttentionItem>& items, const Schedule& schedule) {
  if (schedule.threads == 1) return;
  std::stable_sort(items.begin(), items.end(), [](const auto& a, const auto& b) { return a.cost > b.cost; });
}

std::shared_ptr<AttentionSchedule> make_schedule(const AttentionProblem& p, const Platform& platform) {
  p.refuse_if(p.rule.dropout && p.addressing.has_tables(), "dropout");
  auto schedule = std::make_shared<AttentionSchedule>(p.name(), platform);
  double total_cost = 0;
  p.for_each_kv_sequence([&](const KvSequence& kv) {
    total_cost += cost_of(p, kv.kv_heads.size(), rows_per_head(p, kv), kv.keys.size());
  });
  schedule->choose_threads(total_cost);
  const double thread_cost = total_cost / schedule->threads;

  int64_t states = 0;
  p.for_each_kv_sequence([&](const KvSequence& kv) {
    const int64_t rows = rows_per_head(p, kv);
    const bool in_panels = takes_panel_path(p, rows, kv.keys.size());
    const AttentionItem whole{.kv = kv,
                              .kv_heads = kv.kv_heads,
                              .rows = {0, rows},
                              .keys = kv.keys,
                              .splits = count_splits(kv.sequence_tokens * p.group, kv.keys.size()),
                              .first_state = states,
                              .prefill = !in_panels && rows > kMaxDecodeRows,
                              .in_panels = in_panels};
    const auto choose = in_panels ? choose_panel_blocking : choose_blocking;
    add_items(p, whole, choose(p, whole, platform.fast_memory_bytes, thread_cost, schedule->threads),
              *schedule);
    if (whole.splits > 1) states += kv.kv_heads.size() * rows * whole.splits;
    schedule->any_prefill |= whole.prefill;
  });
  order_by_cost(schedule->attend, *schedule);
  schedule->shared_bytes = states * partial_state_floats(p.values.channels) * sizeof(float);
  schedule->phases = {{"attend", std::ssize(schedule->attend)}};
  if (states > 0) schedule->phases.push_back({"merge", std::ssize(schedule->merge)});
  return schedule;
}

}  // namespace attnkit::cpu
