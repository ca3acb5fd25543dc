#pragma once

// What an attention block does between its two GEMMs: the score rule, and the online softmax.

#include "cuda/common/kept_weights.h"
#include "cuda/sm80/attention/pipeline.h"

namespace attnkit::cuda {

template <class T, class Shape>
class BlockSoftmax : BlockPart<T, Shape> {
  using Part = BlockPart<T, Shape>;
  using Part::a, Part::p, Part::memory, Part::item, Part::warp_row;
  using Part::kIsFixed, Part::kRows, Part::kKeys, Part::kThreads, Part::kSides, Part::kRowSteps;

 public:
  // Where warps share their rows, the dot products pass through shared memory, and a thread takes 8 of one
  // row.
  using Scores = std::conditional_t<kSides == 1, Sums<kRowSteps, kKeys / 8>, Spread<1, 8, kKeys / 8>>;
  static constexpr int kSlots = Scores::kSlots;
  static constexpr int kRowLanes = Scores::kRowLanes;
  using PerSlot = Floats<kSlots>;

  ATTNKIT_DEVICE explicit BlockSoftmax(const AttentionArguments<T>& arguments) : Part(arguments) {}

  // Whether this warp has any scores. Only those that have may call the rest.
  static ATTNKIT_DEVICE bool has_scores() {
    return kSides == 1 || kRows * kRowLanes == kThreads || thread_index() < kRows * kRowLanes;
  }

  static ATTNKIT_DEVICE int row_of(int slot) {
    if constexpr (kSides == 1) return warp_row() + Scores::row_of(slot);
    return static_cast<int>(thread_number() / kRowLanes);
  }

  // Whether this lane does for its rows what only one has to.
  static ATTNKIT_DEVICE bool leads_row() { return lane_index() % kRowLanes == 0; }

  ATTNKIT_DEVICE void reset() {
    store_sums({});
#pragma unroll
    for (float& x : max_.at) x = kNoMaximum;
  }

