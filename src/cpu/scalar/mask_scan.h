#pragma once

// Finds the keys that a row of a mask leaves, so that padding and other documents cost no arithmetic.

#include "ops/common/score_rule.h"

namespace attnkit::cpu {

// What a row of a mask does to some keys.
struct MaskSpan {
  // The keys before and after these are false, or lowered so far that their weights are almost surely 0.
  detail::Range keys;
  // The most that the mask adds to those others. Where it is finite, a large score could still make up for
  // it, which the caller has to rule out.
  float floor;
  bool is_plain;  // whether the mask changes no score of `keys`
};

// `row` is the entry of key 0. The time is that of reading the hidden ends, and `keys` too if they are plain.
MaskSpan scan_mask_row(const detail::Mask& mask, const std::byte* row, detail::Range keys);

}  // namespace attnkit::cpu
