// merge_attention and ring_attention_update: a few lanes for each row.

#include "cuda/runtime/entry_points.h"

namespace attnkit::cuda {
namespace {

using detail::MergeProblem;
using Part = detail::MergeState::Part;

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;
constexpr int kLastAxis = MergeProblem::kLastAxis;

struct Merge {
  MergeProblem p;
  Faults faults;
};

class Row {
 public:
  ATTNKIT_DEVICE Row(const MergeProblem& p, int64_t row) : p_(p), exists_(row < p.rows()) {
#pragma unroll
    for (int axis = kLastAxis; axis >= 0; --axis)
      index_[axis] = p.shape[axis] > 1 ? peel(row, p.shape[axis]) : 0;
    if (!exists_ || !p.sequence_starts) return;
    const int64_t token = index_[kLastAxis - 1];
    const Range sequence = p.sequences > 0 ? p.sequence_of(token) : Range{};
    exists_ = sequence.begin >= 0 && sequence.begin <= token && token < sequence.end &&
              sequence.end <= p.shape[kLastAxis - 1];
    if (exists_) head_major_ = p.head_major_row(sequence, token, index_[kLastAxis]);
  }

  ATTNKIT_DEVICE bool exists() const { return exists_; }

  ATTNKIT_DEVICE Line output(const Part& part) const {
    return {start_of(part), part.dtype, part.inner_stride, p_.channels};
  }

  ATTNKIT_DEVICE float& statistic(const Part& part, int64_t copy = 0) const {
    std::byte* first =
        p_.sequence_starts ? part.data + head_major_ * part.strides[kLastAxis] : start_of(part);
    return element<float>(first + copy * part.inner_stride);
  }

 private:
  ATTNKIT_DEVICE std::byte* start_of(const Part& part) const {
    return part.at(index_[0], index_[1], index_[2], index_[3]) + index_[4] * part.strides[4];
  }

  const MergeProblem& p_;
  bool exists_;
  int64_t index_[View::kAxes];
  int64_t head_major_ = 0;
};

ATTNKIT_DEVICE void check_sequence_starts(const Merge& m) {
  const View& starts = m.p.sequence_starts;
  for (int64_t i = thread_index(); i <= m.p.sequences; i += kThreads) {
    const int64_t start = starts.integer(i);
    const bool rises = i == 0 ? start == 0 : start >= starts.integer(i - 1);
    if (!rises || (i == m.p.sequences && start != m.p.shape[kLastAxis - 1]))
      m.faults.report(Fault::kSequenceStart, i, start);
  }
}

__global__ void __launch_bounds__(kThreads, 4) merge_rows(const __grid_constant__ Merge m) {
  const MergeProblem& p = m.p;
  if (blockIdx.x == 0 && p.sequence_starts) check_sequence_starts(m);
  const Row row(p, grid_thread_index() / kRowLanes);
  const auto read = [&](const Part& part) { return part && row.exists() ? row.statistic(part) : 1; };
  const float first_max = read(p.first.max);
  const float second_max = read(p.second.max);
  const float max = fmaxf(fmaxf(first_max, second_max), kNoMaximum);
  const float first = expf(first_max - max) * read(p.first.sum);
  const float second = expf(second_max - max) * read(p.second.sum);
  const float sum = first + second;
  __syncwarp();  // the result may take the place of what other lanes have just read
  if (!row.exists()) return;

  // Without sums the larger share is exactly 1. Adding sum * 0 carries a NaN from either side.
  const float top = p.result.sum ? max : max + log1pf(fminf(first, second));
  for (int64_t copy = thread_index() % kRowLanes; copy < p.copies; copy += kRowLanes) {
    row.statistic(p.result.max, copy) = sum == 0 ? -INFINITY : top + sum * 0;
    if (p.result.sum) row.statistic(p.result.sum, copy) = sum;
  }
  const float first_weight = sum == 0 ? 0 : first / sum;
  const float second_weight = sum == 0 ? 0 : second / sum;
  for (int64_t c = thread_index() % kRowLanes * kRun; c < p.channels; c += kRowLanes * kRun) {
    Floats<kRun> x = row.output(p.first.out).run(c).load();
    const Floats<kRun> y = row.output(p.second.out).run(c).load();
    // A side whose weight is 0 is left out, so that its output may hold anything.
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      x.at[i] = fmaf(first_weight != 0 ? x.at[i] : 0, first_weight,
                     second_weight != 0 ? y.at[i] * second_weight : 0);
    }
    row.output(p.result.out).run(c).store(x);
  }
}

}  // namespace

template <>
void launch(const MergeProblem& p, Launcher& launcher) {
  launcher.launch(merge_rows, larger(ceil_div(p.rows() * kRowLanes, kThreads), 1), kThreads, 0,
                  Merge{p, launcher.faults()});
}

}  // namespace attnkit::cuda
