#pragma once

// The step between attention's two GEMMs. It turns a row's dot products with a tile of keys into the weights
// of their values: it dequantises them, applies the score rule, and takes one step of the online softmax.

#include "cpu/kernels/attention/prefetch_planner.h"
#include "cpu/kernels/gemm/micro_kernel.h"
#include "cpu/kernels/softmax/score_edits.h"
#include "cpu/kernels/softmax/softmax_state.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// What a row carries from tile to tile. The sums are kept lane by lane until the end.
struct Row {
  Vec sum;
  // Adds up the weights as the PV product sees them, times the values' zero point if that is per token.
  Vec zero_sum;
  float max;
  float key_offset;         // the query's dot product with the keys' zero point
  float probability_scale;  // 0 to choose one for each tile
  // An upper bound on the query's norm. Set only for the indexer, and beside a mask on the prefill path.
  float query_norm;
  RowRule rule;  // its keys are limited to the item's
};

// What these rows see of a tile's keys.
inline Visibility visibility_of(const Row* rows, int count, Range keys) {
  Visibility visible{{INT64_MAX, 0}, {0, INT64_MAX}};
  for (const Row* row = rows; row != rows + count; ++row) {
    const auto [begin, end] = row->rule.keys.intersect(keys);
    visible.to_any = {std::min(+visible.to_any.begin, begin < end ? begin : INT64_MAX),
                      std::max(+visible.to_any.end, +end)};
    visible.to_all = {std::max(+visible.to_all.begin, +begin), std::min(+visible.to_all.end, +end)};
  }
  return visible;
}

// Prefetches a row's entries of the mask for the tile after this one.
[[gnu::always_inline]] inline void prefetch_next_mask(const TileRule& tile, const Row& row) {
  const int64_t stride = tile.rule.mask.key_stride;
  const std::byte* next = row.rule.mask + (tile.keys.begin + kTileKeys) * stride;
  unroll<kTileKeys * 4 / kCacheLine>([&](auto line) { prefetch(next + line * kCacheLine / 4 * stride); });
}

// The numbers that a tile's keys have besides their channels, for one head.
struct KeyTerms {
  alignas(kCacheLine) float slot_bias[kTileKeys + kLanes];
  float key_scale[kTileKeys + kLanes];
  float key_zero[kTileKeys + kLanes];
  float value_scale[kTileKeys + kLanes];
  float value_zero[kTileKeys + kLanes];

  static bool differ_by_head(const AttentionProblem& p) {
    return p.keys.format.scale_per_token() || p.keys.format.zero_per_token() ||
           p.values.format.scale_per_token() || p.values.format.zero_per_token();
  }

  void load(const AttentionProblem& p, const KvTile& tile, int64_t head) {
    static_assert(detail::kScalesArePerChannelTokenOrPage);
    if (p.rule.slot_bias) tile.load_per_slot(p.rule.slot_bias, 0, slot_bias);
    if (p.keys.format.scale_per_token()) tile.load_per_slot(p.keys.scale, head, key_scale);
    if (p.keys.format.zero_per_token()) tile.load_per_slot(p.keys.zero, head, key_zero);
    if (p.values.format.scale_per_token()) tile.load_per_slot(p.values.scale, head, value_scale);
    if (p.values.format.zero_per_token()) tile.load_per_slot(p.values.zero, head, value_zero);
  }
};

// Whether the outputs are divided by the rows' `zero_sum`. Paged attention has no backward pass to need it.
template <class Gemm>
bool divides_by_rounded_sum(const AttentionProblem& p) {
  return kRoundsWeights<Gemm> && !p.addressing.has_tables();
}

template <class Gemm>
class OnlineSoftmax {
 public:
  OnlineSoftmax(const AttentionProblem& problem, const TileRule& tile, const KeyTerms& terms)
      : p_(problem), tile_(tile), terms_(terms) {}

