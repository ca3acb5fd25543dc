#pragma once

// How attention is cut into items on the device, and how a row's result is written.

#include "cuda/common/kv_sequences.h"

namespace attnkit::cuda {

// A *row* is one query head of one token. The rows of a KV head go together, in tiles.
inline constexpr int kFewRows = 16;
// The lanes that write one row: each takes a run, and so together 128 channels.
inline constexpr int kResultLanes = 16;

// Split-KV: where a KV sequence is cut into splits. That depends on its sequence alone, so the batch changes
// no bit of a result.
struct KvSplits {
  Range keys;
  int64_t split_length = 0;
  int splits = 1;

  ATTNKIT_DEVICE Range split(int index) const {
    return keys.intersect({keys.begin + index * split_length, keys.begin + (index + 1) * split_length});
  }
};

// A row's softmax over some keys. Both sums are of exp(score - max).
struct SoftmaxState {
  float max;
  float sum;
  float divisor;  // the sum that the output is divided by: of the weights as the PV product took them
};

struct AttentionPlan : KvSequences {
  // The items are in two lists: of the sequences with at most kFewRows rows together (the decode path), and
  // of the others (the prefill path). A *unit* is one tile of rows over one split, and each list says where
  // each sequence's units start.
  int64_t* unit_starts[2];
  int tile_rows[2];
  // The partial results of the KV splits: [owner, query head, states_each].
  float* states;
  int states_each;

  // A sequence with more new tokens has enough tiles as it is, and its KV sequence is not split.
  constexpr int most_split_tokens() const { return p.addressing.indexed() ? 4 : 16; }
  constexpr int most_states() const { return p.kv_heads <= 2 ? 64 : 32; }
  // A split is long enough that writing and reading a split's states takes a fraction of the time of reading
  // its keys.
  static constexpr int64_t shortest_split(int64_t rows) { return larger(round_up(8 * rows, 64), 256); }

  // Each sequence owns states, unless many short ones are packed. Those with enough keys to be split then
  // start in different stretches of that many keys, and each stretch owns states.
  constexpr int64_t state_owners() const {
    const int64_t stretches = p.addressing.capacity / shortest_split(1);
    return p.addressing.packed() ? smaller(p.layout.sequences, stretches) : p.layout.sequences;
  }

  // The rows that share their keys. With indexed addressing each token has keys of its own.
  ATTNKIT_HOST_DEVICE int64_t rows_together(int64_t tokens) const {
    return p.addressing.indexed() ? p.group : tokens * p.group;
  }
  ATTNKIT_HOST_DEVICE int list_of(int64_t tokens) const { return rows_together(tokens) > kFewRows ? 1 : 0; }
  ATTNKIT_HOST_DEVICE int64_t tiles_of(int64_t tokens, int rows) const {
    return ceil_div(rows_together(tokens), rows) * (p.addressing.indexed() ? tokens : 1);
  }

  ATTNKIT_DEVICE KvSplits best_splits_of(const KvSequence& h) const {
    const int64_t tokens = h.tokens.size();
    if (states_each == 0 || tokens == 0 || tokens > most_split_tokens())
      return {{0, detail::kMaxLength}, detail::kMaxLength};
    Range keys;
    for (int64_t token = h.tokens.begin; token < h.tokens.end; ++token)
      keys = keys.hull(visible_keys(h, token));
    const int64_t even = round_up(ceil_div(keys.size(), most_states() / tokens), 64);
    const int64_t length = larger(even, shortest_split(rows_together(tokens)));
    return {keys, length, static_cast<int>(larger(ceil_div(keys.size(), length), 1))};
  }

  // The same, unless the plan was made for shorter lengths and has listed fewer splits. Those then grow
  // longer.
  ATTNKIT_DEVICE KvSplits splits_of(const KvSequence& h) const {
    const KvSplits best = best_splits_of(h);
    if (best.splits == 1) return best;
    const int list = list_of(h.tokens.size());
    const int64_t units = unit_starts[list][h.sequence + 1] - unit_starts[list][h.sequence];
    const int64_t listed = units / tiles_of(h.tokens.size(), tile_rows[list]);
    return best.splits <= listed
               ? best
               : KvSplits{best.keys, ceil_div(best.keys.size(), listed), static_cast<int>(listed)};
  }

  // A state is the output, in whole runs, and then its SoftmaxState.
  constexpr int output_floats() const { return static_cast<int>(round_up(p.values.channels, kRun)); }
  constexpr int state_floats() const { return output_floats() + 4; }
  ATTNKIT_DEVICE SoftmaxState& softmax_in(float* state) const {
    return element<SoftmaxState>(state + output_floats());
  }

  // `token` counts from the sequence's first.
  ATTNKIT_DEVICE float* state_of(int64_t sequence, int64_t head, int64_t token, int splits, int split) const {
    const int64_t owner = state_owners() < p.layout.sequences
                              ? p.addressing.starts.integer(sequence) / shortest_split(1)
                              : sequence;
    return states + ((owner * p.query_heads + head) * states_each + token * splits + split) * state_floats();
  }

  // kResultLanes lanes write a chunk of a row's result, from its softmax state and the runs of its weighted
  // sum.
  template <class WeightedRun>
  ATTNKIT_DEVICE void write_result(int64_t sequence, int64_t token, int64_t head, Chunk chunk,
                                   SoftmaxState softmax, WeightedRun weighted_run) const {
    auto [max, sum, divisor] = softmax;
    float kept = 1;
    if (p.rule.sinks) {
      const float sink = number(p.rule.sinks, head);
      const float joint = fmaxf(max, sink);
      kept = expf(max - joint);
      const float sink_weight = expf(sink - joint);
      sum = sum * kept + sink_weight;
      divisor = divisor * kept + sink_weight;
      max = joint;
    }
    const float factor = kept * p.rule.dropout.kept_gain;
    const int lane = lane_index() % kResultLanes;
    const Line out{p.out.at(sequence, token, head, chunk.first), p.out.dtype, p.out.strides[3], chunk.width};
#pragma unroll 1
    for (int c = lane * kRun; c < chunk.width; c += kResultLanes * kRun) {
      Floats<kRun> run = weighted_run(c);
#pragma unroll
      for (float& x : run.at) x = sum == 0 ? 0 : x * factor / divisor;
      if (p.quirks.value_scale_per_query_head) {
        const View& scales = p.values.scale;
        const Floats<kRun> factors =
            Line{scales.at(head, chunk.first), scales.dtype, scales.strides[1], chunk.width}.run(c).load();
#pragma unroll
        for (int i = 0; i < kRun; ++i) run.at[i] *= factors.at[i];
      }
      out.run(c).store(run);
    }
    if (lane != 0 || chunk.first != 0) return;
    if (p.lse) element<float>(p.lse.at(sequence, token, head)) = max + logf(sum);
    if (p.softmax_max) element<float>(p.softmax_max.at(sequence, token, head)) = sum == 0 ? -INFINITY : max;
    if (p.softmax_sum) element<float>(p.softmax_sum.at(sequence, token, head)) = sum;
  }
};

}  // namespace attnkit::cuda
