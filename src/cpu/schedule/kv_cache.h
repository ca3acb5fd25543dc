#pragma once

#include <memory>
#include <vector>

#include "cpu/schedule/schedule.h"
#include "ops/kv_cache/compress_kv_cache.h"
#include "ops/kv_cache/write_kv_cache.h"

namespace attnkit::cpu {

// It has one phase, whose items are even runs of tokens.
struct WriteSchedule : Schedule {
  using Schedule::Schedule;

  // Negative for a token that is skipped or that a later one overwrites, so no two items share a slot.
  std::vector<int64_t> slots;
};

// It has one phase, whose items are the blocks.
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
};

std::shared_ptr<WriteSchedule> make_schedule(const detail::WriteProblem& problem, const Platform& platform);
std::shared_ptr<CompressSchedule> make_schedule(const detail::CompressProblem& problem,
                                                const Platform& platform);

}  // namespace attnkit::cpu
