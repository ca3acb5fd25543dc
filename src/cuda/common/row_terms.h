#pragma once

// What dense attention's backward pass and Floyd attention share.

#include <array>

#include "cuda/common/tiles.h"
#include "cuda/runtime/launcher.h"
#include "ops/common/score_rule.h"

namespace attnkit::cuda {

struct Score {
  float value;
  float slope;  // by the dot product
};

// `mask` is the address of the entry, or null.
ATTNKIT_DEVICE Score score_of(const detail::ScoreRule& rule, float dot, const std::byte* mask,
                              DType mask_dtype) {
  Score score{dot * rule.scale, rule.scale};
  if (rule.softcap != 0) {
    const float capped = tanhf(score.value / rule.softcap);
    score = {capped * rule.softcap, rule.scale * fmaf(-capped, capped, 1)};
  }
  if (mask == nullptr) return score;
  const float entry = load_number(mask, mask_dtype);
  if (mask_dtype != DType::kBool) return {entry == -INFINITY ? entry : score.value + entry, score.slope};
  if (rule.mask_excludes) return entry != 0 ? Score{rule.excluded_score, 0} : score;
  return {entry != 0 ? score.value : -INFINITY, score.slope};
}

// What the backward pass needs of a row.
struct alignas(16) RowTerms {
  float max;
  float inverse_sum;
  float delta;  // grad_out . out, less the gradient of lse

  // Replaces `dot`, with the query, by its gradient, and `value_dot`, with grad_out, by the probability.
  template <class T>
  ATTNKIT_DEVICE void differentiate(Score score, float gain, float& dot, float& value_dot) const {
    // A forward pass on other kernels may have rounded the largest score down.
    const float below = score.value - max;
    const float probability = exp_for<T>(below > 0 ? 0 : below) * inverse_sum;
    dot = probability * score.slope * fmaf(value_dot, gain, -delta);
    value_dot = probability * gain;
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
ATTNKIT_DEVICE void write_tile(Tile<float> tile, int rows, Slab slab, LineOf line_of, FactorOf factor_of) {
  const Team team{lane_index(), kWarp};
#pragma unroll 1
  for (int row = team.first_row(); row < rows; row += team.row_step()) {
#pragma unroll 1
    for (int c = team.first_piece() * kRun; c < slab.width; c += Team::kRowThreads * kRun) {
      Floats<kRun> x = Floats<kRun>::load<float>(tile.at(row, c));
#pragma unroll
      for (float& value : x.at) value *= factor_of(row);
      line_of(row).run(slab.first + c).store(x);
    }
  }
}

}  // namespace attnkit::cuda