  // Turns the dot products of a tile that is not plain into scores.
  ATTNKIT_DEVICE void apply_rule(Scores& scores, unsigned tile) const {
    constexpr Along kAxis = kIsFixed ? Along::kDenseKeys : Along::kKeys;
    const KvPipeline<T, Shape> pipeline(a);
    const int64_t first_key = item().keys.begin + tile * kKeys;
    const auto each = [&](auto visit) {
      const float* slot_biases = a.slot_biases.data() + pipeline.entry_of(tile) + Scores::first_column();
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        // This keeps the mask's loads from running further ahead than there are registers for.
        if (slot > 0) __syncwarp();
        const RowRule first = a.row_rules[row_of(slot)].from_key(p.rule, first_key + Scores::first_column());
#pragma unroll
        for (int i = 0; i < Scores::kLaneColumns; ++i) {
          float unused_slope = 0;
          visit(Site<kAxis>{first, Scores::steps_to(i), slot_biases + Scores::steps_to(i)},
                scores.at[slot][i], unused_slope);
        }
      }
    };
    if (!a.unit.is_dot) each([](auto site, float& x, float&) { x *= site.first.scale; });
    edit_scores<Lacking<ScoreEdit::kExclusion>>(p.rule, each, [&] {
      const uint64_t present = pipeline.present_keys(tile);
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const KeySpan own = memory().rows[row_of(slot)].keys;
        scores.keep_columns(slot, bits_between(own.begin - first_key, own.end - first_key) & present,
                            -INFINITY);
      }
    });
  }

  // One step of the online softmax. It turns scores into weights, relative to each row's new maximum, and
  // returns what the earlier sums decay by.
  ATTNKIT_DEVICE PerSlot exponentiate(Scores& scores) {
    PerSlot decay;
    PerSlot sums = load_sums();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      float max = max_.at[slot];
#pragma unroll
      for (const float x : scores.at[slot]) max = fmaxf(max, x);
      max = max_of_lanes<kRowLanes>(max);
      decay.at[slot] = weight_of(max_.at[slot] - max);
      max_.at[slot] = max;
      sums.at[slot] *= decay.at[slot];
      // The subtraction stays apart from the multiplication. Fused, they would be inexact for a huge score.
#pragma unroll
      for (float& x : scores.at[slot]) {
        x = weight_of(x - max);
        sums.at[slot] += x;
      }
    }
    store_sums(sums);
    return decay;
  }

  // An int8 query's weights are whole numbers of at most 127. The outputs count in the latest tile's steps,
  // of which a row's `levels` make a weight of 1.
  ATTNKIT_DEVICE void round_to_levels(Scores& weights, PerSlot& decay) const {
    PerSlot levels;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      float largest = 1e-20F;  // which keeps the outputs finite
#pragma unroll
      for (const float x : weights.at[slot]) largest = fmaxf(largest, x);
      largest = max_of_lanes<kRowLanes>(largest);
      const float earlier = a.levels[row_of(slot)];
      levels.at[slot] = p.int8_query.probability_scale ? earlier : __fdividef(127, largest);
      if (!p.int8_query.probability_scale) decay.at[slot] *= __fdividef(levels.at[slot], earlier);
    }
    __syncwarp();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (leads_row()) a.levels[row_of(slot)] = levels.at[slot];
    }
    __syncwarp();
    weights.for_each([&](int slot, int, float& x) {
      const float level = x * levels.at[slot];
      x = rintf(p.quirks.weights_round_through_fp16 ? widen(narrow<Half>(level)) : level);
    });
  }

  // Returns the sums of the dropped weights, which still count in the divisor. The others get their gain with
  // the result, in fp32.
  ATTNKIT_DEVICE PerSlot drop(Scores& weights, unsigned tile) const {
    const auto kept =
        KeptWeights<Scores>::of_rows(p.rule.dropout, item().keys.begin + tile * kKeys, [&](int slot) {
          const AttentionRow row = memory().rows[row_of(slot)];
          return p.row_number(item().kv.sequence, row.token, row.head);
        });
    PerSlot dropped{};
    weights.for_each([&](int slot, int i, float& x) {
      if (kept.has(slot, i)) return;
      dropped.at[slot] += x;
      x = 0;
    });
#pragma unroll
    for (float& x : dropped.at) x = sum_of_lanes<kRowLanes>(x);
    return dropped;
  }

  ATTNKIT_DEVICE bool has_own_divisor() const { return !kIsFloat32<T> && a.divides_by_rounded_sum; }

  // One lane keeps a row's divisor, in shared memory. Unfused, it gets the same bits if the decay comes
  // first.
  ATTNKIT_DEVICE void update_divisors(const PerSlot& decay, const PerSlot& row_sums) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      float& divisor = memory().divisors[row_of(slot)];
      if (leads_row()) divisor = divisor * decay.at[slot] + row_sums.at[slot];
    }
  }

  ATTNKIT_DEVICE void store_states() const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float sum = sum_of_lanes<kRowLanes>(load_sums().at[slot]);
      if (!leads_row()) continue;
      memory().row_states[row_of(slot)] = {sum == 0 ? kNoMaximum : max_.at[slot] * a.unit.size, sum,
                                           has_own_divisor() ? memory().divisors[row_of(slot)] : sum};
    }
  }

 private:
  ATTNKIT_DEVICE float weight_of(float below_max) const {
    return kIsFloat32<T> ? expf(below_max) : ptx::fast_exp2(below_max * a.unit.exponent);
  }

  // The sums of this lane's weights. They wait in shared memory, as the tallest block has no registers for
  // them.
  ATTNKIT_DEVICE float* own_sums() const {
    return &memory().lane_sums[static_cast<int>(lasting_thread_number()) * kSlots];
  }
  ATTNKIT_DEVICE PerSlot load_sums() const { return PerSlot::template load<float>(own_sums()); }
  ATTNKIT_DEVICE void store_sums(const PerSlot& sums) const { sums.template store<float>(own_sums()); }

  PerSlot max_;
};

}  // namespace attnkit::cuda
