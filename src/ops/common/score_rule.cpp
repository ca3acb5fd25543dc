#include "ops/common/score_rule.h"

#include <algorithm>
#include <cmath>

namespace attnkit::detail {

ScoreRule check_score_options(const Checker& checker, const ScoreOptions& options) {
  const double scale =
      options.scale.value_or(1 / std::sqrt(static_cast<double>(options.default_scale_channels)));
  if (!std::isfinite(static_cast<float>(scale))) {
    checker.fail("scale is ", scale, ", but needs to be finite in float32");
  }
  const int64_t window = options.window.value_or(ScoreRule::kUnbounded);
  if (window < 1) checker.fail("window is ", window, ", but needs to be at least 1");
  const double softcap = options.softcap.value_or(0);
  if (!(softcap >= 1e-30 && softcap <= 1e30) && softcap != 0) {
    checker.fail("softcap is ", softcap, ", but needs to be from 1e-30 to 1e30, or 0 for none");
  }
  return {.scale = static_cast<float>(scale),
          .softcap = static_cast<float>(softcap),
          .inverse_softcap = softcap != 0 ? 1 / static_cast<float>(softcap) : 0,
          .band = {1 - std::min(window, ScoreRule::kUnbounded), options.causal ? 1 : ScoreRule::kUnbounded}};
}

}  // namespace attnkit::detail
