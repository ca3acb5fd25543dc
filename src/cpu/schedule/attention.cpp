#include "cpu/schedule/attention.h"

#include <algorithm>

namespace attnkit::detail {
namespace {

int64_t rows_per_head(const AttentionProblem& p, const History& history) {
  return history.tokens.size() * p.group;
}

// In multiply-adds. Fetching a key costs about as much as using it for several rows, and setting up a
// row about as much as several keys.
double cost_of(const AttentionProblem& p, int64_t heads, int64_t rows, int64_t keys) {
  return static_cast<double>(heads * (p.keys.channels + p.values.channels)) * static_cast<double>(rows + 6) *
         static_cast<double>(keys + 16);
}

// How many parts a history is cut into. This decides the bits of the result, so it depends on nothing
// but the history itself. Each part is long enough that its states are small beside its keys, and the
// states of one head are bounded, so the workspace does not grow with queries x keys.
int64_t count_parts(int64_t rows, int64_t keys) {
  // Each part costs about as much as 25 keys, so short ones serve only to give the first few threads work.
  constexpr int64_t kShortKeys = 512;
  constexpr int64_t kMostShortParts = 4;
  constexpr int64_t kUsualKeys = 2048;
  constexpr int64_t kLeastKeysPerRow = 8;
  constexpr int64_t kMostParts = 64;
  constexpr int64_t kMostStates = 2048;
  const int64_t wanted = std::max(keys / kUsualKeys, std::min(keys / kShortKeys, kMostShortParts));
  return std::max<int64_t>(
      std::min({wanted, keys / (kLeastKeysPerRow * rows), kMostParts, kMostStates / rows}), 1);
}

struct Blocking {
  int64_t head_blocks;
  int64_t row_blocks;
};

// Items are as large as the core's cache allows, because many heads read whole pages and many rows
// share one packing, and then shrink until the threads can be balanced. No bit depends on this.
Blocking choose_blocking(const AttentionProblem& p, const AttentionItem& whole, int64_t fast_memory,
                         double thread_cost, int threads) {
  constexpr int64_t kLeastPackedRows = 48;
  // Reading only some of a page's heads wastes a third of the bandwidth, so streamed items shrink less.
  const double largest_cost = whole.packed && threads > 1 ? thread_cost / 4 : thread_cost;
  const int64_t row_bytes = int64_t{p.keys.channels + p.values.channels} * 4;
  const int64_t row_budget = std::clamp<int64_t>(fast_memory / row_bytes, 128, 512);
  int64_t rows = std::min(whole.rows.size(), row_budget);
  int64_t heads = std::min(row_budget / rows, whole.kv_heads.size());
  while (cost_of(p, heads, rows, whole.keys.size() / whole.parts) > largest_cost) {
    if (heads > 1) {
      heads = ceil_div(heads, 2);
    } else if (rows >= 2 * kLeastPackedRows) {
      rows = ceil_div(rows, 2);
    } else {
      break;
    }
  }
  return {ceil_div(whole.kv_heads.size(), heads), ceil_div(whole.rows.size(), rows)};
}

// Cuts `whole`, which is all of one history, into items.
void add_items(const AttentionProblem& p, const AttentionItem& whole, Blocking blocking,
               AttentionSchedule& schedule) {
  const History& history = whole.history;
  AttentionItem item = whole;
  for (int64_t row_block = 0; row_block < blocking.row_blocks; ++row_block) {
    item.rows = even_piece(whole.rows.size(), blocking.row_blocks, row_block);
    const Range visible = p.visible_keys(history, {history.tokens.begin + item.rows.begin / p.group,
                                                   history.tokens.begin + ceil_div(item.rows.end, p.group)});
    for (item.part = 0; item.part < whole.parts; ++item.part) {
      item.keys = part_keys(history.keys, whole.parts, item.part).intersect(visible);
      for (int64_t head_block = 0; head_block < blocking.head_blocks; ++head_block) {
        const Range heads = even_piece(whole.kv_heads.size(), blocking.head_blocks, head_block);
        item.kv_heads = {whole.kv_heads.begin + heads.begin, whole.kv_heads.begin + heads.end};
        item.cost = cost_of(p, heads.size(), item.rows.size(), item.keys.size());
        schedule.max_rows = std::max(schedule.max_rows, heads.size() * item.rows.size());
        schedule.attend.push_back(item);
      }
    }
    for (int64_t head = whole.kv_heads.begin; whole.parts > 1 && head < whole.kv_heads.end; ++head) {
      item.kv_heads = {head, head + 1};
      schedule.merge.push_back(item);
    }
  }
}

}  // namespace

Range part_keys(Range keys, int64_t parts, int64_t part) {
  const int64_t first_tile = keys.begin / kTileKeys;
  const Range tiles = even_piece(ceil_div(keys.end, kTileKeys) - first_tile, parts, part);
  return keys.intersect({(first_tile + tiles.begin) * kTileKeys, (first_tile + tiles.end) * kTileKeys});
}

void order_by_cost(std::vector<AttentionItem>& items, const Schedule& schedule) {
  if (schedule.threads == 1) return;
  std::stable_sort(items.begin(), items.end(), [](const auto& a, const auto& b) { return a.cost > b.cost; });
}

std::shared_ptr<AttentionSchedule> make_schedule(const AttentionProblem& p, const Platform& platform) {
  auto schedule = std::make_shared<AttentionSchedule>(p.name(), platform);
  double total_cost = 0;
  p.for_each_history([&](const History& history) {
    total_cost += cost_of(p, history.kv_heads.size(), rows_per_head(p, history), history.keys.size());
  });
  schedule->choose_threads(total_cost);
  const double thread_cost = total_cost / schedule->threads;

  int64_t states = 0;
  p.for_each_history([&](const History& history) {
    const int64_t rows = rows_per_head(p, history);
    const AttentionItem whole{.history = history,
                              .kv_heads = history.kv_heads,
                              .rows = {0, rows},
                              .keys = history.keys,
                              .parts = count_parts(history.sequence_tokens * p.group, history.keys.size()),
                              .first_state = states,
                              .packed = rows > kMaxStreamedRows};
    add_items(p, whole, choose_blocking(p, whole, platform.fast_memory_bytes, thread_cost, schedule->threads),
              *schedule);
    if (whole.parts > 1) states += history.kv_heads.size() * rows * whole.parts;
    schedule->any_packed |= whole.packed;
  });
  order_by_cost(schedule->attend, *schedule);
  schedule->shared_bytes = states * partial_state_floats(p.values.channels) * sizeof(float);
  schedule->phases = {{"attend", std::ssize(schedule->attend)}};
  if (states > 0) schedule->phases.push_back({"merge", std::ssize(schedule->merge)});
  return schedule;
}

}  // namespace attnkit::detail
