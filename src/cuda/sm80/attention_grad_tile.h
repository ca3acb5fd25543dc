#pragma once

// One tile of dense attention's backward pass: its scores, computed anew, and their gradients. A block
// *keeps* some rows of one side and *sweeps* those of the other. Each side is a pair of operands, (query,
// grad_out) or (key, value), so the same code serves whichever is kept.

#include "cuda/common/kept_weights.h"
#include "cuda/common/row_terms.h"
#include "cuda/sm80/gemm.h"
#include "ops/attention/problem.h"

namespace attnkit::cuda {

inline constexpr int kKeptRows = 64;
inline constexpr int kSweptRows = 32;
inline constexpr int kGradientThreads = kKeptRows / kStep * kWarp;
// A larger head goes through shared memory in chunks.
template <class T>
inline constexpr int kGradientChunk = 256 / sizeof(T);

// Where the row terms lie: [sequence, head, token], in which packed sequences count as one.
struct DenseRowTerms {
  const RowTerms* data;
  int64_t sequence_stride;
  int64_t head_stride;

  ATTNKIT_DEVICE const RowTerms* at(int64_t sequence, int64_t head, int64_t token) const {
    return data + sequence * sequence_stride + head * head_stride + token;
  }
};

// What all the kernels of a backward pass are given.
struct GradientCall {
  detail::AttentionGradProblem p;
  DenseRowTerms terms;
  const bool* packing_is_valid;  // null unless the sequences are packed

  // The starts of packed sequences may be used only if this holds.
  ATTNKIT_DEVICE bool is_valid() const { return packing_is_valid == nullptr || *packing_is_valid; }
};

// The queries and keys of one sequence.
struct DenseSequence {
  struct Rows {
    int first;  // in the tensors
    int count;
  };

  int number;
  Rows queries, keys;
  int first_position;  // of its first query

  ATTNKIT_DEVICE DenseSequence(const detail::AttentionProblem& p, int64_t sequence)
      : number(static_cast<int>(sequence)),
        queries(rows_of(p.layout.starts, p.layout.tokens)),
        keys(rows_of(p.addressing.starts, p.addressing.capacity)),
        first_position(static_cast<int>(p.layout.first_position(queries.count, keys.count))) {}

  ATTNKIT_DEVICE const Rows& side(bool of_keys) const { return of_keys ? keys : queries; }

 private:
  ATTNKIT_DEVICE Rows rows_of(const View& starts, int64_t tokens) const {
    const int64_t first = starts ? starts.integer(number) : 0;
    return {static_cast<int>(first), static_cast<int>(starts ? starts.integer(number + 1) - first : tokens)};
  }
};

template <class T>
struct GradientSide {
  View operands[2];  // [sequence, token, head, channel]
  RowLayout layouts[2];
  Tile<T> tiles[2][2];  // [turn][operand]
  Shared<RowTerms> terms[2];
};

template <class T>
struct GradientArguments : GradientCall {
  int chunks;
  Shared<DenseSequence> sequence;  // a block that keeps keys has no registers for it
  GradientSide<T> kept, swept;
  Tile<float> biases;  // [query, key]
  Shared<uint16_t> kept_weights;
  Tile<T> spare;
  Tile<float> results;  // takes the memory of the tiles

  // Lays out the shared memory, and returns its bytes.
  int lay_out(bool keeps_keys) {
    const int widest = larger(p.keys.channels, p.values.channels);
    const int width = smaller(widest, kGradientChunk<T>);
    chunks = static_cast<int>(ceil_div(widest, kGradientChunk<T>));
    SharedLayout layout;
    sequence = layout.array<DenseSequence>(1);
    const auto side = [&](bool keys, int rows, int turns) {
      const View first = keys ? p.keys.rows : p.query;
      const View second = keys ? p.values.rows : p.grad_out;
      GradientSide<T> made{
          {first, second},
          {layout_of<T>(first, 3, p.keys.channels), layout_of<T>(second, 3, p.values.channels)},
          {},
          {}};
      for (int turn = 0; turn < turns; ++turn) {
        for (Tile<T>& tile : made.tiles[turn]) tile = layout.tile<T>(rows, width);
        made.terms[turn] = layout.array<RowTerms>(keys ? 0 : rows);
      }
      return made;
    };
    kept = side(keeps_keys, kKeptRows, 1);
    swept = side(!keeps_keys, kSweptRows, 2);
    if (has_bias(p.rule))
      biases = layout.tile<float>(keeps_keys ? kSweptRows : kKeptRows, keeps_keys ? kKeptRows : kSweptRows);
    if (p.rule.dropout) kept_weights = layout.array<uint16_t>(KeptWeights<kKeptRows, kSweptRows>::kWords);
    spare = layout.tile<T>(kIsFloat32<T> ? kKeptRows : 0, kSweptRows);
    layout.reuse_from(kept.tiles[0][0].offset);
    results = layout.tile<float>(kKeptRows, larger(width, kSweptRows));
    return layout.bytes();
  }
};

// Rows count from the start of their sequence. `turn` says which of its two buffers the swept side is in.
template <class T, bool KeepsKeys>
struct GradientTile {
  using Dots = Sums<1, kSweptRows / 8>;

