#pragma once

// Attention's kernel. A block takes items, each a tile of rows over one split of a KV sequence, for a chunk
// of the value channels.

#include "cuda/sm80/attention/items.h"
#include "cuda/sm80/attention/softmax.h"

namespace attnkit::cuda {

template <class T, class Shape>
class AttentionBlock : BlockPart<T, Shape> {
  using Part = BlockPart<T, Shape>;
  using Part::a, Part::p, Part::memory, Part::item, Part::chunk, Part::side, Part::warp_row;
  using Part::kDepthParts, Part::kKeyWidth, Part::kChannels;
  using Part::kIsFixed, Part::kRows, Part::kKeys, Part::kThreads, Part::kSides, Part::kRowSteps;

 public:
  ATTNKIT_DEVICE explicit AttentionBlock(const AttentionArguments<T>& arguments)
      : Part(arguments), softmax_(arguments) {}

  // The item has to be in shared memory.
  ATTNKIT_DEVICE void run() {
    // A NaN that some row cannot see would still reach it, as 0 x NaN. So a result that is not finite is
    // computed again with such values set aside, and the usual sweep pays nothing for it.
#pragma unroll 1
    for (bool as_fallback = false;; as_fallback = true) {
      describe_rows(a, as_fallback);
      sweep();
      float nan_probe = 0;
      outputs_.for_each([&](int, int, float x) { nan_probe = fmaf(x, 0, nan_probe); });
      if (__syncthreads_or(nan_probe != 0 && !item().sweep.is_fallback) == 0) break;
    }
    store_results();
    write_rows(a);
  }

 private:
  using Softmax = BlockSoftmax<T, Shape>;
  using Scores = typename Softmax::Scores;
  using PerSlot = typename Softmax::PerSlot;
  using Outputs = Sums<kRowSteps, kChannels / kSides / 8>;

  static ATTNKIT_DEVICE int output_row(int slot) { return warp_row() + Outputs::row_of(slot); }

  // This warp's padded columns of the chunk.
  ATTNKIT_DEVICE Chunk warp_columns() const {
    if constexpr (kIsFixed) return {side() * (kChannels / kSides), kChannels / kSides};
    const int width = padded(chunk().width);
    return Chunk::of(width, side(), padded((width + kSides - 1) / kSides));
  }

  ATTNKIT_DEVICE void load_queries() const {
    const TileCopy<T, kRows, kThreads, kKeyWidth> copy(memory().queries, a.query_layout,
                                                       {0, p.keys.channels});
    copy.start([&](int r) {
      const AttentionRow row = memory().rows[r];
      return SourceRow{p.query.at(item().kv.sequence, row.token, row.head), true};
    });
    // An int8 query runs in fp16 or fp32.
    if constexpr (!std::is_same_v<T, BFloat16>) {
      if (!a.query_layout.is_narrow) return;
      ptx::wait_for_copies();
      copy.expand();
    }
  }

  ATTNKIT_DEVICE void sweep() {
    outputs_ = {};
    softmax_.reset();
    const Sweep& sweep = item().sweep;
    if (sweep.tiles == 0) return;
    load_queries();
    const KvPipeline<T, Shape> pipeline(a);
    pipeline.start();
#pragma unroll 1
    for (unsigned tile = 0; tile < sweep.tiles; ++tile) {
      Scores scores = multiply(pipeline.wait_for_keys(tile));
      const Tile<T> values = pipeline.wait_for_values(tile);
      PerSlot decay{};
      if (Softmax::has_scores()) {
        if constexpr (kSides > 1) gather(scores);
        if (!sweep.is_plain(tile)) {
          softmax_.apply_rule(scores, tile);
          // A warp on its own passes over a tile that it cannot see, as there is no barrier left to meet.
          if (kSides == 1 && !sweep.edits_weights && scores.are_all_hidden()) continue;
        }
        decay = softmax_.exponentiate(scores);
      }
      if (sweep.edits_weights) edit_weights(scores, decay, values, tile);
      add_values(scores, decay, values);
    }
    ptx::wait_for_copies();
  }

  // QK^T. Warps that share their rows leave their dot products in shared memory.
  ATTNKIT_DEVICE Scores multiply(Tile<T> keys) const {
    constexpr int kKeyParts = kSides / kDepthParts;
    constexpr int kDepth = kKeyWidth / kDepthParts;
    const int part = side() / kKeyParts;
    const int first_key = side() % kKeyParts * (kKeys / kKeyParts);
    Sums<kRowSteps, kKeys / kKeyParts / 8> dots;
    add_qk<kDepth>(dots, memory().queries.from(warp_row(), part * kDepth),
                   keys.from(first_key, part * kDepth), p.keys.channels);
    if constexpr (kSides == 1) {
      return dots;
    } else {
      dots.store(memory().dots.from(part * kRows + warp_row(), first_key));
      return {};
    }
  }

  ATTNKIT_DEVICE void gather(Scores& scores) const {
#pragma unroll
    for (int part = 0; part < kDepthParts; ++part)
      scores.add_to_slot(0, memory().dots.at(part * kRows + Softmax::row_of(0)));
  }

