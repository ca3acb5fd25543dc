#include "cuda/common/row_terms.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;

struct Arguments : RowTermSources {
  int64_t rows;
  RowTerms* terms;
};

__global__ void __launch_bounds__(kThreads, 4) find_row_terms(const __grid_constant__ Arguments a) {
  const int64_t row = grid_thread_index() / kRowLanes;
  int64_t i = smaller(row, a.rows - 1);
  const int64_t l = peel(i, a.shape[3]);
  const int64_t k = peel(i, a.shape[2]);
  const int64_t j = peel(i, a.shape[1]);
  const auto line = [&](const View& view) {
    return Line{view.at(i, j, k, l), view.dtype, view.strides[4], a.channels};
  };
  const auto statistic = [&](const View& view) { return view ? element<float>(view.at(i, j, k, l)) : 0; };
  float dot = 0;
  for (int c = thread_index() % kRowLanes * kRun; c < a.channels; c += kRowLanes * kRun) {
    const Floats<kRun> x = line(a.out).run(c).load();
    const Floats<kRun> y = line(a.grad_out).run(c).load();
#pragma unroll
    for (int e = 0; e < kRun; ++e) dot = fmaf(x.at[e], y.at[e], dot);
  }
  dot = sum_of_lanes<kRowLanes>(dot);
  if (row >= a.rows || thread_index() % kRowLanes != 0) return;
  const float sum = statistic(a.sum);
  a.terms[row] = {larger(statistic(a.max), kNoMaximum), sum == 0 ? 0 : 1 / sum, dot - statistic(a.grad_lse)};
}

}  // namespace

const RowTerms* launch_row_terms(const RowTermSources& sources, Launcher& launcher) {
  const int64_t rows = sources.shape[0] * sources.shape[1] * sources.shape[2] * sources.shape[3];
  const Arguments arguments{sources, rows, launcher.allocate<RowTerms>(rows)};
  launcher.launch(find_row_terms, ceil_div(rows * kRowLanes, kThreads), kThreads, 0, arguments);
  return arguments.terms;
}

}  // namespace attnkit::cuda
