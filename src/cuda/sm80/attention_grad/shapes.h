#pragma once

// The blocks of dense attention's backward pass. A block *keeps* some rows of one side and *sweeps* those of
// the other. Each side is a pair of operands, (query, grad_out) or (key, value), so the same code serves
// whichever is kept.

#include "cuda/common/row_terms.h"
#include "ops/attention/problem.h"

namespace attnkit::cuda {

struct GradientSizes {
  bool keeps_keys = false;
  int warps = 4;
  int row_steps = 1;  // of 16 kept rows, for each warp
  int swept_rows = 32;
  int width = kAnyWidth;
  int channels = 0;  // that a block sums. In the general kernel they also bound a tile's width
  int blocks = 1;    // how many a multiprocessor has to have registers for

  constexpr int kept_rows() const { return warps * row_steps * kStep; }
  constexpr int threads() const { return warps * kWarp; }
  constexpr bool is_fixed() const { return width != kAnyWidth; }
};

// The fixed shapes give a thread 128 sums, or 64 for the smallest head, and up to 32 scores.
template <int Width>
struct KeptQueries {
  static constexpr GradientSizes kSizes{
      .row_steps = Width <= 128 ? 2 : 1, .width = Width, .channels = Width, .blocks = 2};
};

template <int Width>
struct KeptKeys {
  static constexpr GradientSizes kSizes{.keeps_keys = true,
                                        .warps = Width <= 128 ? 8 : 4,
                                        .swept_rows = Width <= 128 ? 64 : 32,
                                        .width = Width,
                                        .channels = smaller(Width, 128)};
};

template <int Channels, bool KeepsKeys>
struct GeneralGradient {
  static constexpr GradientSizes kSizes{.keeps_keys = KeepsKeys, .channels = Channels, .blocks = 2};
};

template <class T>
inline constexpr int kGeneralGradientChannels = 256 / sizeof(T);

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
  ScoreUnit unit;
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

  DenseSequence() = default;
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

// What a block keeps and sweeps. Rows count from the start of their sequence.
struct GradientItem {
  DenseSequence sequence;
  int kept_head;
  int first_kept;
  int chunk;  // of the channels that it sums
  int end_head;
  // Of each swept head it takes the rows from `begin` up to `end`. The end of the last tile may pass the
  // largest int.
  unsigned begin;
  unsigned end;
  // A tile needs nothing of the rule if its first row is among these.
  unsigned first_plain;
  unsigned plain_count;
  // Of the sequence's first swept row, in head 0.
  const std::byte* swept_operands[2];
  const RowTerms* terms;
};

// Where the arrays lie. In a fixed kernel they are constants.
template <class T>
struct GradientMemory {
  Shared<GradientItem> item;
  Shared<RowTerms> terms;  // of the kept queries, or of two tiles of swept ones
  Tile<T> kept[2];
  Tile<T> swept[2];
  int stage_bytes = 0;  // between the swept side's two buffers
  Tile<T> spare;
  Tile<float> results;  // takes the memory of the tiles
  int bytes = 0;

  GradientMemory() = default;
  constexpr GradientMemory(GradientSizes sizes, int width) {
    SharedLayout layout;
    item = layout.array<GradientItem>(1);
    terms = layout.array<RowTerms>(sizes.keeps_keys ? 2 * sizes.swept_rows : sizes.kept_rows());
    for (Tile<T>& tile : kept) tile = layout.tile<T>(sizes.kept_rows(), width);
    for (Tile<T>& tile : swept) tile = layout.tile<T>(sizes.swept_rows, width);
    stage_bytes = layout.bytes() - swept[0].offset;
    layout.array<std::byte>(stage_bytes);
    spare = layout.tile<T>(kIsFloat32<T> ? sizes.kept_rows() : 0, sizes.swept_rows);
    layout.reuse_from(kept[0].offset);
    results = layout.tile<float>(sizes.kept_rows(), larger(smaller(width, sizes.channels), sizes.swept_rows));
    bytes = layout.bytes();
  }
};

template <class T>
struct GradientArguments : GradientCall {
  View kept[2], swept[2];  // [sequence, token, head, channel]
  RowLayout kept_layouts[2], swept_layouts[2];
  int chunks;
  GradientMemory<T> memory;

  GradientArguments(const GradientCall& call, GradientSizes sizes) : GradientCall(call) {
    const View sides[2][2] = {{p.query, p.grad_out}, {p.keys.rows, p.values.rows}};
    for (int operand = 0; operand < 2; ++operand) {
      const int channels = operand == 0 ? p.keys.channels : p.values.channels;
      kept[operand] = sides[sizes.keeps_keys ? 1 : 0][operand];
      swept[operand] = sides[sizes.keeps_keys ? 0 : 1][operand];
      kept_layouts[operand] = layout_of(kept[operand], 3, channels);
      swept_layouts[operand] = layout_of(swept[operand], 3, channels);
    }
    const int widest = larger(p.keys.channels, p.values.channels);
    chunks = static_cast<int>(ceil_div(widest, sizes.channels));
    memory = {sizes, sizes.is_fixed() ? sizes.width : smaller(widest, sizes.channels)};
  }

  bool suits(int width) const {
    return kept_layouts[0].suits(width) && kept_layouts[1].suits(width) && swept_layouts[0].suits(width) &&
           swept_layouts[1].suits(width) && has_dense_mask_rows(p.rule);
  }
};

// The host cannot count the tiles of packed sequences. So each sequence's tiles are numbered from here, which
// leaves them enough numbers and at most one to spare.
constexpr int64_t first_packed_tile(int64_t sequence, int64_t start, int rows) {
  return start / rows + sequence;
}

// A shape's kernel. Each side has a file that instantiates it, so that they compile side by side.
template <class T, class Shape>
void (*gradient_kernel())(GradientArguments<T>);

}  // namespace attnkit::cuda
