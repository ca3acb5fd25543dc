#pragma once

// One block's attention: a tile of rows over one split of a KV sequence, for a chunk of the value channels.
//
// Keys and values have one buffer each. The values arrive while the scores are computed, and the next keys
// during the PV product. In MLA the values are the keys, and the two buffers take turns.

#include "cuda/common/kept_weights.h"
#include "cuda/common/score_edits.h"
#include "cuda/sm80/attention_plan.h"
#include "cuda/sm80/gemm.h"

namespace attnkit::cuda {

// Warps side by side share their rows: first each takes some of the keys, and then some of the channels. A
// warp that has its rows to itself keeps their weights in registers, which only 16-bit types can.
template <int RowWarps, int RowSteps, int SideWarps, int Keys, int Channels, int Blocks>
struct BlockShape {
  static constexpr int kRowSteps = RowSteps;
  static constexpr int kSideWarps = SideWarps;
  static constexpr int kThreads = RowWarps * SideWarps * kWarp;
  static constexpr int kRows = RowWarps * RowSteps * kStep;
  static constexpr int kKeys = Keys;
  static constexpr int kChannels = Channels;  // of a chunk
  static constexpr int kBlocks = Blocks;      // how many a multiprocessor has to have registers for
};

// Keys count in 32 bits, and the end of the last tile may pass the largest int.
struct alignas(8) KeySpan {
  unsigned begin;
  unsigned end;
};

struct AttentionItem {
  int64_t next_index;  // of the item that the block takes after this one; -1 once it has run out of items
  KvSequence kv;
  int64_t first_row;  // counts from the sequence's first row
  Range split_keys;
  Chunk chunk;
  int rows;
  int splits;
  int split;
  float scale;  // the rule's, for this sequence
};

struct AttentionRow {
  RowRule rule;
  int64_t token;
  int head;
  int first_key;  // the row sees the keys from this one up to `key_end`
  int key_end;
  float max;
};

struct AttentionKey {
  CacheRow key;
  CacheRow value;
  float bias;
  bool value_is_non_finite;
};

template <class T>
struct AttentionArguments {
  AttentionPlan plan;
  int list;
  int chunks;
  RowLayout query_layout, key_layout, value_layout;
  bool values_in_keys;
  // Dense attention divides by the sum of its weights as they were rounded to 16 bits. An offset in the
  // values then reaches the output exactly, and cancels in the gradients.
  bool divides_by_rounded_sum;
  // The host works these out of the rule, so that a plain sweep has one test for each.
  TileKind visible_tile_kind;
  bool has_bias_or_dropout;

  Shared<AttentionItem> item;
  Shared<KeySpan> common_keys;  // which all the rows see
  Shared<AttentionRow> rows;
  Shared<AttentionKey> keys;    // of two tiles
  Shared<float> side_terms;     // [side warp, row]
  Shared<float> side_divisors;  // the same
  Shared<uint16_t> kept_weights;
  ChannelAffine key_affine, value_affine;
  Tile<float> biases;
  Tile<T> weights, queries;
  Tile<T> buffers[2];
  Tile<float> results;  // takes the memory of the weights, queries and buffers

  // Lays out the shared memory, and returns its bytes.
  template <class Shape>
  int lay_out() {
    const detail::AttentionProblem& p = plan.p;
    const int chunk = smaller(p.values.channels, Shape::kChannels);
    chunks = static_cast<int>(ceil_div(p.values.channels, Shape::kChannels));
    SharedLayout layout;
    item = layout.array<AttentionItem>(1);
    common_keys = layout.array<KeySpan>(1);
    rows = layout.array<AttentionRow>(Shape::kRows);
    keys = layout.array<AttentionKey>(2 * Shape::kKeys);
    side_terms = layout.array<float>(Shape::kSideWarps * Shape::kRows);
    side_divisors = layout.array<float>(divides_by_rounded_sum ? Shape::kSideWarps * Shape::kRows : 0);
    kept_weights =
        layout.array<uint16_t>(p.rule.dropout ? KeptWeights<Shape::kRows, Shape::kKeys>::kWords : 0);
    key_affine = ChannelAffine(layout, key_layout.holds_codes ? p.keys.channels : 0);
    value_affine = ChannelAffine(layout, value_layout.holds_codes ? chunk : 0);
    biases = layout.tile<float>(has_bias(p.rule) ? Shape::kRows : 0, Shape::kKeys);
    weights = layout.tile<T>(Shape::kSideWarps > 1 ? Shape::kRows : 0, Shape::kKeys);
    queries = layout.tile<T>(Shape::kRows, p.keys.channels);
    buffers[0] = layout.tile<T>(Shape::kKeys, p.keys.channels);
    buffers[1] = layout.tile<T>(Shape::kKeys, values_in_keys ? p.keys.channels : chunk);
    layout.reuse_from(weights.offset);
    results = layout.tile<float>(Shape::kRows, chunk);
    return layout.bytes();
  }
};

template <class T, class Shape>
class AttentionBlock {
 public:
  ATTNKIT_DEVICE explicit AttentionBlock(const AttentionArguments<T>& arguments)
      : a_(arguments), plan_(arguments.plan), p_(arguments.plan.p) {}

