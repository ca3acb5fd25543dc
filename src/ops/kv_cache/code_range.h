#pragma once

// The numbers by which a write chooses scales and zero points. docs/formats.md gives the rules.

#include "ops/kv_cache/kv_format.h"

namespace attnkit::detail {

// The codes of an integer encoding.
struct CodeRange {
  [[gnu::always_inline]] constexpr explicit CodeRange(Encoding encoding)
      : most(traits_of(encoding).largest_code),
        least(-most - 1),
        steps(most - least),
        fits(traits_of(encoding).bits < 8 ? kMostFits : 1) {}

  static constexpr int kMostFits = 4;
  // A fit narrows a channel's range by this much more than the one before it.
  static constexpr float kShrink = 0.04F;

  float most;
  float least;
  float steps;
  // How many ranges are tried for a whole page. With few codes, clipping the extremes pays for a finer step.
  int fits;
};

// A chosen scale is at least this share of the largest magnitude, which bounds the zero point, and at least
// the least scale, so that 0 can mark a page that holds nothing.
inline constexpr float kLeastRelativeScale = 0x1p-16F;
inline constexpr float kLeastScale = 0x1p-100F;

// A page without residuals loses accuracy each time that it is rounded again, so its range grows by this
// share more than it has to.
inline constexpr float kHeadroom = 0.125F;

// A residual counts this many to the step between two codes.
inline constexpr float kResidualsPerStep = 256;
inline constexpr DType kResidualType = DType::kInt8;

}  // namespace attnkit::detail
