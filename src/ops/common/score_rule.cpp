#include "ops/common/score_rule.h"

#include <algorithm>
#include <cmath>

namespace attnkit::detail {

float check_scale(const Checker& checker, std::optional<double> scale, int64_t channels) {
  const double value = scale.value_or(1 / std::sqrt(static_cast<double>(channels)));
  if (!std::isfinite(static_cast<float>(value))) {
    checker.fail("scale is ", value, ", but needs to be finite in float32");
  }
  return static_cast<float>(value);
}

float check_softcap(const Checker& checker, std::optional<double> softcap) {
  const double value = softcap.value_or(0);
  if (!(value >= 1e-30 && value <= 1e30) && value != 0) {
    checker.fail("softcap is ", value, ", but needs to be from 1e-30 to 1e30, or 0 for none");
  }
  return static_cast<float>(value);
}

int64_t check_window(const Checker& checker, std::optional<int64_t> window) {
  if (window && *window < 1) checker.fail("window is ", *window, ", but needs to be at least 1");
  return std::min(window.value_or(0), 2 * kMaxLength);
}

}  // namespace attnkit::detail
