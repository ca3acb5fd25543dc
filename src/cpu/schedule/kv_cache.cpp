#include "cpu/schedule/kv_cache.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace attnkit::cpu {
namespace {

// Costs count multiply-adds. Moving an element takes about as long as eight of them.
double cost_per_row(const detail::KvWrite& write) {
  return 8.0 * (write.keys.cache.channels + write.values.cache.channels);
}

// Of equal slots the last wins, so the others become -1.
void drop_overwritten(std::vector<int64_t>& slots) {
  if (std::adjacent_find(slots.begin(), slots.end(), std::greater_equal()) == slots.end()) return;
  std::vector<size_t> order(slots.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return slots[a] < slots[b]; });
  for (size_t i = 0; i + 1 < order.size(); ++i) {
    if (slots[order[i]] == slots[order[i + 1]]) slots[order[i]] = -1;
  }
}

}  // namespace

std::shared_ptr<WriteSchedule> make_schedule(const detail::WriteProblem& p, const Platform& platform) {
  auto schedule = std::make_shared<WriteSchedule>(p.name(), platform);
  schedule->slots.resize(p.tokens);
  for (int64_t token = 0; token < p.tokens; ++token) schedule->slots[token] = p.slots.integer(token);
  drop_overwritten(schedule->slots);

  const int64_t rows = p.tokens * (p.heads + (p.rotation ? p.rotation->query_heads : 0));
  schedule->choose_threads(static_cast<double>(rows) * cost_per_row(p));
  // A short write fits the cores' caches, and gains more from one item a thread than from balance.
  constexpr int64_t kRowsPerItem = 8192;
  const int64_t items_per_thread = std::clamp<int64_t>(rows / (kRowsPerItem * schedule->threads), 1, 4);
  schedule->phases = {{"write", std::min(p.tokens, schedule->threads * items_per_thread)}};
  return schedule;
}

std::shared_ptr<CompressSchedule> make_schedule(const detail::CompressProblem& p, const Platform& platform) {
  auto schedule = std::make_shared<CompressSchedule>(p.name(), platform);
  p.check_with_allocation();
  schedule->items = p.items();
  double rows_read = 0;
  for (const detail::CompressItem& item : schedule->items)
    rows_read += static_cast<double>(item.tokens.size());
  schedule->choose_threads(rows_read * cost_per_row(p));
  const int64_t sides = p.values.rows ? 2 : 1;
  const int64_t for_threads = ceil_div(2 * schedule->threads, std::max<int64_t>(sides * p.sequences, 1));
  const int64_t blocks =
      std::min(std::max(ceil_div(p.heads, CompressSchedule::kMostHeads), for_threads), p.heads);
  for (int64_t first = 0; first < std::ssize(schedule->items); first += p.heads) {
    for (int64_t block = 0; block < sides * blocks; ++block) {
      const Range heads = even_share(p.heads, blocks, block / sides);
      schedule->blocks.push_back({{first + heads.begin, first + heads.end}, block % sides == 1});
    }
  }
  schedule->phases = {{"compress", std::ssize(schedule->blocks)}};
  return schedule;
}

}  // namespace attnkit::cpu