  const GradientArguments<T>& a;
  int kept_head, first_kept;
  int swept_head;
  unsigned first_swept;  // the end of the last tile may pass the largest int

  static ATTNKIT_DEVICE int warp_row() { return warp_index() * kStep; }

  ATTNKIT_DEVICE Chunk chunk_of(int operand, int index) const {
    return Chunk::of(a.kept.layouts[operand].channels, index, kGradientChunk<T>);
  }

  // The swept rows that the band joins to any of the kept ones.
  ATTNKIT_DEVICE Range rows_to_sweep() const {
    const DenseSequence& s = a.sequence[0];
    const Range own =
        Range{first_kept, int64_t{first_kept} + kKeptRows}.intersect({0, s.side(KeepsKeys).count});
    if constexpr (KeepsKeys)
      return a.p.rule.positions_seeing(own).shifted(-s.first_position).intersect({0, s.queries.count});
    return a.p.rule.visibility(s.keys.count, own.shifted(s.first_position)).to_any;
  }

  // Brings the biases and dropout's bits into shared memory. Returns false if the mask hides the whole tile.
  ATTNKIT_DEVICE bool stage() const {
    const ScoreRule& rule = a.p.rule;
    if (!has_bias(rule) && !rule.dropout) return true;
    __syncthreads();
    const bool any_visible = !has_bias(rule) || fill_biases();
    if (rule.dropout) {
      kept_weights().draw(rule.dropout, static_cast<uint32_t>(first_key()), [&](int row) {
        return a.p.row_number(a.sequence->number, a.sequence->queries.first + first_query() + row,
                              query_head());
      });
    }
    return __syncthreads_or(any_visible) != 0;
  }

  ATTNKIT_DEVICE void start_both_sides(int turn, int chunk) const {
    start(a.kept, KeepsKeys, 0, kept_head, first_kept, kKeptRows, chunk);
    start(a.swept, !KeepsKeys, turn, swept_head, first_swept, kSweptRows, chunk);
  }

  ATTNKIT_DEVICE void start_next_swept(int turn) const {
    start(a.swept, !KeepsKeys, turn, swept_head, first_swept + kSweptRows, kSweptRows, 0);
  }

  // Adds a chunk's part of q . k and of grad_out . v.
  ATTNKIT_DEVICE void add_dots(Dots& dots, Dots& value_dots, int turn, int chunk) const {
    add_qk(dots, a.kept.tiles[0][0].from(warp_row()), a.swept.tiles[turn][0], chunk_of(0, chunk).width);
    add_qk(value_dots, a.kept.tiles[0][1].from(warp_row()), a.swept.tiles[turn][1], chunk_of(1, chunk).width);
  }

  // Replaces the dots with their gradients and, in a block that keeps keys, the value dots with the weights.
  ATTNKIT_DEVICE void differentiate(Dots& dots, Dots& value_dots, int turn) const {
    const auto by_dot = [](const RowTerms& terms, Score score, float& dot, float& value_dot) {
      terms.differentiate<T>(score, dot, value_dot);
    };
    apply_dropout(value_dots);
    if (is_plain()) {
      const StagedSite site{scale_for(a.p.rule, a.sequence->number), nullptr};
      for_each(dots, value_dots, [&](int query, int, float& dot, float& value_dot) {
        by_dot(terms_of(query, turn), score_of(a.p.rule, TileKind::kPlain, site, dot), dot, value_dot);
      });
    } else {
      for_each_score(dots, value_dots, turn, by_dot);
    }
    if constexpr (KeepsKeys) apply_dropout(value_dots);
  }

  // Replaces the dots with the gradients of the mask's entries.
  ATTNKIT_DEVICE void differentiate_mask(Dots& dots, Dots& value_dots, int turn) const {
    apply_dropout(value_dots);
    for_each_score(dots, value_dots, turn,
                   [](const RowTerms& terms, Score score, float& dot, float value_dot) {
                     dot = terms.mask_gradient<T>(score, value_dot);
                   });
  }

 private:
  static constexpr int kQueries = KeepsKeys ? kSweptRows : kKeptRows;
  static constexpr int kKeys = KeepsKeys ? kKeptRows : kSweptRows;

  // Clamps a limit that counts from the tile's corner, so that the test for each score takes 32 bits and few
  // registers.
  static ATTNKIT_DEVICE int within_tile(int64_t limit) {
    return static_cast<int>(larger(smaller(limit, kKeptRows), -kKeptRows));
  }

  ATTNKIT_DEVICE int query_head() const { return KeepsKeys ? swept_head : kept_head; }
  ATTNKIT_DEVICE int64_t first_query() const { return KeepsKeys ? int64_t{first_swept} : first_kept; }
  ATTNKIT_DEVICE int64_t first_key() const { return KeepsKeys ? first_kept : int64_t{first_swept}; }
  ATTNKIT_DEVICE KeptWeights<kQueries, kKeys> kept_weights() const { return {a.kept_weights}; }
  ATTNKIT_DEVICE RowTerms terms_of(int query, int turn) const {
    return KeepsKeys ? a.swept.terms[turn][query] : a.kept.terms[0][query];
  }

