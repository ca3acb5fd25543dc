#pragma once

// What dense attention's backward pass and Floyd attention share.

#include <array>

#include "cuda/common/score_edits.h"
#include "cuda/common/tiles.h"
#include "cuda/runtime/launcher.h"

namespace attnkit::cuda {

// What the backward pass needs of a row.
struct alignas(16) RowTerms {
  float max;
  float inverse_sum;
  float delta;  // grad_out . out, less the gradient of lse

  // Replaces `dot`, which is q . k, with its gradient, and `value_dot`, which is grad_out . v after
  // dropout, with the probability before dropout.
  template <class T>
  ATTNKIT_DEVICE void differentiate(Score score, float& dot, float& value_dot) const {
    // A forward pass on other kernels may have rounded the largest score down.
    const float below = score.value - max;
    const float probability = exp_for<T>(below > 0 ? 0 : below) * inverse_sum;
    dot = probability * score.slope * (value_dot - delta);
    value_dot = probability;
  }

  // A mask's entry is the last thing added to its score, so it has the score's own gradient.
  template <class T>
  ATTNKIT_DEVICE float mask_gradient(Score score, float value_dot) const {
    float gradient = 0;
    differentiate<T>({score.value, 1}, gradient, value_dot);
    return score.value == -INFINITY ? 0 : gradient;
  }
};

// The views have four axes of rows, and then any channels.
struct RowTermSources {
  std::array<int64_t, 4> shape;
  int channels;
  View out, grad_out, max, sum, grad_lse;
};

// Queues a kernel that computes them, dense and in the order of `shape`.
const RowTerms* launch_row_terms(const RowTermSources& sources, Launcher& launcher);

// One warp writes rows of a tile, each times its factor. `line_of` gives a row's whole place.
template <class LineOf, class FactorOf>
ATTNKIT_DEVICE void write_tile(Tile<float> tile, int rows, Chunk chunk, LineOf line_of, FactorOf factor_of) {
  const Team team{lane_index(), kWarp};
#pragma unroll 1
  for (int row = team.first_row(); row < rows; row += team.row_step()) {
#pragma unroll 1
    for (int c = team.first_vector() * kRun; c < chunk.width; c += Team::kRowThreads * kRun) {
      Floats<kRun> x = Floats<kRun>::load<float>(tile.at(row, c));
#pragma unroll
      for (float& value : x.at) value *= factor_of(row);
      line_of(row).run(chunk.first + c).store(x);
    }
  }
}

}  // namespace attnkit::cuda
