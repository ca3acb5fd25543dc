#pragma once

// The CPU's one implementation of the score rule. Every forward and backward pass edits its scores here, in
// registers.

#include <algorithm>

#include "cpu/kernels/formats/rows.h"
#include "ops/common/score_rule.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using detail::ScoreEdit;
using detail::ScoreRule;
using detail::TileKind;
using detail::Visibility;

// The rule as it applies to one row.
struct RowRule {
  float dot_scale;   // takes the GEMM's result to a score
  float bias_scale;  // takes a slot's bias to a score
  float alibi_slope;
  int64_t position;
  Range keys;             // those that the band leaves visible
  const std::byte* mask;  // the entry of key 0
};

// For a query at `position` of a KV sequence of this length.
inline RowRule rule_for_row(const ScoreRule& rule, int64_t sequence, int64_t token, int64_t head,
                            int64_t position, int64_t length) {
  const float scale = rule.scale * (rule.sequence_scale ? rule.sequence_scale.number(sequence) : 1);
  return {.dot_scale = scale,
          .bias_scale = scale,
          .alibi_slope = rule.alibi_slopes ? rule.alibi_slopes.number(sequence, head) : 0,
          .position = position,
          .keys = rule.visible_keys(length, position),
          .mask = rule.mask.rows.at(sequence, token, head)};
}

// The rule as it applies to one tile of keys and some rows. Lane 0 holds the first key.
struct TileRule {
  // The scores have `lanes` lanes, of which those past the keys are to be hidden.
  TileRule(const ScoreRule& rule, const Visibility& visible, Range keys, int lanes,
           const float* slot_bias = nullptr)
      : rule(rule),
        keys(keys),
        slot_bias(slot_bias),
        kind(rule.classify({visible.to_any.intersect(keys), visible.to_all.intersect(keys)},
                           {keys.begin, keys.begin + lanes})) {}

  // Loads a row's entries of the mask as floats, padded with zeros to whole blocks. The tile has to have
  // keys.
  [[gnu::always_inline]] void load_mask(const RowRule& row, float* entries) const {
    const auto count = static_cast<int>(keys.size());
    store(entries + padded(count) - kLanes, Vec{});
    load_row(row.mask + keys.begin * rule.mask.key_stride, rule.mask.rows.dtype, rule.mask.key_stride, count,
             entries);
  }

  // The mask's edit, given its entries. A hidden score is replaced, never added to, so a NaN behind the mask
  // stays there.
  template <int Count>
  [[gnu::always_inline]] void apply_mask(const float* entries, Vec* x) const {
    const auto entry = [&](int64_t v) { return load(entries + v * kLanes); };
    if (rule.mask.is_additive()) {
      unroll<Count>([&](int v) { x[v] = entry(v) != -kInfinity ? x[v] + entry(v) : splat(-kInfinity); });
    } else {
      unroll<Count>([&](int v) { x[v] = entry(v) != 0 ? x[v] : splat(-kInfinity); });
    }
  }

  const ScoreRule& rule;
  Range keys;
  const float* slot_bias;  // for each lane, if the rule has one
  TileKind kind;
};

// Turns one row's dot products with a tile of keys into scores.
class RowEdits {
 public:
  RowEdits(const TileRule& tile, const RowRule& row) : tile_(tile), rule_(tile.rule), row_(row) {
    if (tile.kind != TileKind::kPlain && rule_.mask && !tile.keys.empty()) tile.load_mask(row, mask_);
  }

  // Edits `Count` vectors from `first_lane` on. `slopes` get each score's derivative by its dot product.
  template <int Count>
  [[gnu::always_inline]] void apply(int first_lane, Vec (&x)[Count], Vec (&slopes)[Count]) const {
    const Vec scale = splat(row_.dot_scale);
    unroll<Count>([&](int v) { x[v] *= scale; });
    unroll<Count>([&](int v) { slopes[v] = scale; });
    if (tile_.kind == TileKind::kPlain) return;
    rule_.for_each_edit([&](auto which) { edit<Count>(which, first_lane, x, slopes); });
    hide_invisible<Count>(first_lane, x);
  }

  // The same for a forward pass, in which the compiler drops the slopes.
  template <int Count>
  [[gnu::always_inline]] void apply(int first_lane, Vec (&x)[Count]) const {
    Vec slopes[Count];
    apply(first_lane, x, slopes);
  }

 private:
  static Vec lanes_of(int first_lane, int v) {
    return lane_numbers() + static_cast<float>(first_lane + v * kLanes);
  }

  template <int Count>
  void edit(Constant<ScoreEdit::kSlotBias>, int first_lane, Vec* x, Vec* /*slopes*/) const {
    unroll<Count>([&](int64_t v) {
      x[v] = fma(load(tile_.slot_bias + first_lane + v * kLanes), splat(row_.bias_scale), x[v]);
    });
  }

  template <int Count>
  void edit(Constant<ScoreEdit::kSoftcap>, int /*first_lane*/, Vec* x, Vec* slopes) const {
    constexpr int kTogether = std::min(Count, 4);
    const float softcap = rule_.softcap;
    const float inverse = rule_.inverse_softcap;
    unroll<Count>([&](int v) { x[v] *= inverse; });
    unroll<Count / kTogether>([&](auto group) { tanh_each<kTogether>(x + group * kTogether); });
    unroll<Count>([&](int v) { slopes[v] *= fma(-x[v], x[v], splat(1)); });
    unroll<Count>([&](int v) { x[v] *= softcap; });
  }

  template <int Count>
  void edit(Constant<ScoreEdit::kAlibi>, int first_lane, Vec* x, Vec* /*slopes*/) const {
    const auto distance = static_cast<float>(row_.position - tile_.keys.begin);
    unroll<Count>(
        [&](int v) { x[v] = fma(abs(distance - lanes_of(first_lane, v)), splat(-row_.alibi_slope), x[v]); });
  }

  template <int Count>
  void edit(Constant<ScoreEdit::kMask>, int first_lane, Vec* x, Vec* /*slopes*/) const {
    tile_.apply_mask<Count>(mask_ + first_lane, x);
  }

  template <int Count>
  void edit(Constant<ScoreEdit::kExclusion>, int first_lane, Vec* x, Vec* slopes) const {
    unroll<Count>([&](int64_t v) {
      const Vec entry = load(mask_ + first_lane + v * kLanes);
      x[v] = entry != 0 ? splat(rule_.mask.excluded_score) : x[v];
      slopes[v] = entry != 0 ? Vec{} : slopes[v];
    });
  }

  template <int Count>
  void hide_invisible(int first_lane, Vec* x) const {
    const int64_t begin = row_.keys.begin - tile_.keys.begin;
    const int64_t end = std::min(+row_.keys.end, +tile_.keys.end) - tile_.keys.begin;
    if (begin <= first_lane && end >= first_lane + Count * kLanes) return;
    unroll<Count>([&](int v) {
      x[v] = lanes_of(first_lane, v) >= static_cast<float>(begin) ? x[v] : splat(-kInfinity);
      x[v] = lanes_of(first_lane, v) < static_cast<float>(end) ? x[v] : splat(-kInfinity);
    });
  }

  alignas(kCacheLine) float mask_[kTileKeys];
  const TileRule& tile_;
  const ScoreRule& rule_;
  const RowRule& row_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
