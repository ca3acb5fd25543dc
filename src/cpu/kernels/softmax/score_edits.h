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

// The same for kLanes rows, one in each lane.
struct LaneRules {
  Ints first_key;
  Ints end_key;
  Ints position;
  Vec alibi_slope;

  void set(int lane, const RowRule& row) {
    first_key[lane] = static_cast<int32_t>(row.keys.begin);
    end_key[lane] = static_cast<int32_t>(row.keys.end);
    position[lane] = static_cast<int32_t>(row.position);
    alibi_slope[lane] = row.alibi_slope;
  }
};

// The mask's edit of some scores, given their entries. A hidden score is replaced, never added to, so a NaN
// behind the mask stays there.
template <int Count, class Entry>
[[gnu::always_inline]] inline void apply_mask(const detail::Mask& mask, Entry entry, Vec* x) {
  if (mask.is_additive()) {
    unroll<Count>([&](int v) { x[v] = entry(v) != -kInfinity ? x[v] + entry(v) : splat(-kInfinity); });
  } else {
    unroll<Count>([&](int v) { x[v] = entry(v) != 0 ? x[v] : splat(-kInfinity); });
  }
}

// The edits of `Count` vectors of scores. Their *site* knows which row and key each lane stands for, and so
// gives each vector's terms. `slopes` hold each score's derivative by its dot product.
template <int Count, class Site>
class ScoreEdits {
 public:
  ScoreEdits(const ScoreRule& rule, const Site& site) : rule_(rule), site_(site) {}

  [[gnu::always_inline]] void apply(Vec* x, Vec* slopes) const {
    rule_.for_each_edit([&](auto which) { edit(which, x, slopes); });
  }

 private:
  void edit(Constant<ScoreEdit::kSlotBias>, Vec* x, Vec* /*slopes*/) const {
    unroll<Count>([&](int v) { x[v] = site_.add_slot_bias(v, x[v]); });
  }

  void edit(Constant<ScoreEdit::kSoftcap>, Vec* x, Vec* slopes) const {
    constexpr int kTogether = std::min(Count, 4);
    const float softcap = rule_.softcap;
    const float inverse = rule_.inverse_softcap;
    unroll<Count>([&](int v) { x[v] *= inverse; });
    unroll<Count / kTogether>([&](auto group) { tanh_each<kTogether>(x + group * kTogether); });
    unroll<Count>([&](int v) { slopes[v] *= fma(-x[v], x[v], splat(1)); });
    unroll<Count>([&](int v) { x[v] *= softcap; });
  }

  void edit(Constant<ScoreEdit::kAlibi>, Vec* x, Vec* /*slopes*/) const {
    unroll<Count>([&](int v) { x[v] = fma(abs(site_.distance(v)), -site_.alibi_slope(), x[v]); });
  }

  void edit(Constant<ScoreEdit::kMask>, Vec* x, Vec* /*slopes*/) const {
    apply_mask<Count>(
        rule_.mask, [&](int v) { return site_.mask_entry(v); }, x);
  }

  void edit(Constant<ScoreEdit::kExclusion>, Vec* x, Vec* slopes) const {
    unroll<Count>([&](int v) {
      x[v] = site_.mask_entry(v) != 0 ? splat(rule_.mask.excluded_score) : x[v];
      slopes[v] = site_.mask_entry(v) != 0 ? Vec{} : slopes[v];
    });
  }

  const ScoreRule& rule_;
  const Site& site_;
};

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

  const ScoreRule& rule;
  Range keys;
  const float* slot_bias;  // for each lane, if the rule has one
  TileKind kind;
};

// Turns one row's dot products with a tile of keys into scores.
class RowEdits {
 public:
  RowEdits(const TileRule& tile, const RowRule& row) : tile_(tile), row_(row) {
    if (tile.kind != TileKind::kPlain && tile.rule.mask && !tile.keys.empty()) tile.load_mask(row, mask_);
  }