  // Replaces the dot products in `scores` with weights, packed as the A of the PV product. An integer weight
  // stands for itself times its row's factor. The outputs of rows whose maximum moves have to decay: that is
  // done here if `outputs` has data, and otherwise each row's factor is its decay. It steps any prefetcher
  // that it is given.
  [[gnu::flatten, gnu::noinline]] void step(Row* rows, int count, Matrix scores, Matrix outputs,
                                            float* factors, Prefetcher* prefetcher = nullptr) const {
    const bool is_plain = tile_.kind == TileKind::kPlain && !p_.keys.format.dequantizes_each_key();
    const bool edits_weights = Gemm::kIsInteger || p_.int8_query || p_.values.format.dequantizes_each_key();
    // One row alone would be a single chain of some hundred cycles, with a branch on its maximum. In three
    // short loops over several rows, the core overlaps their chains.
    for (int first = 0; first < count; first += kLanes) {
      const int some = std::min(+kLanes, count - first);
      Vec tops[kLanes];
      const bool moves = is_plain ? score_rows<true>(rows + first, some, scores.at(first, 0), tops)
                                  : score_rows<false>(rows + first, some, scores.at(first, 0), tops);
      const Vec decays = moves ? raise_maxima(rows + first, some, tops) : splat(1);
      for (int r = 0; outputs.data == nullptr && r < some; ++r) factors[first + r] = decays[r];
      if (outputs.data != nullptr && moves) decay_outputs(decays, outputs.at(first, 0));
      if (edits_weights) {
        softmax_rows<true>(rows + first, some, scores.at(first, 0), factors + first, prefetcher);
      } else {
        softmax_rows<false>(rows + first, some, scores.at(first, 0), factors + first, prefetcher);
      }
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

  // Applies what could not be folded into the query: the keys' zero points, and their per-token scales.
  void dequantize_dots(const Row& row, Lanes& x) const {
    switch (p_.keys.format.zeros) {
      case Grouping::kNone:
      case Grouping::kPerPage: break;
      case Grouping::kPerChannel: each([&](int v) { x[v] -= row.key_offset; }); break;
      case Grouping::kPerToken:
        each([&](int v) { x[v] = fma(term(terms_.key_zero, v), splat(-row.key_offset), x[v]); });
        break;
    }
    if (p_.keys.format.scale_per_token()) each([&](int v) { x[v] *= term(terms_.key_scale, v); });
  }

  static Vec largest(const Lanes& x) {
    Vec top = x[0];
    unroll<kVectors - 1>([&](auto v) { top = max(top, x[v + 1]); });
    return top;
  }

  // Turns dot products into scores, in place. Each of `tops` gets its row's largest, lane by lane. Returns
  // whether any is above its row's maximum.
  template <bool IsPlain>
  bool score_rows(const Row* rows, int count, Matrix scores, Vec* tops) const {
    // The local copy tells the compiler that no store in the loop changes it.
    const TileRule tile = tile_;
    const bool has_mask = static_cast<bool>(p_.rule.mask);
    const bool dequantizes_keys = p_.keys.format.dequantizes_each_key();
    Bits changes{};
    for (int r = 0; r < count; ++r) {
      const Row& row = rows[r];
      Lanes x;
      each([&](int v) { x[v] = load(scores.row(r) + v * kLanes); });
      if constexpr (IsPlain) {
        each([&](int v) { x[v] *= row.rule.dot_scale; });
      } else {
        if (has_mask) prefetch_next_mask(tile, row);
        const RowEdits edits(tile, row.rule);
        if (dequantizes_keys) dequantize_dots(row, x);
        edits.apply(0, x);
      }
      // A NaN never replaces the maximum.
      tops[r] = max(largest(x), splat(row.max));
      changes |= as<Bits>(tops[r]) ^ as<Bits>(splat(row.max));
      each([&](int v) { store(scores.row(r) + v * kLanes, x[v]); });
    }
    return any_greater(abs(to_float(as<Ints>(changes))), Vec{});
  }

  // Returns what each row has added up so far is to be multiplied by. That is exactly 1 where its maximum
  // stays, and in the lanes without a row.
  static Vec raise_maxima(Row* rows, int count, Vec (&tops)[kLanes]) {
    for (int r = count; r < kLanes; ++r) tops[r] = Vec{};
    const Vec top = fold<kLanes>(tops, [](Vec a, Vec b) { return max(a, b); });
    Vec old_top{};
    for (int r = 0; r < count; ++r)
      old_top = lane_numbers() == static_cast<float>(r) ? splat(rows[r].max) : old_top;
    const Vec decays = top > old_top ? exp(old_top - top) : splat(1);
    for (int r = 0; r < count; ++r) {
      rows[r].max = top[r];
      rows[r].sum *= decays[r];
      rows[r].zero_sum *= decays[r];
    }
    return decays;
  }

  static void decay_outputs(Vec decays, Matrix outputs) {
    for (uint32_t rows = lanes_greater(splat(1), decays); rows != 0; rows &= rows - 1) {
      const int r = __builtin_ctz(rows);
      const Vec decay = splat(decays[r]);
      for (float* block = outputs.row(r); block != outputs.row(r + 1); block += kBlock)
        store(block, VecPair{load(block) * decay, load(block + kLanes) * decay});
    }
  }

  // Turns scores into packed weights.
  template <bool EditsWeights>
  void softmax_rows(Row* rows, int count, Matrix scores, float* gains, Prefetcher* prefetcher) const {
    const bool adds_rounded = divides_by_rounded_sum<Gemm>(p_);
    for (int r = 0; r < count; ++r) {
      Row& row = rows[r];
      if (prefetcher != nullptr) prefetcher->step<kRowPrefetchBytes>();
      Lanes x;
      Vec sum = row.sum;
      unroll<kVectors / kTogether>([&](auto group) {
        Vec* some = x + group * kTogether;
        unroll<kTogether>(
            [&](auto i) { some[i] = load(scores.row(r) + (group * kTogether + i) * kLanes) - row.max; });
        exp_each<kTogether>(some);
        sum += (some[0] + some[1]) + (some[2] + some[3]);
      });
      row.sum = sum;
      if constexpr (EditsWeights) {
        const float gain = edit_weights(row, x);
        if (Gemm::kIsInteger) gains[r] = gain;
      }
      unroll<kVectors / 2>([&](auto block) {
        if (adds_rounded) row.zero_sum = Gemm::add_rounded(row.zero_sum, x[2 * block], x[2 * block + 1]);
        Gemm::pack_a_block(scores.row(r), block * kBlock, x[2 * block], x[2 * block + 1]);
      });
    }
  }

  // Folds the values' per-token scales and their zero points into the weights. A hidden key's weight is
  // 0, and its scale and zero point, which may be anything, are left out.
  float edit_weights(Row& row, Lanes& x) const {
    Vec top_scale = splat(1);
    if (p_.values.format.scale_per_token()) {
      top_scale = Vec{};
      each([&](int v) {
        const Vec scale = x[v] != 0 ? term(terms_.value_scale, v) : Vec{};
        top_scale = max_magnitude(top_scale, abs(scale));
        x[v] *= scale;
      });
    }
    float gain = 1;
    if constexpr (Gemm::kIsInteger) {
      gain = quantize(row, x, top_scale);
    } else if (Gemm::kOperands == Operands::kFloat32 && p_.int8_query) {
      // Its weights are rounded as defined, even where a page's scales need a GEMM on floats.
      const float step = quantize(row, x, top_scale);
      each([&](int v) { x[v] = round_even(x[v]) * step; });
    }
    if (p_.values.format.zero_per_channel() || p_.values.format.zero_per_token()) {
      Vec sum{};
      each([&](int v) {
        const Vec weight = Gemm::rounded(x[v]);
        const Vec zero = p_.values.format.zero_per_token() ? term(terms_.value_zero, v) : splat(1);
        sum += weight != 0 ? weight * zero : Vec{};
      });
      row.zero_sum = fma(sum, splat(gain), row.zero_sum);
    }
    return gain;
  }

  // Scales the weights for rounding to whole numbers: up to 127 for an int8 query, and otherwise 16-bit fixed
  // point. Returns what 1 stands for, which also carries any NaN.
  float quantize(const Row& row, Lanes& x, Vec top_scale) const {
    Vec tops = top_scale;
    float levels = row.probability_scale;
    if (levels == 0) {
      levels = p_.int8_query ? 127 : kLargestFixedPoint;
      each([&](int v) { tops = v == 0 ? abs(x[v]) : max_magnitude(tops, abs(x[v])); });
    }
    const float top = reduce_max_magnitude(tops);
    const float factor = fixed_point_factor(levels, top);
    each([&](int v) { x[v] *= factor; });
    if (p_.quirks.weights_round_through_fp16) each([&](int v) { x[v] = round_to_f16(x[v]); });
    return top / levels;
  }

  const AttentionProblem& p_;
  const TileRule& tile_;
  const KeyTerms& terms_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
