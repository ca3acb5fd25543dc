#pragma once

// The step between the two products: it turns one row's dot products with a tile of keys into the
// weights of their values. Every option that changes a score is an edit here, made in registers.

#include "cpu/kernels/attention/kv_tile.h"
#include "cpu/kernels/formats/rows.h"
#include "cpu/kernels/softmax/softmax_state.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// What a row carries from tile to tile. The sums are kept lane by lane until the end.
struct Row {
  Vec sum;
  Vec zero_sum;  // of weight * per-token zero point, or of the weights alone for a per-channel one
  float max;
  float dot_scale;   // from the product's result to a score
  float bias_scale;  // from a slot's bias to a score
  float key_offset;  // the query's product with the keys' zero point
  float slope;
  float probability_scale;  // 0 to choose one for each tile
  float query_length;       // at least; only beside a mask
  int64_t position;
  Range keys;
  const std::byte* mask;
};

// A row's mask over a tile. The next tile's is prefetched.
[[gnu::always_inline]] inline void load_mask(const AttentionProblem& p, const Tile& tile, const Row& row,
                                             float* mask) {
  const int64_t stride = p.mask.strides[2];
  const std::byte* source = row.mask + tile.first_key * stride;
  unroll<kTileKeys * 4 / kCacheLine>(
      [&](auto line) { prefetch(source + (kTileKeys + line * kCacheLine / 4) * stride); });
  load_row(source, p.mask.dtype, stride, tile.end, mask);
}

// What a tile's keys carry, for one head.
struct KeyTerms {
  alignas(kCacheLine) float slot_bias[kTileKeys + kLanes];
  float key_scale[kTileKeys + kLanes];
  float key_zero[kTileKeys + kLanes];
  float value_scale[kTileKeys + kLanes];
  float value_zero[kTileKeys + kLanes];

  void load(const AttentionProblem& p, const Tile& tile, int64_t head) {
    if (p.slot_bias) tile.load_per_slot(p.slot_bias, 0, slot_bias);
    if (p.keys.scale.per_token()) tile.load_per_slot(p.keys.scale.values, head, key_scale);
    if (p.keys.zero.per_token()) tile.load_per_slot(p.keys.zero.values, head, key_zero);
    if (p.values.scale.per_token()) tile.load_per_slot(p.values.scale.values, head, value_scale);
    if (p.values.zero.per_token()) tile.load_per_slot(p.values.zero.values, head, value_zero);
  }
};

template <class Dot>
class ScoreStep {
 public:
  ScoreStep(const AttentionProblem& problem, const Tile& tile, const KeyTerms& terms)
      : p_(problem), tile_(tile), terms_(terms) {}

  // Replaces the dot products in `scores` with weights, as operands of Dot, and rescales the outputs of
  // rows whose maximum moves. An integer weight stands for itself times its row's gain.
  [[gnu::flatten, gnu::noinline]] void apply(Row* rows, int count, Matrix scores, Matrix outputs,
                                             float* gains) const {
    const bool edits_scores = p_.keys.zero.values || p_.keys.scale.per_token() || p_.slot_bias ||
                              p_.softcap != 0 || p_.alibi_slopes || p_.mask;
    const bool edits_weights = Dot::kIsInteger || p_.values.zero.values || p_.values.scale.per_token();
    for (int r = 0; r < count; ++r) {
      Row& row = rows[r];
      Lanes x;
      each([&](int v) { x[v] = load(scores.row(r) + v * kLanes); });
      if (edits_scores) {
        edit_scores(row, x);
      } else {
        each([&](int v) { x[v] *= row.dot_scale; });
      }
      hide_outside(row.keys, x);
      exponentiate(row, x, outputs.at(r, 0));
      if (edits_weights) gains[r] = edit_weights(row, x);
      unroll<kVectors / 2>([&](auto block) {
        Dot::store_block(scores.row(r) + block * kBlock / Dot::kDepth, x[2 * block], x[2 * block + 1]);
      });
    }
  }

 private:
  static constexpr int kVectors = kTileKeys / kLanes;
  static constexpr int kTogether = 4;
  using Lanes = Vec[kVectors];

  template <class Body>
  static void each(Body body) {
    unroll<kVectors>(body);
  }
  static Vec term(const float* values, int v) { return load(values + int64_t{v} * kLanes); }
  static Vec lanes_of(int v) { return lane_numbers() + static_cast<float>(v * kLanes); }

