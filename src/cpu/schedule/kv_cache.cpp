#include "cpu/schedule/kv_cache.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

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

PageRows group_by_page(std::vector<PageRow> rows, const detail::Cache& cache) {
  const auto head_of = [&](const PageRow& row) { return cache.heads == 1 ? 0 : row.head; };
  const auto page_of = [&](const PageRow& row) { return std::pair(head_of(row), row.slot / cache.slots); };
  std::ranges::sort(rows, {}, [&](const PageRow& row) { return std::pair(head_of(row), row.slot); });
  std::vector<Range> pages;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    if (row == 0 || page_of(rows[row]) != page_of(rows[row - 1])) pages.push_back({row, row});
    ++pages.back().end;
  }
  const int64_t count = std::ssize(pages);
  return {std::move(rows), std::move(pages), count};
}

PageRows rows_by_page(const detail::WriteProblem& p, const std::vector<int64_t>& slots) {
  std::vector<PageRow> rows;
  for (int64_t token = 0; token < p.tokens; ++token) {
    if (slots[token] >= 0) rows.push_back({slots[token], 0, token});
  }
  return group_by_page(std::move(rows), p.keys.cache);
}

PageRows rows_by_page(const detail::CompressProblem& p, const std::vector<detail::CompressItem>& items) {
  std::vector<PageRow> rows;
  for (int64_t index = 0; index < std::ssize(items); ++index) {
    const detail::CompressItem& item = items[index];
    int64_t slot = item.first_slot;
    for (int64_t token = item.tokens.begin; token < item.tokens.end; ++token) {
      const bool is_mean = !item.merged.empty() && token == item.merged.begin;
      rows.push_back({slot++, item.head, is_mean ? ~index : token});
      if (is_mean) token = item.merged.end - 1;
    }
  }
  return group_by_page(std::move(rows), p.keys.cache);
}

void check_residuals_are_apart(const detail::WriteProblem& p, const PageRows& by_page) {
  std::vector<std::pair<int64_t, int64_t>> owners;
  for (const Range rows : by_page.pages) {
    const int64_t page = by_page.rows[rows.begin].slot / p.keys.cache.slots;
    if (p.residuals_of(page) >= 0) owners.emplace_back(p.residuals_of(page), page);
  }
  std::ranges::sort(owners);
  const auto twice = std::ranges::adjacent_find(owners, {}, [](const auto& owner) { return owner.first; });
  if (twice == owners.end()) return;
  detail::Checker(p.name()).fail("residual_pages[", twice[1].second, "] is ", twice->first,
                                 ", but needs to differ from residual_pages[", twice->second, "]");
}

// The phase that writes this many heads of pages.
Phase page_phase(int64_t heads, int threads) {
  constexpr int64_t kItemsPerThread = 4;
  return {"write pages", std::min(heads, threads * kItemsPerThread)};
}

}  // namespace

std::shared_ptr<WriteSchedule> make_schedule(const detail::WriteProblem& p, const Platform& platform) {
  auto schedule = std::make_shared<WriteSchedule>(p.name(), platform);
  schedule->slots.resize(p.tokens);
  for (int64_t token = 0; token < p.tokens; ++token) schedule->slots[token] = p.slots.integer(token);
  drop_overwritten(schedule->slots);

  const int64_t rows = p.tokens * (p.heads + (p.rotation ? p.rotation->query_heads : 0));
  if (p.by_pages()) {
    schedule->by_page = rows_by_page(p, schedule->slots);
    check_residuals_are_apart(p, schedule->by_page);
  }
  // One new row may move all the codes of its page.
  const int64_t page_heads = schedule->by_page.count * p.heads;
  const double page_rows = static_cast<double>(page_heads) * static_cast<double>(p.keys.cache.slots);
  schedule->choose_threads((static_cast<double>(rows) + page_rows) * cost_per_row(p));
  // A short write fits the cores' caches, and gains more from one item a thread than from balance.
  constexpr int64_t kRowsPerItem = 8192;
  const int64_t items_per_thread = std::clamp<int64_t>(rows / (kRowsPerItem * schedule->threads), 1, 4);
  schedule->phases = {{"write", std::min(p.tokens, schedule->threads * items_per_thread)}};
  if (p.by_pages()) schedule->phases.push_back(page_phase(page_heads, schedule->threads));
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
  if (p.by_pages()) {
    schedule->by_page = rows_by_page(p, schedule->items);
    schedule->phases.push_back(page_phase(schedule->by_page.count, schedule->threads));
  }
  return schedule;
}

}  // namespace attnkit::cpu