  // Edits `Count` vectors from `first_lane` on. `slopes` get each score's derivative by its dot product.
  template <int Count>
  [[gnu::always_inline]] void apply(int first_lane, Vec (&x)[Count], Vec (&slopes)[Count]) const {
    const Vec scale = splat(row_.dot_scale);
    unroll<Count>([&](int v) { x[v] *= scale; });
    unroll<Count>([&](int v) { slopes[v] = scale; });
    if (tile_.kind == TileKind::kPlain) return;
    ScoreEdits<Count, Site>(tile_.rule, {*this, first_lane}).apply(x, slopes);
    hide_invisible<Count>(first_lane, x);
  }

  // The same for a forward pass, in which the compiler drops the slopes.
  template <int Count>
  [[gnu::always_inline]] void apply(int first_lane, Vec (&x)[Count]) const {
    Vec slopes[Count];
    apply(first_lane, x, slopes);
  }

 private:
  struct Site {
    const RowEdits& of;
    int first_lane;

    Vec term(const float* terms, int v) const { return load(terms + first_lane + v * kLanes); }
    Vec add_slot_bias(int v, Vec x) const {
      return fma(term(of.tile_.slot_bias, v), splat(of.row_.bias_scale), x);
    }
    Vec distance(int v) const {
      return static_cast<float>(of.row_.position - of.tile_.keys.begin) - lanes_of(first_lane, v);
    }
    Vec alibi_slope() const { return splat(of.row_.alibi_slope); }
    Vec mask_entry(int v) const { return term(of.mask_, v); }
  };

  static Vec lanes_of(int first_lane, int v) {
    return lane_numbers() + static_cast<float>(first_lane + v * kLanes);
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
  const RowRule& row_;
};

// Turns the dot products of kLanes rows of dense attention with a tile of keys into scores. Each vector is
// one key's.
class ColumnEdits {
 public:
  // `mask` has a vector for each of the `keys`, `mask_stride` floats apart. All the rows see `seen_by_all`.
  ColumnEdits(const ScoreRule& rule, const LaneRules& rows, Range keys, Range seen_by_all, const float* mask,
              int64_t mask_stride)
      : rule_(rule),
        rows_(rows),
        first_key_(keys.begin),
        unhidden_(seen_by_all.intersect(keys).shifted(-keys.begin)),
        mask_(mask),
        mask_stride_(mask_stride) {
    const auto in_tile = [&](Ints key) {
      const auto begin = static_cast<int32_t>(keys.begin);
      const auto end = static_cast<int32_t>(keys.end);
      return to_float((key < end ? key : Ints{} + end) - begin);
    };
    begin_ = in_tile(rows.first_key);
    end_ = in_tile(rows.end_key);
  }

  // Edits the vectors of `Count` keys, from the tile's key `first` on. Those past the tile's end are hidden.
  template <int Count>
  [[gnu::always_inline]] void apply(int first, Vec (&x)[Count]) const {
    Vec slopes[Count] = {};
    unroll<Count>([&](int v) { x[v] *= rule_.scale; });
    ScoreEdits<Count, Site>(rule_, {*this, first}).apply(x, slopes);
    if (unhidden_.contains({first, first + Count})) return;
    unroll<Count>([&](int v) {
      const Vec key = splat(static_cast<float>(first)) + static_cast<float>(v);
      x[v] = key >= begin_ ? x[v] : splat(-kInfinity);
      x[v] = key < end_ ? x[v] : splat(-kInfinity);
    });
  }

 private:
  struct Site {
    const ColumnEdits& of;
    int first;

    // Only paged attention has slots.
    static Vec add_slot_bias(int /*v*/, Vec x) { return x; }
    Vec distance(int v) const {
      return to_float(
          as<Ints>(as<Bits>(of.rows_.position) - static_cast<uint32_t>(of.first_key_ + first + v)));
    }
    Vec alibi_slope() const { return of.rows_.alibi_slope; }
    Vec mask_entry(int v) const { return load(of.mask_ + (first + v) * of.mask_stride_); }
  };

  Vec begin_;  // of each row's keys, counted from the tile's first, as is `end_`
  Vec end_;
  const ScoreRule& rule_;
  const LaneRules& rows_;
  int64_t first_key_;
  Range unhidden_;
  const float* mask_;
  int64_t mask_stride_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
