#pragma once

#include <memory>
#include <vector>

#include "cpu/schedule/schedule.h"
#include "ops/kv_cache/compress_kv_cache.h"
#include "ops/kv_cache/write_kv_cache.h"

namespace attnkit::cpu {

// A row on its way to a cache with scales for each page.
struct PageRow {
  int64_t slot;
  int64_t head;   // 0 where it stands for all the heads
  int64_t token;  // of the input, or ~i for the mean of item i
};

// The rows of each page that a write touches. Where rows have heads, so do pages.
struct PageRows {
  std::vector<PageRow> rows;
  std::vector<Range> pages;
  int64_t count = 0;  // of the pages
};

// The items of its first phase are even runs of tokens. If it has a second, those are even runs of the heads
// of pages.
struct WriteSchedule : Schedule {
  using Schedule::Schedule;

  // Negative for a token that is skipped or that a later one overwrites, so no two items share a slot.
  std::vector<int64_t> slots;
  PageRows by_page;
};

// The items of its first phase are the blocks. If it has a second, those are even runs of pages.
struct CompressSchedule : Schedule {
  // The keys or the values of neighbouring heads of one sequence.
  struct Block {
    Range items;
    bool of_values;
  };
  static constexpr int64_t kMostHeads = 8;

  using Schedule::Schedule;

  std::vector<detail::CompressItem> items;  // [sequence][head]
  std::vector<Block> blocks;
  PageRows by_page;
};

std::shared_ptr<WriteSchedule> make_schedule(const detail::WriteProblem& problem, const Platform& platform);
std::shared_ptr<CompressSchedule> make_schedule(const detail::CompressProblem& problem,
                                                const Platform& platform);

}  // namespace attnkit::cpu