  ATTNKIT_DEVICE void start(const GradientSide<T>& side, bool of_keys, int turn, int head, int64_t first,
                            int rows, int chunk) const {
    const int sequence = a.sequence->number;
    const DenseSequence::Rows all = a.sequence->side(of_keys);
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      start_copy(side.tiles[turn][operand], rows, side.layouts[operand], chunk_of(operand, chunk),
                 {thread_index(), kGradientThreads}, [&](int r) {
                   return first + r < all.count
                              ? side.operands[operand].at(sequence, all.first + first + r, head)
                              : nullptr;
                 });
    }
    if (const int r = thread_index(); !of_keys && r < rows) {
      const int64_t token = all.first + smaller(first + r, all.count - 1);
      ptx::copy_async<sizeof(RowTerms)>(&side.terms[turn][r], a.terms.at(sequence, head, token));
    }
  }

  // Neighbouring threads read neighbouring keys. Returns whether any of this thread's is visible.
  ATTNKIT_DEVICE bool fill_biases() const {
    const ScoreRule& rule = a.p.rule;
    const DenseSequence s = a.sequence[0];
    const int column = thread_index() % kKeys;
    const int64_t key = first_key() + column;
    const RowRule first =
        rule_for_row(rule, s.number, first_query(), query_head(), s.first_position + first_query());
    const Range seeing = rule.positions_seeing({key, key + 1}).shifted(-first.position);
    const int begin = within_tile(seeing.begin);
    const int end =
        key < s.keys.count ? within_tile(smaller(seeing.end, s.queries.count - first_query())) : 0;
    bool any_visible = false;
#pragma unroll 1
    for (int row = thread_index() / kKeys; row < kQueries; row += kGradientThreads / kKeys) {
      const float bias = row >= begin && row < end ? bias_of(rule, first.later(rule, row), key) : -INFINITY;
      *a.biases.at(row, column) = bias;
      any_visible = any_visible || bias != -INFINITY;
    }
    return any_visible;
  }

  // Calls visit(query, key, the element of each of the two), counting from the tile's corner.
  template <class Visit>
  static ATTNKIT_DEVICE void for_each(Dots& first, Dots& second, Visit visit) {
    first.for_each_pair(second, [&](int slot, int column, float& x, float& y) {
      const int row = warp_row() + Dots::row_of(slot);
      visit(KeepsKeys ? column : row, KeepsKeys ? row : column, x, y);
    });
  }

  ATTNKIT_DEVICE void apply_dropout(Dots& numbers) const {
    if (!a.p.rule.dropout) return;
    for_each(numbers, numbers, [&](int query, int key, float& x, float&) {
      x = kept_weights().has(query, key) ? x * a.p.rule.dropout.kept_gain : 0;
    });
  }

  // Whether the warp's part of the tile needs only the scale.
  ATTNKIT_DEVICE bool is_plain() const {
    const DenseSequence& s = a.sequence[0];
    const Range kept = Range{0, kStep}.shifted(int64_t{first_kept} + warp_row());
    const Range swept = Range{0, kSweptRows}.shifted(first_swept);
    const Range queries = KeepsKeys ? swept : kept;
    const detail::Visibility visible = a.p.rule.visibility(s.keys.count, queries.shifted(s.first_position));
    return queries.end <= s.queries.count &&
           a.p.rule.classify(visible, KeepsKeys ? kept : swept) == TileKind::kPlain;
  }

  // The site of a score whose bias is in shared memory. Dense attention has no slots and no exclusion.
  struct StagedSite {
    float row_scale;
    const float* staged_bias;

    ATTNKIT_DEVICE float scale() const { return row_scale; }
    static ATTNKIT_DEVICE float slot_bias() { return unsupported(); }
    static ATTNKIT_DEVICE float slot_bias_scale() { return unsupported(); }
    static ATTNKIT_DEVICE bool is_excluded() { return unsupported() != 0; }
    ATTNKIT_DEVICE float bias() const { return *staged_bias; }
  };

  // Calls visit(the row's terms, the score under the whole rule, dot, value dot).
  template <class Visit>
  ATTNKIT_DEVICE void for_each_score(Dots& dots, Dots& value_dots, int turn, Visit visit) const {
    const ScoreRule& rule = a.p.rule;
    const DenseSequence& s = a.sequence[0];
    const int queries = within_tile(s.queries.count - first_query());
    const int keys = within_tile(s.keys.count - first_key());
    const Range band = rule.band.shifted(s.first_position + first_query() - first_key());
    const int band_begin = within_tile(band.begin);
    const int band_end = within_tile(band.end);
    const float scale = scale_for(rule, s.number);
    for_each(dots, value_dots, [&](int query, int key, float& dot, float& value_dot) {
      Score score{-INFINITY, 0};
      if (query < queries && key < keys && key - query >= band_begin && key - query < band_end)
        score = score_of(rule, TileKind::kMixed, StagedSite{scale, a.biases.at(query, key)}, dot);
      visit(terms_of(query, turn), score, dot, value_dot);
    });
  }
};

}  // namespace attnkit::cuda
