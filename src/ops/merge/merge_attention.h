#pragma once

#include <array>
#include <memory>

#include "attnkit/merge_attention.h"
#include "cpu/schedule/schedule.h"
#include "ops/common/checker.h"

namespace attnkit::detail {

// The views' axes are those of the rows.
struct MergeState {
  struct Part : View {
    int64_t inner_stride = 0;  // between channels, or between a statistic's copies
  };

  Part out;
  Part max;  // or the log-sum-exp, if there is no sum
  Part sum;
};

// A checked call.
struct MergeProblem {
  static constexpr int kLastAxis = View::kAxes - 1;

  std::string_view name() const { return op; }

  std::string_view op;
  std::array<int64_t, View::kAxes> shape{1, 1, 1, 1, 1};  // of the rows
  int64_t channels = 0;
  int64_t copies = 1;
  MergeState first;
  MergeState second;
  MergeState result;
  // For head-major statistics, whose last two axes are then the tokens and the heads.
  View sequence_starts;
  int64_t sequences = 0;

  constexpr int64_t rows() const { return shape[0] * shape[1] * shape[2] * shape[3] * shape[4]; }

  // Where head-major statistics keep a row.
  constexpr int64_t head_major_row(Range sequence, int64_t token, int64_t head) const {
    return sequence.begin * shape[kLastAxis] + head * sequence.size() + token - sequence.begin;
  }

  ATTNKIT_HOST_DEVICE Range sequence_of(int64_t token) const {
    int64_t low = 0;
    for (int64_t high = sequences; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (sequence_starts.integer(middle) <= token ? low : high) = middle;
    }
    return {sequence_starts.integer(low), sequence_starts.integer(low + 1)};
  }

  template <class Visit>
  void for_each_plan_key(Memory /*memory*/, Visit visit) const {
    visit(rows());
    visit(channels);
  }
};

MergeProblem make_problem(const MergeAttention& op, Memory memory = Memory::kHost);
MergeProblem make_problem(const RingAttentionUpdate& op, Memory memory = Memory::kHost);

struct MergeSchedule : Schedule {
  using Schedule::Schedule;
  double cost(int /*phase*/, int64_t item) const override {
    return static_cast<double>(rows.tile(item).size());
  }

  Tiling rows;  // a tile is an item
};

std::shared_ptr<MergeSchedule> make_schedule(const MergeProblem& problem, const Platform& platform);

}  // namespace attnkit::detail