  // The item has to be in shared memory.
  ATTNKIT_DEVICE void run() {
    describe_rows();
    // A NaN that some row cannot see would still reach it, as 0 x NaN. So a result that is not finite is
    // computed again with such values set aside, and the usual sweep pays nothing for it.
#pragma unroll 1
    for (bool as_fallback = false;; as_fallback = true) {
      sweep(as_fallback);
      float nan_probe = 0;
      outputs_.for_each([&](int, int, float x) { nan_probe += x * 0; });
      if (__syncthreads_or(nan_probe != 0) == 0 || as_fallback) break;
    }
    write_rows();
  }

 private:
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kSides = Shape::kSideWarps;
  using Scores = Sums<Shape::kRowSteps, kKeys / kSides / 8>;
  using Outputs = Sums<Shape::kRowSteps, Shape::kChannels / kSides / 8>;
  static constexpr int kSlots = Scores::kSlots;

  static ATTNKIT_DEVICE Team team() { return {thread_index(), Shape::kThreads}; }
  static ATTNKIT_DEVICE int side() { return warp_index() % kSides; }
  static ATTNKIT_DEVICE int warp_row() { return warp_index() / kSides * Shape::kRowSteps * kStep; }
  static ATTNKIT_DEVICE int warp_key() { return side() * (kKeys / kSides); }
  static ATTNKIT_DEVICE int row_of(int slot) { return warp_row() + Scores::row_of(slot); }

  ATTNKIT_DEVICE bool has_own_divisor() const { return !kIsFloat32<T> && a_.divides_by_rounded_sum; }

  // The lanes of a quad each keep the divisor of one slot, as the tallest block has no registers for all.
  static ATTNKIT_DEVICE int own_slot() { return lane_index() % kSlots; }
  static ATTNKIT_DEVICE float of_own_slot(const float (&each)[kSlots]) {
    static_assert(kSlots <= Scores::kQuad);
    float own = each[0];
#pragma unroll
    for (int slot = 1; slot < kSlots; ++slot) own = own_slot() == slot ? each[slot] : own;
    return own;
  }

  ATTNKIT_DEVICE KeptWeights<Shape::kRows, kKeys> kept_weights() const { return {a_.kept_weights}; }

  // This warp's padded columns of the chunk.
  ATTNKIT_DEVICE Chunk warp_columns() const {
    const int width = padded(a_.item->chunk.width);
    return Chunk::of(width, side(), padded((width + kSides - 1) / kSides));
  }

  ATTNKIT_DEVICE void describe_rows() const {
    const AttentionItem& item = a_.item[0];
    const KvSequence& h = item.kv;
    for (int r = thread_index(); r < Shape::kRows; r += Shape::kThreads) {
      // Spare rows repeat the last, and are never written.
      int64_t token = item.first_row + smaller(r, item.rows - 1);
      const int64_t head = h.kv_head * p_.group + peel(token, p_.group);
      token += h.tokens.begin;
      const Range keys = plan_.visible_keys(h, token).intersect(item.split_keys);
      RowRule rule = rule_for_row(p_.rule, h.sequence, p_.layout.mask_row(token, h.tokens), head,
                                  plan_.position(h, token));
      if (p_.int8_query) rule.scale *= number(p_.int8_query.scale, token, head);
      a_.rows[r] = {
          rule, token, static_cast<int>(head), static_cast<int>(keys.begin), static_cast<int>(keys.end), 0};
    }
    if (a_.key_layout.holds_codes) a_.key_affine.fill(p_.keys, h.kv_head, {0, p_.keys.channels});
    if (a_.value_layout.holds_codes) {
      a_.value_affine.fill(p_.values, h.kv_head, item.chunk, !p_.quirks.value_scale_per_query_head);
    }
    __syncthreads();
  }

