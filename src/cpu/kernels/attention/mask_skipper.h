#pragma once

// Finds the tiles to which a mask leaves some rows only weights of exactly 0. Skipping those changes no bit.

#include "cpu/kernels/attention/online_softmax.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// For one head's tile, whose keys are packed.
template <class Dot>
class MaskScreen {
 public:
  MaskScreen(const AttentionProblem& problem, const Tile& tile, const float* key_panels, int words)
      : p_(problem), tile_(tile), key_panels_(key_panels), words_(words) {}

  bool silences(const Row* rows, int count) {
    float top = 0;
    for (int r = count - 1; r >= 0; --r) {
      // The heads of a token usually share their mask.
      if (r == count - 1 || rows[r].mask != rows[r + 1].mask) top = largest_entry(rows[r]);
      if (top != -kInfinity && !underflows(rows[r], top)) return false;
    }
    return true;
  }

 private:
  // As a term to add. Infinite if one is NaN.
  float largest_entry(const Row& row) const {
    alignas(kCacheLine) float mask[kTileKeys];
    load_mask(p_, tile_, row, mask);
    Vec top = splat(-kInfinity);
    for (int lane = 0; lane < tile_.end; lane += kLanes) {
      const Vec x = load(mask + lane);
      const Vec term = p_.mask.dtype == DType::kBool ? (x != 0 ? Vec{} : splat(-kInfinity)) : x;
      top = max(top, term <= kInfinity ? term : splat(kInfinity));
    }
    return reduce_max(top)[0];
  }

  // A finite mask, such as -10000, hides a key only if no score could make up for it: |q . k| <= |q| |k|.
  bool underflows(const Row& row, float top) {
    constexpr float kUnderflow = -110;
    if (!(top - row.max < kUnderflow) || p_.keys.scale.values || p_.slot_bias || p_.alibi_slopes)
      return false;
    if (key_length_ == 0) key_length_ = longest_column<Dot>(key_panels_, words_, padded(tile_.end) / kLanes);
    return (top + 1.02F * row.query_length * key_length_ * __builtin_fabsf(row.dot_scale)) - row.max <
           kUnderflow;
  }

  const AttentionProblem& p_;
  const Tile& tile_;
  const float* key_panels_;
  int words_;
  float key_length_ = 0;  // until it is needed
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
