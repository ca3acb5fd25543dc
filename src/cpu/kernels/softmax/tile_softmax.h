#pragma once

// The steps between a slice's products. The forward and the backward edit scores with the same code.

#include "cpu/kernels/gemm/tile_gemm.h"
#include "ops/common/score_rule.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// A slice's scores: `rows` rows against `keys` keys.
struct ScoreBlock {
  const detail::ScoreRule& rule;
  int rows;
  int keys;
  bool has_mask;
  Slice mask;  // whose channels are the keys
  // Row r sees key k only if k - r lies in this.
  Range band = {-kTileKeys, kTileKeys};
  // The counters of dropout: each row's and each key's number in the whole call.
  int64_t first_row = 0;
  int64_t row_step = 0;
  int64_t first_key = 0;
};

// One online-softmax state for each row of a slice.
struct RunningSoftmax {
  alignas(kCacheLine) float max[kTileKeys];
  float sum[kTileKeys];
};

// Replaces dot products with weights, relative to each row's new maximum. What a row has added up so far
// has to be multiplied by its decay.
void scores_to_weights(const ScoreBlock& block, Matrix scores, RunningSoftmax& state, float* decays);

// What the backward needs of a row.
struct RowTerms {
  RowTerms(float max, float sum, float delta);

  float max;
  float inverse_sum;
  float delta;  // grad_out . out, less the gradient of lse
};

float dot_rows(const Slice& a, const Slice& b, int row);

// Replaces query . key with the probability, and grad_out . value with the gradient of query . key.
void scores_to_gradients(const ScoreBlock& block, const RowTerms* terms, Matrix scores, Matrix gradients);

}  // namespace attnkit::cpu::ATTNKIT_ISA
