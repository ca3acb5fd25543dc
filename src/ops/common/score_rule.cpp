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
  const int64_t lookahead = options.lookahead.value_or(options.causal ? 0 : ScoreRule::kUnbounded);
  if (lookahead < 0) checker.fail("lookahead is ", lookahead, ", but needs to be at least 0");
  if (lookahead > 0 && options.causal) {
    checker.fail("lookahead is ", lookahead, ", but needs causal to be false");
  }
  const double softcap = options.softcap.value_or(0);
  if (!(softcap >= 1e-30 && softcap <= 1e30) && softcap != 0) {
    checker.fail("softcap is ", softcap, ", but needs to be from 1e-30 to 1e30, or 0 for none");
  }
  return {.scale = static_cast<float>(scale),
          .softcap = static_cast<float>(softcap),
          .inverse_softcap = softcap != 0 ? 1 / static_cast<float>(softcap) : 0,
          .band = {1 - std::min(window, ScoreRule::kUnbounded),
                   1 + std::min(lookahead, ScoreRule::kUnbounded - 1)}};
}

View check_alibi_slopes(Checker& checker, const std::optional<Tensor>& slopes, Axis sequences, Axis heads) {
  if (!slopes) return {};
  if (slopes->shape.rank() == 2)
    return checker.exact("alibi_slopes", *slopes, kFloatTypes, {sequences, heads});
  return checker.exact("alibi_slopes", *slopes, kFloatTypes, {heads}).unsqueezed();
}

Dropout check_dropout(Checker& checker, double chance, const std::optional<Tensor>& seed) {
  if (!(chance >= 0 && chance <= 1)) checker.fail("dropout is ", chance, ", but needs to be from 0 to 1");
  if (chance > 0 && !seed) checker.fail("seed is missing, but dropout needs it");
  return {.threshold = static_cast<uint32_t>(std::round(chance * UINT32_MAX)),
          .kept_gain = chance < 1 ? static_cast<float>(1 / (1 - chance)) : 0,
          .seed = checker.exact("seed", seed, {DType::kInt64}, {})};
}

MaskGradient check_mask_gradient(Checker& checker, const Tensor& gradient, const std::optional<Tensor>& mask,
                                 std::initializer_list<int> axes) {
  if (!mask || mask->dtype == DType::kBool) checker.fail("grad_mask is given, but needs a float mask");
  checker.admit("grad_mask", gradient, {DType::kFloat32});
  if (!std::ranges::equal(gradient.shape, mask->shape)) {
    checker.fail("grad_mask has shape ", gradient.shape, ", but needs the mask's ", mask->shape);
  }
  MaskGradient checked{view_of(gradient), {1, 1, 1, 1, 1}};
  checked.entries.strides = {};
  const int* places = axes.end() - gradient.shape.rank();
  for (int axis = 0; axis < gradient.shape.rank(); ++axis) {
    checked.entries.strides[places[axis]] = byte_stride(gradient, axis);
    checked.sizes[places[axis]] = gradient.shape[axis];
  }
  return checked;
}

}  // namespace attnkit::detail