  // Returns the keys that any of the rows sees. The common keys are in shared memory after a barrier.
  ATTNKIT_DEVICE KeySpan find_spans() const {
    const auto least = [](unsigned x, unsigned y) { return smaller(x, y); };
    const auto most = [](unsigned x, unsigned y) { return larger(x, y); };
    KeySpan any{~0U, 0};
    KeySpan all{0, ~0U};
    for (int r = lane_index(); r < Shape::kRows; r += kWarp) {
      const KeySpan own{static_cast<unsigned>(a_.rows[r].first_key),
                        static_cast<unsigned>(a_.rows[r].key_end)};
      if (own.begin < own.end) any = {least(any.begin, own.begin), most(any.end, own.end)};
      all = {most(all.begin, own.begin), least(all.end, own.end)};
    }
    any = {combine_lanes<kWarp>(any.begin, least), combine_lanes<kWarp>(any.end, most)};
    all = {combine_lanes<kWarp>(all.begin, most), combine_lanes<kWarp>(all.end, least)};
    // An index of -1 may stand anywhere.
    if (thread_index() == 0) a_.common_keys[0] = p_.addressing.indexed() ? KeySpan{} : all;
    return any;
  }

  ATTNKIT_DEVICE void locate_keys(AttentionKey* keys, unsigned first, unsigned end) const {
    static_assert(kKeys <= Shape::kThreads);
    if (thread_index() >= kKeys) return;
    const KvSequence& h = a_.item->kv;
    const unsigned key = first + thread_index();
    const Place place = key < end ? plan_.place_of(h, a_.rows[0].token, key) : kNowhere;
    AttentionKey& entry = keys[thread_index()];
    entry.key = CacheRow(p_.keys, place, h.kv_head);
    entry.value = CacheRow(p_.values, place, h.kv_head);
    entry.bias = p_.rule.slot_bias && place.page >= 0 ? number(p_.rule.slot_bias, place.page, place.slot) : 0;
    entry.value_is_non_finite = false;
  }

  ATTNKIT_DEVICE void start_queries() const {
    const Chunk all{0, p_.keys.channels};
    start_copy(a_.queries, Shape::kRows, a_.query_layout, all, team(),
               [&](int r) { return p_.query.at(a_.item->kv.sequence, a_.rows[r].token, a_.rows[r].head); });
    if constexpr (kIsFloat32<T>) {
      if (!a_.query_layout.holds_codes) return;
      ptx::wait_for_copies();
      expand_codes(a_.query_layout.encoding, a_.queries, Shape::kRows, all, team(), nullptr, false,
                   [](int) { return Affine{}; });
    }
  }

  ATTNKIT_DEVICE void start_keys(Tile<T> tile, const AttentionKey* keys) const {
    start_copy(tile, kKeys, a_.key_layout, {0, p_.keys.channels}, team(),
               [&](int k) { return keys[k].key.data; });
  }

  ATTNKIT_DEVICE void finish_keys(Tile<T> tile, const AttentionKey* keys) const {
    ptx::wait_for_copies();
    if (!a_.key_layout.holds_codes) return;
    expand_codes(a_.key_layout.encoding, tile, kKeys, {0, p_.keys.channels}, team(), &a_.key_affine,
                 p_.keys.zero.given, [&](int k) { return keys[k].key.affine; });
  }

  ATTNKIT_DEVICE void start_values(const AttentionKey* keys) const {
    start_copy(a_.buffers[1], kKeys, a_.value_layout, a_.item->chunk, team(),
               [&](int k) { return keys[k].value.data; });
  }

