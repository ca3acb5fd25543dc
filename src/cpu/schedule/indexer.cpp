#include "cpu/schedule/indexer.h"

#include <algorithm>
#include <cmath>
#include <utility>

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
// Long splits come several to a thread, which evens out the threads' times. Short ones would not repay
// setting up their queries, and come one to a thread.
int64_t count_splits(const AttentionItem& whole, double thread_cost) {
  constexpr int64_t kLeastKeys = 256;
  constexpr int64_t kLongKeys = 2048;
  constexpr int64_t kMostPerThread = 4;
  const auto threads = static_cast<int64_t>(std::ceil(whole.cost / thread_cost - 0.01));
  const auto wanted = static_cast<int64_t>(std::ceil(kMostPerThread * whole.cost / thread_cost));
  const int64_t keys = whole.keys.size();
  if (threads == 0) return 1;
  const int64_t each = std::clamp<int64_t>(keys / (kLongKeys * threads), 1, kMostPerThread);
  return std::max<int64_t>(std::min({wanted, threads * each, keys / kLeastKeys}), 1);
}

void add_splits(const IndexerProblem& p, const AttentionItem& whole, IndexerSchedule& schedule) {
  AttentionItem item = whole;
  item.cost = whole.cost / static_cast<double>(whole.splits);
  item.first_state = schedule.splits;
  for (item.split = 0; item.split < whole.splits; ++item.split) {
    item.keys = split_keys(whole.keys, whole.splits, item.split);
    schedule.score.push_back(item);
    if (whole.splits == 1) return;
    schedule.split_capacity =
        std::clamp(item.keys.size() + kTileKeys, schedule.split_capacity, schedule.list_capacity);
  }
  for (int64_t row = whole.rows.begin; row < whole.rows.end; row += p.group) {
    item.rows = {row, row + p.group};
    item.first_state = std::exchange(schedule.splits, schedule.splits + whole.splits);
    schedule.split_tokens.push_back({item});
  }
}

void add_selection(const IndexerProblem& p, IndexerSchedule& schedule) {
  const int64_t tokens = std::ssize(schedule.split_tokens);
  if (tokens == 0) return;
  if (tokens >= schedule.threads) return schedule.phases.push_back({"merge", tokens});
  for (int64_t index = 0; index < tokens; ++index) {
    SplitToken& token = schedule.split_tokens[index];
    token.parts = std::min(token.item.splits, schedule.threads / tokens);
    token.first_part = std::ssize(schedule.parts);
    for (int64_t part = 0; part < token.parts; ++part) schedule.parts.push_back({index, part});
  }
  schedule.samples = ceil_div(std::min(p.top_k, schedule.split_capacity), kCandidatesPerSample);
  schedule.phases.push_back({"rescore", std::ssize(schedule.parts)});
  schedule.phases.push_back({"rank", std::ssize(schedule.parts)});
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

  double later_cost = total_cost;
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
      schedule->max_tokens = std::max(schedule->max_tokens, tokens.size());
      for (int64_t head = kv.kv_heads.begin; head < kv.kv_heads.end; ++head) {
        whole.kv_heads = {head, head + 1};
        // An item stays whole while the later ones can even out the threads.
        later_cost -= whole.cost;
        const bool stays_whole = whole.cost * (schedule->threads - 1) <= 1.01 * std::max(later_cost, 0.0);
        whole.splits = stays_whole ? 1 : count_splits(whole, total_cost / schedule->threads);
        add_splits(p, whole, *schedule);
      }
    }
  });
  order_by_cost(schedule->score, *schedule);
  schedule->phases = {{"score", std::ssize(schedule->score)}};
  add_selection(p, *schedule);
  schedule->shared_bytes = schedule->part_list(std::ssize(schedule->parts));
  return schedule;
}

}  // namespace attnkit::cpu
