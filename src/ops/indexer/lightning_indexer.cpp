#include "ops/indexer/lightning_indexer.h"

#include <algorithm>
#include <cmath>

namespace attnkit {
namespace detail {
namespace {

constexpr int64_t kMaxTopK = 1 << 24;

// In multiply-adds.
double cost_of(const IndexerProblem& p, int64_t tokens, int64_t keys) {
  return static_cast<double>(tokens * p.group + 8) * p.keys.channels * static_cast<double>(keys + 16);
}

// Many rows share one packing of the keys, as far as the cache has room for them and their lists.
int64_t tokens_per_item(const IndexerProblem& p, const IndexerSchedule& schedule) {
  constexpr int64_t kMostRows = 512;
  constexpr int64_t kMostListBytes = 2 << 20;
  return std::max<int64_t>(std::min(kMostRows / p.group, kMostListBytes / schedule.list_bytes()), 1);
}

// The selection is exact, so unlike attention's these cuts may follow the number of threads.
int64_t count_parts(const IndexerProblem& p, const AttentionItem& whole, double largest_cost) {
  constexpr int64_t kLeastKeys = 512;
  const auto wanted = static_cast<int64_t>(std::ceil(whole.cost / largest_cost));
  return std::max<int64_t>(std::min(wanted, whole.keys.size() / std::max(kLeastKeys, p.top_k)), 1);
}

void add_parts(const IndexerProblem& p, const AttentionItem& whole, IndexerSchedule& schedule) {
  AttentionItem item = whole;
  item.cost = whole.cost / static_cast<double>(whole.parts);
  for (item.part = 0; item.part < whole.parts; ++item.part) {
    item.keys = part_keys(whole.keys, whole.parts, item.part);
    schedule.score.push_back(item);
  }
  for (int64_t row = whole.rows.begin; whole.parts > 1 && row < whole.rows.end; row += p.group) {
    item.rows = {row, row + p.group};
    schedule.merge.push_back(item);
    item.first_state += whole.parts;
  }
}

}  // namespace

IndexerProblem make_problem(const LightningIndexer& op, Memory memory) {
  Checker checker("lightning_indexer", memory);
  checker.admit("query", op.query, kFloatTypes);
  if (op.top_k < 1 || op.top_k > kMaxTopK) {
    checker.fail("top_k is ", op.top_k, ", but needs to be from 1 to ", kMaxTopK);
  }
  const PagedAttention walk{.query = op.query,
                            .key_cache = op.key_cache,
                            .value_cache = op.key_cache,
                            .block_tables = op.block_tables,
                            .context_lens = op.context_lens,
                            .query_lens = op.query_lens,
                            .scale = 1,
                            .causal = op.causal,
                            .key_scale = op.key_scale,
                            .value_scale = op.key_scale};
  IndexerProblem p;
  static_cast<AttentionProblem&>(p) = check_inputs(checker, walk);
  p.values.scale = {};
  p.top_k = op.top_k;
  const Axis tokens{"T", p.tokens};
  p.weights = checker.exact("weights", op.weights, kFloatTypes, {tokens, {"Hq", p.query_heads}});
  const std::initializer_list<Axis> ranks = {tokens, {"Hkv", p.kv_heads}, {"top_k", p.top_k}};
  p.best_positions = checker.exact("indices", op.indices, {DType::kInt32}, ranks);
  if (op.scores) {
    p.best_scores = checker.exact("scores", *op.scores, {DType::kFloat32}, ranks);
    checker.check_output(*op.scores);
  }
  checker.check_output(op.indices);
  return p;
}

std::shared_ptr<IndexerSchedule> make_schedule(const IndexerProblem& p, const Platform& platform) {
  auto schedule = std::make_shared<IndexerSchedule>(p.name(), platform);
  double total_cost = 0;
  int64_t longest = 0;
  p.for_each_history([&](const History& history) {
    total_cost += cost_of(p, history.tokens.size() * history.kv_heads.size(), history.keys.size());
    longest = std::max(longest, history.keys.size());
  });
  schedule->choose_threads(total_cost);
  schedule->list_capacity = std::min(2 * p.top_k + 2 * int64_t{kTileKeys}, longest + kTileKeys);
  const double largest_cost = schedule->threads > 1 ? total_cost / (4 * schedule->threads) : 2 * total_cost;

  int64_t lists = 0;
  p.for_each_history([&](const History& history) {
    const int64_t blocks = ceil_div(history.tokens.size(), tokens_per_item(p, *schedule));
    for (int64_t block = 0; block < blocks; ++block) {
      const Range tokens = even_piece(history.tokens.size(), blocks, block);
      const int64_t first = history.tokens.begin;
      AttentionItem whole{.history = history,
                          .kv_heads = {},
                          .rows = {tokens.begin * p.group, tokens.end * p.group},
                          .keys = p.visible_keys(history, {first + tokens.begin, first + tokens.end}),
                          .packed = true};
      whole.cost = cost_of(p, tokens.size(), whole.keys.size());
      whole.parts = count_parts(p, whole, largest_cost);
      schedule->max_tokens = std::max(schedule->max_tokens, tokens.size());
      for (int64_t head = history.kv_heads.begin; head < history.kv_heads.end; ++head) {
        whole.kv_heads = {head, head + 1};
        whole.first_state = lists;
        add_parts(p, whole, *schedule);
        if (whole.parts > 1) lists += tokens.size() * whole.parts;
      }
    }
  });
  order_by_cost(schedule->score, *schedule);
  schedule->shared_bytes = lists * schedule->list_bytes();
  schedule->phases = {{"score", std::ssize(schedule->score)}};
  if (lists > 0) schedule->phases.push_back({"merge", std::ssize(schedule->merge)});
  return schedule;
}

}  // namespace detail

void check(const LightningIndexer& op) { detail::make_problem(op); }

}  // namespace attnkit
