#pragma once

// What dense attention's backward pass and Floyd attention share.

#include <array>

#include "cuda/common/score_edits.h"
#include "cuda/common/tile_copy.h"
#include "cuda/runtime/launcher.h"

namespace attnkit::cuda {

// What the backward pass needs of a row.
struct alignas(16) RowTerms {
  float max = 0;           // in the unit of the scores
  float normalizer = 0;    // for fp32 inputs 1 / sum, and for others its logarithm to base 2
  float scaled_delta = 0;  // times the rule's scale
  float delta = 0;         // grad_out . out, less the gradient of lse

  // Of a row whose weights are all 0.
  template <class T>
  static ATTNKIT_DEVICE RowTerms none() {
    return {.normalizer = kIsFloat32<T> ? 0 : -INFINITY};
  }

  // Before dropout.
  template <class T>
  ATTNKIT_DEVICE float probability(float score, const ScoreUnit& unit = {}) const {
    // A forward pass on other kernels may have rounded the largest score down.
    const float below = ptx::at_most_zero(score - max);
    return kIsFloat32<T> ? expf(below) * normalizer : ptx::fast_exp2(fmaf(below, unit.exponent, normalizer));
  }

  // The gradient of q . k. `weight` is the probability times the slope of the score's edits, and `value_dot`
  // is grad_out . v after dropout.
  template <class T>
  ATTNKIT_DEVICE float dot_gradient(float weight, float value_dot, float scale) const {
    return kIsFloat32<T> ? weight * scale * (value_dot - delta)
                         : weight * fmaf(value_dot, scale, -scaled_delta);
  }

  // A mask's entry is the last thing added to its score, so it has the score's own gradient.
  template <class T>
  ATTNKIT_DEVICE float score_gradient(float score, float value_dot) const {
    return score == -INFINITY ? 0 : probability<T>(score) * (value_dot - delta);
  }
};

// The views have four axes of rows, and then any channels.
struct RowTermSources {
  std::array<int64_t, 4> shape;
  int channels;
  float scale;
  ScoreUnit unit;
  View out, grad_out, max, sum, grad_lse;
};

// Queues a kernel that computes them, dense and in the order of `shape`.
const RowTerms* launch_row_terms(const RowTermSources& sources, Launcher& launcher);

// One warp writes rows of a tile, each times its factor. `line_of` gives a row's whole place.
template <class LineOf, class FactorOf>
ATTNKIT_DEVICE void write_tile(Tile<float> tile, int rows, Chunk chunk, LineOf line_of, FactorOf factor_of) {
#pragma unroll 1
  for (int row = lane_index() / kRowThreads; row < rows; row += kWarp / kRowThreads) {
    const Line line = line_of(row);
#pragma unroll 1
    for (int c = lane_index() % kRowThreads * kRun; c < chunk.width; c += kRowThreads * kRun) {
      Floats<kRun> x = Floats<kRun>::load<float>(tile.at(row, c));
#pragma unroll
      for (float& value : x.at) value *= factor_of(row);
      line.run(chunk.first + c).store(x);
    }
  }
}

}  // namespace attnkit::cuda
