#pragma once

// One tile of dense attention's backward pass: its operands, and its scores, computed anew.

#include "cuda/common/kept_weights.h"
#include "cuda/sm80/attention_grad/shapes.h"
#include "cuda/sm80/gemm.h"

namespace attnkit::cuda {

// The kept rows are those of the item in shared memory.
template <class T, class Shape>
struct GradientTile {
  static constexpr bool kKeepsKeys = Shape::kSizes.keeps_keys;
  static constexpr bool kIsFixed = Shape::kSizes.is_fixed();
  static constexpr int kWidth = Shape::kSizes.width;
  static constexpr int kChannels = Shape::kSizes.channels;
  static constexpr int kThreads = Shape::kSizes.threads();
  static constexpr int kKeptRows = Shape::kSizes.kept_rows();
  static constexpr int kSweptRows = Shape::kSizes.swept_rows;
  static constexpr int kRowSteps = Shape::kSizes.row_steps;
  using Dots = Sums<kRowSteps, kSweptRows / 8>;

  const GradientArguments<T>& a;
  int swept_head;
  unsigned first_swept;
  int turn;  // which of its two buffers the swept side is in

  static ATTNKIT_DEVICE int warp_row() { return warp_index() * kRowSteps * kStep; }

  ATTNKIT_DEVICE GradientMemory<T> memory() const {
    if constexpr (kIsFixed) {
      constexpr GradientMemory<T> kFixed(Shape::kSizes, kWidth);
      return kFixed;
    } else {
      return a.memory;
    }
  }

  ATTNKIT_DEVICE GradientItem& item() const { return memory().item[0]; }
  ATTNKIT_DEVICE Tile<T> swept(int operand) const {
    return memory().swept[operand].moved(turn * memory().stage_bytes);
  }

  ATTNKIT_DEVICE Chunk chunk_of(int operand, int index) const {
    return Chunk::of(a.kept_layouts[operand].channels, index, kChannels);
  }

  ATTNKIT_DEVICE void start_kept(int chunk) const {
    const GradientItem& own = item();
    const DenseSequence::Rows all = own.sequence.side(kKeepsKeys);
    const int first = all.first + own.first_kept;
    const int count = all.count - own.first_kept;
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const View& view = a.kept[operand];
      TileCopy<T, kKeptRows, kThreads, kWidth>(memory().kept[operand], a.kept_layouts[operand],
                                               chunk_of(operand, chunk))
          .start(StridedRows{view.at(own.sequence.number, first, own.kept_head), view.strides[1], count});
    }
    if constexpr (!kKeepsKeys) start_terms(0, kKeptRows, own.kept_head, own.first_kept, count);
  }

