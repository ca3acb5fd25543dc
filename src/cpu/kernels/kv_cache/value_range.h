#pragma once

#include "cpu/kernels/base.h"
#include "ops/kv_cache/code_range.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using detail::CodeRange;

// The least and the greatest of some values, lane by lane.
struct ValueRange {
  Vec low = splat(kInfinity);
  Vec high = splat(-kInfinity);
  Vec spoiled = {};  // NaN once a value was not finite, and until then 0

  void add(Vec x) {
    low = min(x, low);
    high = max(x, high);
    spoiled += x * 0.0F;
  }

  Vec middle() const { return low * 0.5F + high * 0.5F; }

  // The scale that spreads this share of the range over the codes. It is NaN for a range that is not finite.
  Vec scale(const CodeRange& codes, float share = 1) const {
    const Vec least = max(max(abs(low), abs(high)) * detail::kLeastRelativeScale, splat(detail::kLeastScale));
    const Vec step = max((high * 0.5F - low * 0.5F) * share / (codes.steps / 2), least);
    return step + (spoiled + step * 0.0F);
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
