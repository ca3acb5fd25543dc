#pragma once

// The steps between the GEMMs of a training operator's tile: the online softmax, and its gradient.

#include "cpu/kernels/gemm/tile_io.h"
#include "cpu/kernels/softmax/score_edits.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The scores of some rows at neighbouring positions against a tile of keys.
struct ScoreBlock {
  // `first` is for row 0, and the rows' masks lie `mask_stride` bytes apart.
  ScoreBlock(const ScoreRule& rule, const RowRule& first, int64_t mask_stride, int rows, Range keys,
             const Visibility& visible, int lanes)
      : rows(rows),
        keys(static_cast<int>(keys.size())),
        tile(rule, visible, keys, lanes),
        first_(first),
        mask_stride_(mask_stride) {}

  RowRule row(int64_t index) const {
    RowRule own = first_;
    if (tile.kind == TileKind::kPlain) return own;
    own.position += index;
    if (row_keys != nullptr) own.keys = row_keys[index];
    own.mask += index * mask_stride_;
    return own;
  }

  float dot_scale() const { return first_.dot_scale; }

  // The block's entries of the mask, for prefetching.
  TileView mask_entries() const {
    const detail::Mask& mask = tile.rule.mask;
    return {const_cast<std::byte*>(first_.mask) + tile.keys.begin * mask.key_stride,
            mask_stride_,
            mask.key_stride,
            mask.rows.dtype,
            rows,
            keys};
  }

  int rows;
  int keys;
  TileRule tile;
  // Dropout numbers row r as first_row_number + r * row_number_step within the whole call.
  int64_t first_row_number = 0;
  int64_t row_number_step = 0;
  const Range* row_keys = nullptr;  // those that each row sees; without it all see row 0's

 private:
  RowRule first_;
  int64_t mask_stride_;
};

// One online-softmax state for each row of a tile.
struct RunningSoftmax {
  alignas(kCacheLine) float max[kTileKeys];
  float sum[kTileKeys];
  float rounded_sum[kTileKeys];  // of the weights as bf16, where the PV product rounds them
};

// Replaces dot products with weights, relative to each row's new maximum and packed as the A of a GEMM on
// these operands. What a row has added up so far has to be multiplied by its decay.
void scores_to_weights(const ScoreBlock& block, Operands operands, Matrix scores, RunningSoftmax& state,
                       bool rounds_weights, float* decays);

// What the backward pass needs of a row.
struct RowTerms {
  RowTerms() = default;
  RowTerms(float max, float sum, float delta)
      : max(max < detail::kNoMaximum ? detail::kNoMaximum : max),
        inverse_sum(sum == 0 ? 0 : 1 / sum),
        delta(delta) {}

  float max;
  float inverse_sum;
  float delta;  // grad_out . out, less the gradient of lse
};

// Replaces query . key with the probability, and grad_out . value with the gradient of query . key. It adds
// the gradient of each edited score to `mask_sums`, if that has data.
void scores_to_gradients(const ScoreBlock& block, const RowTerms* terms, Matrix scores, Matrix gradients,
                         Matrix mask_sums);

}  // namespace attnkit::cpu::ATTNKIT_ISA