  // A tile past the item's last head has no rows.
  ATTNKIT_DEVICE void start_swept(int chunk) const {
    constexpr CopyPlace kPlace = kKeepsKeys && kWidth == 128 ? CopyPlace::kFoundAnew : CopyPlace::kKept;
    const GradientItem own = item();
    const int count =
        swept_head < own.end_head ? static_cast<int>(own.sequence.side(!kKeepsKeys).count - first_swept) : 0;
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const View& view = a.swept[operand];
      const std::byte* first =
          own.swept_operands[operand] + first_swept * view.strides[1] + swept_head * view.strides[2];
      TileCopy<T, kSweptRows, kThreads, kWidth, kPlace>(swept(operand), a.swept_layouts[operand],
                                                        chunk_of(operand, chunk))
          .start(StridedRows{first, view.strides[1], count});
    }
    if constexpr (kKeepsKeys) start_terms(turn * kSweptRows, kSweptRows, swept_head, first_swept, count);
  }

  // Adds a chunk's part of q . k for operand 0, or of grad_out . v for operand 1.
  ATTNKIT_DEVICE void add_dots(Dots& dots, int operand, int chunk) const {
    add_qk<kWidth>(dots, memory().kept[operand].from(warp_row()), swept(operand),
                   chunk_of(operand, chunk).width);
  }

  // Returns once a chunk of both sides is in shared memory.
  ATTNKIT_DEVICE void load(int chunk) const {
    __syncthreads();
    start_kept(chunk);
    start_swept(chunk);
    ptx::wait_for_copies();
    __syncthreads();
  }

  // The chunks go in the forward pass's order, so that a score has the same bits.
  ATTNKIT_DEVICE void load_and_multiply(Dots& dots, Dots& value_dots) const {
#pragma unroll 1
    for (int chunk = 0; chunk < a.chunks; ++chunk) {
      load(chunk);
      add_dots(dots, 0, chunk);
      add_dots(value_dots, 1, chunk);
    }
  }

  ATTNKIT_DEVICE bool is_plain() const { return first_swept - item().first_plain < item().plain_count; }

  // Calls visit(the row's terms, slot, i, element).
  template <class Visit>
  ATTNKIT_DEVICE void for_each_with_terms(Dots& numbers, Visit visit) const {
    const RowTerms* own =
        &memory().terms[kKeepsKeys ? turn * kSweptRows + Dots::first_column() : warp_row() + Dots::row_of(0)];
    numbers.for_each([&](int slot, int i, float& x) {
      visit(own[kKeepsKeys ? Dots::steps_to(i) : 8 * slot], slot, i, x);
    });
  }

  // Turns dot products into scores under the whole rule, and returns their slopes.
  ATTNKIT_DEVICE Dots apply_rule(Dots& scores) const {
    constexpr Along kAxis = kKeepsKeys ? Along::kQueries : kIsFixed ? Along::kDenseKeys : Along::kKeys;
    const ScoreRule& rule = ptx::read_anew(a).p.rule;
    const DenseSequence& s = item().sequence;
    Dots slopes;
    slopes.for_each([](int, int, float& x) { x = 1; });
    if (!a.unit.is_dot) scores.for_each([&](int, int, float& x) { x *= rule.scale; });
    // A thread's slots lie 8 rows apart.
    const int64_t query = kKeepsKeys ? first_swept + Dots::first_column() : kept_row(0);
    const RowRule corner = rule_for_row(rule, s.number, query, query_head(), s.first_position + query)
                               .from_key(rule, kKeepsKeys ? kept_row(0) : first_swept + Dots::first_column());
    const auto each = [&](auto visit) {
#pragma unroll
      for (int slot = 0; slot < Dots::kSlots; ++slot) {
        const RowRule first = kKeepsKeys ? corner.from_key(rule, 8 * slot) : corner.later(rule, 8 * slot);
#pragma unroll
        for (int i = 0; i < Dots::kLaneColumns; ++i)
          visit(Site<kAxis>{first, Dots::steps_to(i)}, scores.at[slot][i], slopes.at[slot][i]);
      }
    };
    edit_scores<Lacking<ScoreEdit::kSlotBias, ScoreEdit::kExclusion>>(rule, each, [&] {
#pragma unroll
      for (int slot = 0; slot < Dots::kSlots; ++slot) {
        const Range seen = swept_rows_joined_to(rule, s, {kept_row(slot), kept_row(slot) + 1}).to_any;
        const uint64_t visible = bits_between(seen.begin - first_swept, seen.end - first_swept);
        scores.keep_columns(slot, visible, -INFINITY);
        slopes.keep_columns(slot, visible, 0);
      }
    });
    return slopes;
  }

  ATTNKIT_DEVICE KeptWeights<Dots> draw_dropout() const {
    const detail::AttentionGradProblem& p = ptx::read_anew(a).p;
    const auto number_of = [&](int64_t query) {
      return p.row_number(item().sequence.number, item().sequence.queries.first + query, query_head());
    };
    if constexpr (kKeepsKeys) {
      return KeptWeights<Dots>::of_columns(
          p.rule.dropout, [&](int slot) { return static_cast<uint32_t>(kept_row(slot)); },
          [&](int column) { return number_of(first_swept + column); });
    } else {
      return KeptWeights<Dots>::of_rows(p.rule.dropout, first_swept,
                                        [&](int slot) { return number_of(kept_row(slot)); });
    }
  }

  // The swept rows that the band joins to these kept ones.
  static ATTNKIT_DEVICE detail::Visibility swept_rows_joined_to(const ScoreRule& rule, const DenseSequence& s,
                                                                Range kept) {
    kept = kept.intersect({0, s.side(kKeepsKeys).count});
    if (kept.empty()) return {};
    if constexpr (!kKeepsKeys) return rule.visibility(s.keys.count, kept.shifted(s.first_position));
    const auto queries_seeing = [&](Range keys) {
      return rule.positions_seeing(keys).shifted(-s.first_position).intersect({0, s.queries.count});
    };
    return {queries_seeing(kept),
            queries_seeing({kept.begin, kept.begin + 1}).intersect(queries_seeing({kept.end - 1, kept.end}))};
  }

  // The item of a block that keeps the rows from `first` on.
  static ATTNKIT_DEVICE GradientItem item_for(const GradientArguments<T>& a, const DenseSequence& s, int head,
                                              int first, int chunk) {
    const detail::AttentionGradProblem& p = a.p;
    const detail::Visibility rows = swept_rows_joined_to(p.rule, s, Range{0, kKeptRows}.shifted(first));
    const bool any_plain = a.unit.is_dot && !p.rule.dropout && rows.to_all.size() >= kSweptRows;
    const int first_swept = s.side(!kKeepsKeys).first;
    return {.sequence = s,
            .kept_head = head,
            .first_kept = first,
            .chunk = chunk,
            .end_head = static_cast<int>(kKeepsKeys ? (head + 1) * p.group : head / p.group + 1),
            .begin = static_cast<unsigned>(rows.to_any.begin),
            .end = static_cast<unsigned>(rows.to_any.end),
            .first_plain = static_cast<unsigned>(rows.to_all.begin),
            .plain_count = any_plain ? static_cast<unsigned>(rows.to_all.size() - kSweptRows + 1) : 0,
            .swept_operands = {a.swept[0].at(s.number, first_swept), a.swept[1].at(s.number, first_swept)},
            .terms = a.terms.at(s.number, 0, s.queries.first)};
  }

 private:
  ATTNKIT_DEVICE int64_t kept_row(int slot) const {
    return int64_t{item().first_kept} + warp_row() + Dots::row_of(slot);
  }
  ATTNKIT_DEVICE int query_head() const { return kKeepsKeys ? swept_head : item().kept_head; }

  // A row past the end gets zeros, and is hidden or never written.
  ATTNKIT_DEVICE void start_terms(int place, int rows, int head, unsigned first, int count) const {
    const int r = static_cast<int>(lasting_thread_number());
    if (rows < kThreads && r >= rows) return;
    ptx::copy_async(ptx::address_of(&memory().terms[place + r]),
                    item().terms + head * a.terms.head_stride + first + r, r < count);
  }
};

}  // namespace attnkit::cuda
