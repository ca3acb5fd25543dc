#include "cpu/schedule/indexer.h"

#include <algorithm>
#include <cmath>

namespace attnkit::cpu {
namespace {

using detail::IndexerProblem;

// Counts multiply-adds.
double cost_of(const IndexerProblem& p, int64_t tokens, int64_t keys) {
  return static_cast<double>(tokens * p.group + 8) * p.keys.channels * static_cast<double>(keys + 16);
}

// Many rows share one packing of the keys, as far as the cache has room for them and their lists.
int64_t tokens_per_item(const IndexerProblem& p, const IndexerSchedule& schedule) {
  constexpr int64_t kMostRows = 512;
  constexpr int64_t kMostListBytes = 2 << 20;
  return std::max<int64_t>(std::min(kMostRows / p.group, kMostListBytes / schedule.list_bytes()), 1);
}

// The selection is exact, so unlike attention's KV splits these may follow the number of threads.
int64_t count_splits(const IndexerProblem& p, const AttentionItem& whole, double largest_cost) {
  constexpr int64_t kLeastKeys = 512;
  const auto wanted = static_cast<int64_t>(std::ceil(whole.cost / largest_cost));
  return std::max<int64_t>(std::min(wanted, whole.keys.size() / std::max(kLeastKeys, p.top_k)), 1);
}

void add_splits(const IndexerProblem& p, const AttentionItem& whole, IndexerSchedule& schedule) {
  AttentionItem item = whole;
  item.cost = whole.cost / static_cast<double>(whole.splits);
  for (item.split = 0; item.split < whole.splits; ++item.split) {
    item.keys = split_keys(whole.keys, whole.splits, item.split);
    schedule.score.push_back(item);
  }
  for (int64_t row = whole.rows.begin; whole.splits > 1 && row < whole.rows.end; row += p.group) {
    item.rows = {row, row + p.group};
    schedule.merge.push_back(item);
    item.first_state += whole.splits;
  }
}

}  // namespace

std::shared_ptr<IndexerSchedule> make_schedule(const IndexerProblem& p, const Platform& platform) {
  auto schedule = std::make_shared<IndexerSchedule>(p.name(), platform);
  double total_cost = 0;
  int64_t longest = 0;
  p.for_each_kv_sequence([&](const KvSequence& kv) {
    total_cost += cost_of(p, kv.tokens.size() * kv.kv_heads.size(), kv.keys.size());
    longest = std::max(longest, kv.keys.size());
  });
  schedule->choose_threads(total_cost);
  schedule->list_capacity = std::min(2 * p.top_k + 2 * int64_t{kTileKeys}, longest + kTileKeys);
  const double largest_cost = schedule->threads > 1 ? total_cost / (4 * schedule->threads) : 2 * total_cost;

  int64_t lists = 0;
  p.for_each_kv_sequence([&](const KvSequence& kv) {
    const int64_t blocks = ceil_div(kv.tokens.size(), tokens_per_item(p, *schedule));
    for (int64_t block = 0; block < blocks; ++block) {
      const Range tokens = even_share(kv.tokens.size(), blocks, block);
      const int64_t first = kv.tokens.begin;
      AttentionItem whole{.kv = kv,
                          .kv_heads = {},
                          .rows = {tokens.begin * p.group, tokens.end * p.group},
                          .keys = p.visible_keys(kv, {first + tokens.begin, first + tokens.end}),
                          .prefill = true};
      whole.cost = cost_of(p, tokens.size(), whole.keys.size());
      whole.splits = count_splits(p, whole, largest_cost);
      schedule->max_tokens = std::max(schedule->max_tokens, tokens.size());
      for (int64_t head = kv.kv_heads.begin; head < kv.kv_heads.end; ++head) {
        whole.kv_heads = {head, head + 1};
        whole.first_state = lists;
        add_splits(p, whole, *schedule);
        if (whole.splits > 1) lists += tokens.size() * whole.splits;
      }
    }
  });
  order_by_cost(schedule->score, *schedule);
  schedule->shared_bytes = lists * schedule->list_bytes();
  schedule->phases = {{"score", std::ssize(schedule->score)}};
  if (lists > 0) schedule->phases.push_back({"merge", std::ssize(schedule->merge)});
  return schedule;
}

}  // namespace attnkit::cpu