  // Brings each row's number from the lanes that have its scores to those that have its outputs.
  ATTNKIT_DEVICE Floats<Outputs::kSlots> for_outputs(const PerSlot& terms) const {
    if constexpr (kSides == 1) {
      return terms;
    } else {
      if (Softmax::has_scores() && Softmax::leads_row()) memory().row_terms[Softmax::row_of(0)] = terms.at[0];
      __syncthreads();
      Floats<Outputs::kSlots> own;
#pragma unroll
      for (int slot = 0; slot < Outputs::kSlots; ++slot) own.at[slot] = memory().row_terms[output_row(slot)];
      return own;
    }
  }

  ATTNKIT_DEVICE void rescale(const PerSlot& decay) {
    const auto factors = for_outputs(decay);
    outputs_.for_each([&](int slot, int, float& x) { x *= factors.at[slot]; });
  }

  ATTNKIT_DEVICE void add_values(Scores& weights, const PerSlot& decay, Tile<T> values) {
    const Chunk columns = warp_columns();
    if constexpr (kSides == 1) {
      const Rounded<T, kRowSteps, kKeys / 8> rounded(weights);
      if (softmax_.has_own_divisor()) softmax_.update_divisors(decay, rounded.row_sums());
      rescale(decay);
      add_pv(outputs_, rounded, values, columns.width);
    } else {
      if (Softmax::has_scores()) weights.store_slot(0, memory().weights.at(Softmax::row_of(0)));
      if (Softmax::has_scores() && softmax_.has_own_divisor()) {
        float sum = 0;
        weights.for_each([&](int, int, float x) { sum += widen(narrow<T>(x)); });
        softmax_.update_divisors(decay, {sum_of_lanes<Scores::kRowLanes>(sum)});
      }
      rescale(decay);  // whose barrier serves the weights too
      add_pv(outputs_, StoredWeights<T, kKeys>{memory().weights.from(warp_row())},
             values.from(0, columns.first), columns.width);
    }
  }

  ATTNKIT_DEVICE void edit_weights(Scores& weights, PerSlot& decay, Tile<T> values, unsigned tile) {
    if constexpr (!std::is_same_v<T, BFloat16>) {
      if (p.int8_query && Softmax::has_scores()) softmax_.round_to_levels(weights, decay);
      if (p.int8_query && !item().sweep.is_fallback) return;
    }
    // What these two add must not decay, so the earlier sums decay first.
    if (Softmax::has_scores())
      softmax_.update_divisors(decay, p.rule.dropout ? softmax_.drop(weights, tile) : PerSlot{});
    rescale(decay);
#pragma unroll
    for (float& x : decay.at) x = 1;
    if constexpr (kSides > 1) __syncthreads();
    if (item().sweep.is_fallback) set_aside(weights, values);
  }

  // Adds what is not finite among the values to the rows that give it a weight, and then zeros it for the PV
  // product.
  ATTNKIT_DEVICE void set_aside(Scores& weights, Tile<T> values) {
    const auto for_each_non_finite = [&](int key, auto visit) {
#pragma unroll 1
      for (int c = thread_index(); c < chunk().width; c += kThreads) {
        if (!is_finite(widen(*values.at(key, c)))) visit(*values.at(key, c));
      }
    };
#pragma unroll 1
    for (int key = 0; key < kKeys; ++key) {
      bool any = false;
      for_each_non_finite(key, [&](T&) { any = true; });
      if (__syncthreads_or(any) == 0) continue;
      add_non_finite(weights, values, key);
      __syncthreads();
      for_each_non_finite(key, [](T& value) { value = {}; });
    }
    __syncthreads();
  }

  ATTNKIT_DEVICE void add_non_finite(Scores& weights, Tile<T> values, int key) {
    PerSlot own{};
    weights.for_each([&](int slot, int i, float x) {
      if (Scores::column_of(i) == key) own.at[slot] = x;
    });
#pragma unroll
    for (float& x : own.at) x = sum_of_lanes<Scores::kRowLanes>(x);
    const auto key_weights = for_outputs(own);
    const Chunk columns = warp_columns();
#pragma unroll
    for (int i = 0; i < Outputs::kLaneColumns; ++i) {
      const int column = Outputs::column_of(i);
      const float value = column < columns.width ? widen(*values.at(key, columns.first + column)) : 0;
#pragma unroll
      for (int slot = 0; slot < Outputs::kSlots; ++slot) {
        if (!is_finite(value) && key_weights.at[slot] != 0) outputs_.at[slot][i] += value;
      }
    }
  }

  ATTNKIT_DEVICE void store_results() const {
    const Chunk columns = warp_columns();
    outputs_.store(memory().results.from(warp_row(), columns.first), columns.width);
    if (Softmax::has_scores()) softmax_.store_states();
  }

  Softmax softmax_;
  Outputs outputs_;
};

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kSizes.threads(), kIsFloat32<T> ? 1 : Shape::kSizes.blocks)
    attend(const __grid_constant__ AttentionArguments<T> a) {
  for (bool any = take_item(a, true); any; any = take_item(a, false)) AttentionBlock<T, Shape>(a).run();
}

template <class T, class Shape>
void (*attention_kernel())(AttentionArguments<T>) {
  return attend<T, Shape>;
}

#define ATTNKIT_ATTENTION_KERNEL(T, Shape) \
  template void (*attention_kernel<T, Shape>())(AttentionArguments<T>)
#define ATTNKIT_16_BIT_ATTENTION_KERNELS(Shape) \
  ATTNKIT_ATTENTION_KERNEL(BFloat16, Shape);    \
  ATTNKIT_ATTENTION_KERNEL(Half, Shape)

}  // namespace attnkit::cuda
