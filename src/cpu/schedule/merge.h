#pragma once

#include <memory>

#include "cpu/schedule/schedule.h"
#include "ops/merge/merge_attention.h"

namespace attnkit::cpu {

struct MergeSchedule : Schedule {
  using Schedule::Schedule;
  double cost(int /*phase*/, int64_t item) const override {
    return static_cast<double>(rows.tile(item).size());
  }

  Tiling rows;  // each tile is an item
};

std::shared_ptr<MergeSchedule> make_schedule(const detail::MergeProblem& problem, const Platform& platform);

}  // namespace attnkit::cpu