  ATTNKIT_DEVICE void finish_values(const AttentionKey* keys) const {
    ptx::wait_for_copies();
    if (!a_.value_layout.holds_codes) return;
    expand_codes(a_.value_layout.encoding, a_.buffers[1], kKeys, a_.item->chunk, team(), &a_.value_affine,
                 p_.values.zero.given, [&](int k) { return keys[k].value.affine; });
  }

  ATTNKIT_DEVICE void sweep(bool as_fallback) {
    outputs_ = {};
    divisor_ = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      max_[slot] = kNoMaximum;
      sum_[slot] = 0;
    }
    const KeySpan any = find_spans();
    if (any.begin >= any.end) return;
    locate_keys(a_.keys.data(), any.begin, any.end);
    start_queries();
    __syncthreads();
    start_keys(a_.buffers[0], a_.keys.data());

    int turn = 0;
#pragma unroll 1
    for (unsigned first = any.begin; first < any.end; first += kKeys, turn ^= 1) {
      AttentionKey* keys = &a_.keys[turn * kKeys];
      AttentionKey* next_keys = &a_.keys[(turn ^ 1) * kKeys];
      const Tile<T> key_tile = a_.buffers[a_.values_in_keys ? turn : 0];
      finish_keys(key_tile, keys);
      __syncthreads();
      if (!a_.values_in_keys) start_values(keys);
      locate_keys(next_keys, first + kKeys, any.end);
      if (a_.has_bias_or_dropout) stage(first);
      Scores scores;
      add_qk(scores, a_.queries.from(warp_row()), key_tile.from(warp_key()), p_.keys.channels);
      if (!a_.values_in_keys) finish_values(keys);
      __syncthreads();
      if (first + kKeys < any.end) start_keys(a_.buffers[a_.values_in_keys ? turn ^ 1 : 0], next_keys);

      const Tile<T> values = a_.values_in_keys ? key_tile.from(0, a_.item->chunk.first) : a_.buffers[1];
      apply_rule(scores, first, keys);
      exponentiate(scores);
      if (p_.rule.dropout) drop(scores);
      if (as_fallback) set_aside(scores, values, keys);
      add_values(scores, values);
    }
  }

  ATTNKIT_DEVICE void add_values(Scores& weights, Tile<T> values) {
    const Chunk columns = warp_columns();
    const Tile<T> own_weights = a_.weights.from(warp_row(), warp_key());
    if constexpr (kIsFloat32<T>) {
      static_assert(kSides > 1);
      weights.store(own_weights);
    } else {
      const Rounded<T, Shape::kRowSteps, kKeys / kSides / 8> rounded(weights);
      if (has_own_divisor()) divisor_ += of_own_slot(rounded.row_sums().at);
      if constexpr (kSides == 1) add_pv(outputs_, rounded, values, columns.width);
      if constexpr (kSides > 1) rounded.store(own_weights);
    }
    if constexpr (kSides > 1) {
      __syncthreads();
      add_pv(outputs_, a_.weights.from(warp_row()), values.from(0, columns.first), kKeys, columns.width);
    }
  }

  // A dropped weight still counts in the divisor. The others get their gain with the result, in fp32.
  ATTNKIT_DEVICE void drop(Scores& weights) {
    float dropped[kSlots] = {};
    weights.for_each([&](int slot, int k, float& x) {
      if (kept_weights().has(row_of(slot), warp_key() + k)) return;
      dropped[slot] += x;
      x = 0;
    });
#pragma unroll
    for (float& x : dropped) x = sum_of_lanes<Scores::kQuad>(x);
    divisor_ += of_own_slot(dropped);
  }

  // Brings the biases and dropout's bits of the tile from key `first` on into shared memory.
  ATTNKIT_DEVICE void stage(unsigned first) const {
    if (has_bias(p_.rule)) fill_biases(first);
    if (!p_.rule.dropout) return;
    kept_weights().draw(p_.rule.dropout, first, [&](int r) {
      return p_.row_number(a_.item->kv.sequence, a_.rows[r].token, a_.rows[r].head);
    });
  }

