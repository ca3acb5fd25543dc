#include "cuda/common/row_terms.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;

struct Arguments : RowTermSources {
  int64_t rows;
  RowTerms* terms;
};

// The least dot product whose score rounds to at least `score`. The row's largest is then not below it, and
// has exactly the weight that it had in the forward pass, however huge it is.
ATTNKIT_DEVICE float in_unit(float score, const ScoreUnit& unit) {
  if (!unit.is_dot) return score;
  float dot = nextafterf(score / unit.size, INFINITY);
  for (int step = 0; step < 4 && nextafterf(dot, -INFINITY) * unit.size >= score; ++step)
    dot = nextafterf(dot, -INFINITY);
  return dot;
}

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
  const float inverse_sum = sum == 0 ? 0 : 1 / sum;
  const float delta = dot - statistic(a.grad_lse);
  a.terms[row] = {.max = larger(in_unit(statistic(a.max), a.unit), kNoMaximum),
                  .normalizer = a.grad_out.dtype == DType::kFloat32 ? inverse_sum : log2f(inverse_sum),
                  .scaled_delta = delta * a.scale,
                  .delta = delta};
}

}  // namespace

const RowTerms* launch_row_terms(const RowTermSources& sources, Launcher& launcher) {
  const int64_t rows = sources.shape[0] * sources.shape[1] * sources.shape[2] * sources.shape[3];
  const Arguments arguments{sources, rows, launcher.allocate<RowTerms>(rows)};
  launcher.launch(find_row_terms, ceil_div(rows * kRowLanes, kThreads), kThreads, 0, arguments);
  return arguments.terms;
}

}  // namespace attnkit::cuda
