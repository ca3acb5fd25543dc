#pragma once

#include <optional>

#include "ops/checker.h"

namespace attnkit::detail {

inline constexpr DTypes kMaskTypes = {DType::kBool, DType::kFloat32, DType::kFloat16, DType::kBFloat16};

// How a training operator turns a dot product into a weight.
struct ScoreRule {
  float scale = 1;
  float softcap = 0;  // 0 for none
  bool mask_excludes = false;
  float excluded_score = 0;
  // A weight is dropped where its 32 random bits are below the threshold, and otherwise takes the gain.
  uint32_t drop_threshold = 0;
  float kept_gain = 1;
  uint64_t seed = 0;

  bool drops() const { return drop_threshold != 0; }
};

// By default 1 / sqrt(channels).
float check_scale(const Checker& checker, std::optional<double> scale, int64_t channels);
// 0 for none.
float check_softcap(const Checker& checker, std::optional<double> softcap);
// 0 for none.
int64_t check_window(const Checker& checker, std::optional<int64_t> window);

}  // namespace attnkit::detail
