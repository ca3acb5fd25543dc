#pragma once

// Finds the tiles in which a mask leaves some rows only weights of exactly 0. Skipping those changes no bit.

#include "cpu/kernels/attention/online_softmax.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// It serves one head's tile on the prefill path.
template <class Gemm>
class MaskSkipper {
 public:
  MaskSkipper(const AttentionProblem& problem, const PackedB& keys)
      : keys_(keys),
        has_mask_(problem.rule.has(ScoreEdit::kMask)),
        // The packed keys' norms say nothing of a quantised cache's scales.
        norms_bound_scores_(problem.rule.scores_are_bounded_by_dots() && !problem.keys.format.quantized()) {}

  bool can_skip_tile(const TileRule& tile, const Row* rows, int count) {
    if (!has_mask_) return false;
    float top = 0;
    for (int r = count - 1; r >= 0; --r) {
      // The heads of a token usually share their mask.
      if (r == count - 1 || rows[r].rule.mask != rows[r + 1].rule.mask) top = largest_term(tile, rows[r]);
      if (top != -kInfinity && !underflows(rows[r], top)) return false;
    }
    return true;
  }

 private:
  // The most that the mask adds to any of the row's scores. It is infinite if an entry is NaN.
  static float largest_term(const TileRule& tile, const Row& row) {
    alignas(kCacheLine) float entries[kTileKeys];
    prefetch_next_mask(tile, row);
    tile.load_mask(row.rule, entries);
    Vec top = splat(-kInfinity);
    for (int lane = 0; lane < tile.keys.size(); lane += kLanes) {
      Vec term{};
      apply_mask<1>(
          tile.rule.mask, [&](int /*v*/) { return load(entries + lane); }, &term);
      top = max(top, term <= kInfinity ? term : splat(kInfinity));
    }
    return reduce_max(top)[0];
  }

  // A finite mask, such as -10000, hides a key only if no score could make up for it: |q . k| <= |q| |k|.
  bool underflows(const Row& row, float top) {
    if (!(top - row.max < kUnderflow) || !norms_bound_scores_) return false;
    if (key_norm_ == 0) key_norm_ = Gemm::largest_column_norm(keys_);
    return (top + 1.02F * row.query_norm * key_norm_ * __builtin_fabsf(row.rule.dot_scale)) - row.max <
           kUnderflow;
  }

  PackedB keys_;
  bool has_mask_;
  bool norms_bound_scores_;
  float key_norm_ = 0;  // 0 until it is needed
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