  void edit_scores(const Row& row, Lanes& x) const {
    if (p_.keys.zero.per_token()) {
      each([&](int v) { x[v] = fma(term(terms_.key_zero, v), splat(-row.key_offset), x[v]); });
    } else if (p_.keys.zero.values) {
      each([&](int v) { x[v] -= row.key_offset; });
    }
    if (p_.keys.scale.per_token()) each([&](int v) { x[v] *= term(terms_.key_scale, v); });
    each([&](int v) { x[v] *= row.dot_scale; });
    if (p_.slot_bias)
      each([&](int v) { x[v] = fma(term(terms_.slot_bias, v), splat(row.bias_scale), x[v]); });
    if (p_.softcap != 0) {
      const float inverse = 1 / p_.softcap;
      each([&](int v) { x[v] *= inverse; });
      unroll<kVectors / kTogether>([&](auto group) { tanh_each<kTogether>(x + group * kTogether); });
      each([&](int v) { x[v] *= p_.softcap; });
    }
    if (p_.alibi_slopes) {
      const auto distance = static_cast<float>(row.position - tile_.first_key);
      each([&](int v) { x[v] = fma(abs(distance - lanes_of(v)), splat(-row.slope), x[v]); });
    }
    if (p_.mask) apply_mask(row, x);
  }

  // Hidden scores are replaced, never added to, so that a NaN behind the mask stays there.
  void apply_mask(const Row& row, Lanes& x) const {
    alignas(kCacheLine) float mask[kTileKeys];
    load_mask(p_, tile_, row, mask);
    if (p_.mask.dtype == DType::kBool) {
      each([&](int v) { x[v] = term(mask, v) != 0 ? x[v] : splat(-kInfinity); });
    } else {
      each([&](int v) { x[v] = term(mask, v) != -kInfinity ? x[v] + term(mask, v) : splat(-kInfinity); });
    }
  }

  void hide_outside(Range keys, Lanes& x) const {
    keys.end = std::min(keys.end, tile_.first_key + tile_.end);
    if (keys.begin <= tile_.first_key && keys.end >= tile_.first_key + kTileKeys) return;
    const auto begin = static_cast<float>(keys.begin - tile_.first_key);
    const auto end = static_cast<float>(keys.end - tile_.first_key);
    each([&](int v) {
      x[v] = lanes_of(v) >= begin ? x[v] : splat(-kInfinity);
      x[v] = lanes_of(v) < end ? x[v] : splat(-kInfinity);
    });
  }

  static Vec largest(const Lanes& x) {
    Vec top = x[0];
    unroll<kVectors - 1>([&](auto v) { top = max(top, x[v + 1]); });
    return top;
  }

  static void exponentiate(Row& row, Lanes& x, Matrix output) {
    Vec top = splat(row.max);
    if (const Vec tile_top = largest(x); any_greater(tile_top, top)) {
      const Vec old_top = top;
      top = reduce_max(max(tile_top, top));
      const Vec decay = exp(old_top - top);
      row.max = top[0];
      row.sum *= decay;
      row.zero_sum *= decay;
      for (float* block = output.data; block != output.row(1); block += kBlock) {
        store(block, VecPair{load(block) * decay, load(block + kLanes) * decay});
      }
    }
    Vec sum{};
    unroll<kVectors / kTogether>([&](auto group) {
      Vec* some = x + group * kTogether;
      unroll<kTogether>([&](auto i) { some[i] -= top; });
      exp_each<kTogether>(some);
      sum += (some[0] + some[1]) + (some[2] + some[3]);
    });
    row.sum += sum;
  }

  // Folds the values' per-token scales and their zero points into the weights. A hidden key's weight is
  // 0, and its scale and zero point, which may be anything, are left out.
  float edit_weights(Row& row, Lanes& x) const {
    Vec top_scale = splat(1);
    if (p_.values.scale.per_token()) {
      top_scale = Vec{};
      each([&](int v) {
        const Vec scale = x[v] != 0 ? term(terms_.value_scale, v) : Vec{};
        top_scale = max_magnitude(top_scale, abs(scale));
        x[v] *= scale;
      });
    }
    float gain = 1;
    if constexpr (Dot::kIsInteger) gain = quantize(row, x, top_scale);
    if (p_.values.zero.values) {
      Vec sum{};
      each([&](int v) {
        const Vec weight = Dot::rounded(x[v]);
        const Vec zero = p_.values.zero.per_token() ? term(terms_.value_zero, v) : splat(1);
        sum += weight != 0 ? weight * zero : Vec{};
      });
      row.zero_sum = fma(sum, splat(gain), row.zero_sum);
    }
    return gain;
  }

  // Scales the weights for rounding to whole numbers: beside an int8 query at most 127, and through fp16 as
  // the Ascend kernels do. Returns what 1 stands for, which also carries any NaN.
  float quantize(const Row& row, Lanes& x, Vec top_scale) const {
    const bool narrow = p_.query.dtype == DType::kInt8;
    Vec tops = top_scale;
    float levels = row.probability_scale;
    if (levels == 0) {
      levels = narrow ? 127 : Dot::kMaxOperand;
      each([&](int v) { tops = v == 0 ? abs(x[v]) : max_magnitude(tops, abs(x[v])); });
    }
    const float top = reduce_max_magnitude(tops);
    const float factor = Dot::factor_to(levels, top);
    each([&](int v) { x[v] *= factor; });
    if (narrow) each([&](int v) { x[v] = round_to_f16(x[v]); });
    return top / levels;
  }

  const AttentionProblem& p_;
  const Tile& tile_;
  const KeyTerms& terms_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
