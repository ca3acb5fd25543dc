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

// Where a row's weighted sum goes: times `factor`, and over `divisor` unless that is 0.
struct RowResult {
  std::byte* data;
  float factor;
  float divisor;

  // fp32 divides each value, so that a row with one key gets that key's value exactly.
  template <class T>
  ATTNKIT_DEVICE void normalize(Floats<kRun>& run) const {
    const float ratio = kIsFloat32<T> ? 0 : factor / divisor;
#pragma unroll
    for (float& x : run.at) x = divisor == 0 ? 0 : kIsFloat32<T> ? x * factor / divisor : x * ratio;
  }
};

struct AttentionPlan : KvSequences {
  // The items are in two lists: of the sequences with at most kFewRows rows together (the decode path), and
  // of the others (the prefill path). A *unit* is one tile of rows over one split, and each list says where
  // each sequence's units start.
  int64_t* unit_starts[2];
  int tile_rows[2];
  // A *state* is the partial result of one row over one split. They are [query head, state_room], and a
  // sequence's start at its `state_starts`.
  float* states;
  int64_t* state_starts;
  int64_t state_room;

  // A sequence with more new tokens has enough tiles as it is, and its KV sequence is not split.
  constexpr int most_split_tokens() const { return p.addressing.indexed() ? 4 : 64; }
  static constexpr int kMostStatesOfSequence = 128;
  // A split has at least this many keys for each row, so that its states take far fewer bytes than its keys.
  static constexpr int kKeysForEachRow = 6;
  static constexpr int kShortestSplit = 160;

  // A sequence alone should fill the GPU, and a batch of long ones should write few states. As the splits may
  // not depend on the batch, their number grows with the square root of the keys.
  constexpr int most_splits(int64_t tokens, int64_t keys) const {
    if (tokens == 0 || tokens > most_split_tokens()) return 1;
    const int rows = static_cast<int>(rows_together(tokens));
    const int limit = smaller(p.kv_heads <= 2 ? 64 : 32, kMostStatesOfSequence / static_cast<int>(tokens));
    const int64_t shortest = larger(kKeysForEachRow * int64_t{rows}, kShortestSplit);
    const int64_t grain = larger(rows / 2, 8);
    int splits = 0;
    for (int bit = 64; bit > 0; bit /= 2) {
      const int more = splits + bit;
      if (more <= limit && more * shortest <= keys && (more - 1) * (more - 1) * grain < keys) splits = more;
    }
    return larger(splits, 1);
  }

  // The rows that share their keys. With indexed addressing each token has keys of its own.
  constexpr int64_t rows_together(int64_t tokens) const {
    return p.addressing.indexed() ? p.group : tokens * p.group;
  }
  ATTNKIT_HOST_DEVICE int list_of(int64_t tokens) const { return rows_together(tokens) > kFewRows ? 1 : 0; }
  ATTNKIT_HOST_DEVICE int64_t tiles_of(int64_t tokens, int rows) const {
    return ceil_div(rows_together(tokens), rows) * (p.addressing.indexed() ? tokens : 1);
  }

  ATTNKIT_DEVICE KvSplits best_splits_of(const KvSequence& h) const {
    const KvSplits whole{{0, detail::kMaxLength}, detail::kMaxLength};
    if (state_room == 0 || h.tokens.empty() || h.tokens.size() > most_split_tokens()) return whole;
    // Unless the tokens have positions of their own, the first and the last bound the others' keys.
    Range keys = p.addressing.indexed() ? visible_keys(h, 0) : Range{};
    if (p.layout.positions) {
      for (int64_t token = h.tokens.begin; token < h.tokens.end; ++token)
        keys = keys.hull(visible_keys(h, token));
    } else if (!p.addressing.indexed()) {
      keys =
          p.rule.visibility(h.length, Range{0, h.tokens.size()}.shifted(position(h, h.tokens.begin))).to_any;
    }
    const int splits = most_splits(h.tokens.size(), keys.size());
    if (splits == 1) return whole;
    const int64_t length = round_up(ceil_div(keys.size(), splits), 64);
    return {keys, length, static_cast<int>(ceil_div(keys.size(), length))};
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
    return states + (head * state_room + state_starts[sequence] + token * splits + split) * state_floats();
  }

  // Takes the sink into a row's softmax, and writes its statistics if asked to.
  ATTNKIT_DEVICE RowResult finish_row(int64_t sequence, int64_t token, int64_t head, SoftmaxState softmax,
                                      bool writes_statistics) const {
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
    if (writes_statistics) {
      if (p.lse) element<float>(p.lse.at(sequence, token, head)) = max + logf(sum);
      if (p.softmax_max) element<float>(p.softmax_max.at(sequence, token, head)) = sum == 0 ? -INFINITY : max;
      if (p.softmax_sum) element<float>(p.softmax_sum.at(sequence, token, head)) = sum;
    }
    return {p.out.at(sequence, token, head), kept * p.rule.dropout.kept_gain, divisor};
  }

  ATTNKIT_DEVICE Line output_line(const RowResult& result) const {
    return {result.data, p.out.dtype, p.out.strides[3], p.values.channels};
  }
};

}  // namespace attnkit::cuda