  // Neighbouring threads read neighbouring keys, outside the unrolled code.
  ATTNKIT_DEVICE void fill_biases(unsigned first) const {
    const int k = thread_index() % kKeys;
    const int64_t key = int64_t{first} + k;
#pragma unroll 1
    for (int r = thread_index() / kKeys; r < Shape::kRows; r += Shape::kThreads / kKeys) {
      const AttentionRow& row = a_.rows[r];
      *a_.biases.at(r, k) = key < row.key_end ? bias_of(p_.rule, row.rule, key) : 0;
    }
  }

  // The site of a score whose terms are in shared memory. Only Floyd attention has a mask that excludes.
  struct StagedSite {
    const AttentionArguments<T>& a;
    const AttentionKey* keys;
    int row;
    int column;

    ATTNKIT_DEVICE float scale() const { return a.rows[row].rule.scale; }
    ATTNKIT_DEVICE float slot_bias() const { return keys[column].bias; }
    ATTNKIT_DEVICE float slot_bias_scale() const { return a.item->scale; }
    static ATTNKIT_DEVICE bool is_excluded() { return unsupported() != 0; }
    ATTNKIT_DEVICE float bias() const { return *a.biases.at(row, column); }
  };

  // Turns the dot products with the tile of keys from `first` on into scores.
  ATTNKIT_DEVICE void apply_rule(Scores& scores, unsigned first, const AttentionKey* keys) const {
    edit_scores(p_.rule, a_.visible_tile_kind, [&](auto visit) {
      scores.for_each([&](int slot, int k, float& x) {
        float unused_slope = 0;
        visit(StagedSite{a_, keys, row_of(slot), warp_key() + k}, x, unused_slope);
      });
    });
    const KeySpan common = a_.common_keys[0];
    if (first < common.begin || first + kKeys > common.end) hide(scores, first, keys + warp_key());
  }

  ATTNKIT_DEVICE void hide(Scores& scores, unsigned first, const AttentionKey* keys) const {
    scores.for_each([&](int slot, int k, float& x) {
      const AttentionRow& row = a_.rows[row_of(slot)];
      const unsigned past_first = first + warp_key() + k - row.first_key;
      if (past_first >= static_cast<unsigned>(row.key_end - row.first_key) || keys[k].key.data == nullptr)
        x = -INFINITY;
    });
  }

  // Adds what is not finite among the values to the rows that give it a weight, and then zeros it for the PV
  // product.
  ATTNKIT_DEVICE void set_aside(Scores& weights, Tile<T> values, AttentionKey* keys) {
    const auto for_each_non_finite = [&](auto visit) {
      const int k = thread_index();
#pragma unroll 1
      for (int c = 0; k < kKeys && c < a_.item->chunk.width; ++c) {
        if (!is_finite(widen(*values.at(k, c)))) visit(keys[k], *values.at(k, c));
      }
      __syncthreads();
    };
    for_each_non_finite([](AttentionKey& key, T&) { key.value_is_non_finite = true; });
#pragma unroll 1
    for (int k = 0; k < kKeys; ++k) {
      if (keys[k].value_is_non_finite) add_non_finite(weights, values, k);
    }
    for_each_non_finite([](AttentionKey&, T& value) { value = {}; });
  }

