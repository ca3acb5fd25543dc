#pragma once

#include <array>

#include "attnkit/merge_attention.h"
#include "ops/common/checker.h"

namespace attnkit::detail {

// An attention result with its softmax statistics. Each view has the axes of the problem's rows.
struct MergeState {
  struct Part : View {
    int64_t inner_stride = 0;  // between channels, or between a statistic's copies
  };

  Part out;
  Part max;  // or the log-sum-exp, if there is no sum
  Part sum;
};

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

  // Returns the index under which head-major statistics keep a row.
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

}  // namespace attnkit::detail