  ATTNKIT_DEVICE void add_non_finite(Scores& weights, Tile<T> values, int key) {
    weights.for_each([&](int slot, int k, float x) {
      if (warp_key() + k == key) side_term(0, row_of(slot)) = x;
    });
    __syncthreads();
    const Chunk columns = warp_columns();
#pragma unroll
    for (int i = 0; i < Outputs::kLaneColumns; ++i) {
      const int column = Outputs::column_of(i);
      const float value = column < columns.width ? widen(*values.at(key, columns.first + column)) : 0;
      if (is_finite(value)) continue;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (side_term(0, row_of(slot)) != 0) outputs_.element(slot, i) += value;
      }
    }
    __syncthreads();
  }

  // One step of the online softmax: it turns scores into weights, relative to each row's new maximum.
  ATTNKIT_DEVICE void exponentiate(Scores& scores) {
    float tile_max[kSlots];
#pragma unroll
    for (float& x : tile_max) x = kNoMaximum;
    scores.for_each([&](int slot, int, float x) { tile_max[slot] = fmaxf(tile_max[slot], x); });
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      tile_max[slot] = max_of_lanes<Scores::kQuad>(tile_max[slot]);
      if (kSides > 1 && Scores::leads_quad()) side_term(side(), row_of(slot)) = tile_max[slot];
    }
    if constexpr (kSides > 1) __syncthreads();
    float decay[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int s = 0; kSides > 1 && s < kSides; ++s)
        tile_max[slot] = fmaxf(tile_max[slot], side_term(s, row_of(slot)));
      const float joint = fmaxf(max_[slot], tile_max[slot]);
      decay[slot] = exp_for<T>(max_[slot] - joint);
      max_[slot] = joint;
      sum_[slot] *= decay[slot];
    }
    divisor_ *= of_own_slot(decay);
    outputs_.for_each([&](int slot, int, float& x) { x *= decay[slot]; });
    scores.for_each([&](int slot, int, float& x) {
      x = exp_for<T>(x - max_[slot]);
      sum_[slot] += x;
    });
    if constexpr (kIsFloat32<T>) {
      if (p_.int8_query) round_to_levels(scores, tile_max);
    }
  }

  // An int8 query's weights are whole numbers of at most 127, times a step.
  ATTNKIT_DEVICE void round_to_levels(Scores& weights, const float (&tile_max)[kSlots]) const {
    float levels[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      levels[slot] = p_.int8_query.probability_scale
                         ? number(p_.int8_query.probability_scale, a_.rows[row_of(slot)].head)
                         : 127 / fmaxf(expf(tile_max[slot] - max_[slot]), 1e-30F);
    }
    weights.for_each([&](int slot, int, float& x) {
      const float level = x * levels[slot];
      x = rintf(p_.quirks.weights_round_through_fp16 ? widen(narrow<Half>(level)) : level) / levels[slot];
    });
  }

  ATTNKIT_DEVICE float& side_term(int side_warp, int row) const {
    return a_.side_terms[side_warp * Shape::kRows + row];
  }

  ATTNKIT_DEVICE void write_rows() {
    const Chunk columns = warp_columns();
    outputs_.store(a_.results.from(warp_row(), columns.first), columns.width);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float sum = sum_of_lanes<Scores::kQuad>(sum_[slot]);
      if (Scores::leads_quad()) side_term(side(), row_of(slot)) = sum;
      if (Scores::leads_quad() && side() == 0) a_.rows[row_of(slot)].max = max_[slot];
    }
    if (has_own_divisor() && lane_index() % Scores::kQuad < kSlots)
      a_.side_divisors[side() * Shape::kRows + row_of(own_slot())] = divisor_;
    __syncthreads();
    const AttentionItem& item = a_.item[0];
    const KvSequence& h = item.kv;
#pragma unroll 1
    for (int r = thread_index() / kResultLanes; r < item.rows; r += Shape::kThreads / kResultLanes) {
      const AttentionRow& row = a_.rows[r];
      const auto weighted_run = [&](int c) { return Floats<kRun>::load<float>(a_.results.at(r, c)); };
      const Shared<float> divisors = has_own_divisor() ? a_.side_divisors : a_.side_terms;
      SoftmaxState softmax{row.max, 0, 0};
      for (int s = 0; s < kSides; ++s) {
        softmax.sum += side_term(s, r);
        softmax.divisor += divisors[s * Shape::kRows + r];
      }
      if (item.splits == 1) {
        plan_.write_result(h.sequence, row.token, row.head, item.chunk, softmax, weighted_run);
        continue;
      }
      float* state =
          plan_.state_of(h.sequence, row.head, row.token - h.tokens.begin, item.splits, item.split);
      const int lane = lane_index() % kResultLanes;
      for (int c = lane * kRun; c < item.chunk.width; c += kResultLanes * kRun) {
        weighted_run(c).template store<float>(state + item.chunk.first + c);
      }
      if (lane == 0 && item.chunk.first == 0) plan_.softmax_in(state) = softmax;
    }
  }

  const AttentionArguments<T>& a_;
  const AttentionPlan& plan_;
  const detail::AttentionProblem& p_;
  Outputs outputs_;
  float max_[kSlots];
  float sum_[kSlots];  // of this lane's weights
  float divisor_;      // of the warp's weights in this lane's own slot
};

}  // namespace attnkit::cuda
