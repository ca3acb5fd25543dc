#pragma once

// A cube of Floyd attention's scores: 16 n by 16 m by 16 pivots. The first pair has one GEMM for each n, and
// the second pair one for each m, so warp w takes n = w of the one and m = w of the other. The second result
// crosses through shared memory to the warps that have the first, whose rows are then the pairs (w, m).

#include "cuda/common/kept_weights.h"
#include "cuda/common/mask_gradient.h"
#include "cuda/common/row_terms.h"
#include "cuda/sm80/gemm.h"
#include "ops/floyd/floyd_attention.h"

namespace attnkit::cuda::floyd {

inline constexpr int kEdge = kStep;
inline constexpr int kThreads = kEdge * kWarp;
// A block sums one chunk of the channels. The general kernel also takes a head through shared memory in
// chunks.
template <class T>
inline constexpr int kMostChannels = 128 / sizeof(T);

enum class Pass {
  kOutput,         // keeps (n, m) and sweeps the pivots
  kQueryGradient,  // the same
  kPairGradient,   // keeps (n, pivot) and sweeps m. With n and m exchanged it serves the second pair
  kMaskGradient,   // keeps a cube of the mask's entries and sweeps the axes along which it broadcasts
};

// Each three make one dot product, x[n, m] . (first[n, pivot] + second[m, pivot]).
enum Operand { kQuery, kKey1, kKey2, kGradOut, kValue1, kValue2, kOperands };

// kEdge tiles of kEdge rows, one for each warp.
template <class T>
struct Slices {
  Tile<T> rows;
  int slice_pitch = 0;

  Slices() = default;
  // A gap of one vector between the slices keeps `across` free of bank conflicts.
  constexpr Slices(SharedLayout& layout, int channels, int gap_vectors = 1)
      : rows{0, padded(channels) + kVectorElements<T>},
        slice_pitch(kEdge * rows.pitch + gap_vectors * kVectorElements<T>) {
    rows.offset = layout.array<T>(kEdge * slice_pitch).offset;
  }

  ATTNKIT_DEVICE Tile<T> slice(int index) const { return rows.from(0, index * slice_pitch); }
  // The tile made of that row of every slice.
  ATTNKIT_DEVICE Tile<T> across(int row) const { return {rows.from(row).offset, slice_pitch}; }
};

// One warp's 16 x 16 part of the cube.
using Cells = Sums<1, kEdge / 8>;

// Where cells cross between the warps by m and those by n. It holds up to two cubes of floats.
struct Crossing {
  static constexpr int kCubeFloats = kEdge * kEdge;  // of one m
  // With this gap between the slices of m, neither kind of warp meets a bank conflict.
  static constexpr int kGapVectors = 2;

  Shared<float> floats;
  int slice_floats = 0;

  // Pivots lie in groups of 8, so that a warp by m reads or writes one stretch of memory.
  ATTNKIT_DEVICE float* at(int cube, int n, int m, int pivot) const {
    return &floats[m * slice_floats + cube * kCubeFloats + pivot / 8 * 8 * kEdge + n * 8 + pivot % 8];
  }

  template <bool ByM>
  ATTNKIT_DEVICE void put(int cube, const Cells& cells) const {
    for_each_pair<ByM>(cube, [&](int slot, int i, float* pair) {
      Floats<2>{cells.at[slot][i], cells.at[slot][i + 1]}.store<float>(pair);
    });
  }

  template <bool ByM>
  ATTNKIT_DEVICE Cells get(int cube) const {
    Cells cells;
    for_each_pair<ByM>(cube, [&](int slot, int i, const float* pair) {
      const Floats<2> two = Floats<2>::load<float>(pair);
      cells.at[slot][i] = two.at[0];
      cells.at[slot][i + 1] = two.at[1];
    });
    return cells;
  }

 private:
  template <bool ByM, class Visit>
  ATTNKIT_DEVICE void for_each_pair(int cube, Visit visit) const {
    const int row = Cells::row_of(0);
    float* own = at(cube, ByM ? row : warp_index(), ByM ? warp_index() : row, 0) + Cells::first_column();
#pragma unroll
    for (int slot = 0; slot < Cells::kSlots; ++slot) {
#pragma unroll
      for (int i = 0; i < Cells::kLaneColumns; i += 2)
        visit(slot, i, own + 8 * slot * (ByM ? 8 : slice_floats) + Cells::steps_to(i) * kEdge);
    }
  }
};

struct alignas(16) BatchAndHead {
  int batch;
  int head;
  int64_t first_pair;  // the number of its first pair
};

// Where the arrays lie. In a fixed kernel they are constants.
template <class T>
struct Memory {
  Shared<float> row_factors;       // [n, m]
  Shared<const std::byte*> heads;  // where each operand starts for the block's batch and head
  Shared<BatchAndHead> batch_and_head;
  Slices<T> operands[kOperands];
  Crossing crossing;
  Slices<float> results;  // takes the memory of the operands
  int bytes = 0;

  Memory() = default;
  // In a fixed kernel each operand has memory of its own. In the general one, the second three use the first
  // three's.
  constexpr Memory(Pass pass, int width, bool is_fixed) {
    SharedLayout layout;
    row_factors = layout.array<float>(kEdge * kEdge);
    heads = layout.array<const std::byte*>(kOperands);
    batch_and_head = layout.array<BatchAndHead>(1);
    for (int operand = 0; operand < kOperands; ++operand) {
      const bool is_own = operand < kGradOut || (is_fixed && (operand != kGradOut || pass != Pass::kOutput));
      // The keys and values all have the crossing's gap, so that one register addresses them.
      const int gap = operand % 3 == 0 ? 1 : Crossing::kGapVectors;
      operands[operand] = is_own ? Slices<T>(layout, width, gap) : operands[operand - kGradOut];
    }
    if (is_fixed && pass != Pass::kOutput) {
      // Six operands leave no room, but a warp has finished with its slice of value2 by then.
      crossing = {{operands[kValue2].rows.offset},
                  operands[kValue2].slice_pitch * int{sizeof(T)} / int{sizeof(float)}};
    } else {
      const int floats = (pass == Pass::kOutput ? 1 : 2) * Crossing::kCubeFloats +
                         Crossing::kGapVectors * kVectorElements<float>;
      crossing = {layout.array<float>(kEdge * floats), floats};
    }
    layout.reuse_from(operands[0].rows.offset);
    results = Slices<float>(layout, width);
    bytes = layout.bytes();
  }
};

template <class T>
struct Arguments {
  detail::FloydGradProblem p;
  View operands[kOperands];  // [batch, head, slice, row, channel]
  RowLayout layouts[kOperands];
  const RowTerms* terms;
  int64_t n_step, m_step;  // in the numbering of pairs that `terms` and dropout use
  MaskGradientTiling mask_tiling;
  bool has_edits;
  int chunk_channels;
  int chunks;
  Memory<T> memory;
};

template <class T, Pass Kind, int Width>
struct Cube {
  static constexpr bool kIsFixed = Width != kAnyWidth;

  const Arguments<T>& a;
  int batch = 0, head = 0;
  int n = 0, m = 0, pivot = 0;  // its corner

  ATTNKIT_DEVICE Memory<T> memory() const {
    if constexpr (kIsFixed) {
      constexpr Memory<T> kFixed(Kind, Width, true);
      return kFixed;
    } else {
      return a.memory;
    }
  }

  ATTNKIT_DEVICE BatchAndHead find_batch_and_head() const {
    return {batch, head, (batch * a.p.heads + head) * a.p.n * a.p.m};
  }

  // A sweep changes neither, and has no registers to keep them in.
  ATTNKIT_DEVICE BatchAndHead batch_and_head() const {
    return Kind == Pass::kMaskGradient ? find_batch_and_head() : memory().batch_and_head[0];
  }

  ATTNKIT_DEVICE Chunk chunk_of(int index) const { return Chunk::of(a.p.channels, index, a.chunk_channels); }

  template <Operand Which>
  ATTNKIT_DEVICE Tile<T> own_slice() const {
    return memory().operands[Which].slice(warp_index());
  }

  // Starts to copy the warp's slices of these operands. A cube past the end has no rows.
  template <Operand... Which>
  ATTNKIT_DEVICE void start(int chunk = 0) const {
    __syncwarp();
    (start_slice<Which>(own_slice<Which>(), chunk), ...);
    ptx::commit_copies();
  }

  // The same into the slices of the two keys, which no other warp reads.
  template <Operand First, Operand Second>
  ATTNKIT_DEVICE void start_over_keys(int chunk) const {
    __syncwarp();
    start_slice<First>(own_slice<kKey1>(), chunk);
    start_slice<Second>(own_slice<kKey2>(), chunk);
  }

  // Adds a chunk's part of the dot products of `X` with its first pair by n, and with its second by m.
  template <Operand X>
  ATTNKIT_DEVICE void add_dots(Cells& by_n, Cells& by_m, int chunk = 0) const {
    add_qk<Width>(by_n, own_slice<X>(), own_slice<static_cast<Operand>(X + 1)>(), chunk_of(chunk).width);
    add_qk<Width>(by_m, memory().operands[X].across(warp_index()), own_slice<static_cast<Operand>(X + 2)>(),
                  chunk_of(chunk).width);
  }

  // The same for the whole head. The general kernel loads the operands first.
  template <Operand X>
  ATTNKIT_DEVICE void multiply(Cells& by_n, Cells& by_m) const {
    if constexpr (kIsFixed) {
      add_dots<X>(by_n, by_m);
    } else {
#pragma unroll 1
      for (int chunk = 0; chunk < a.chunks; ++chunk) {
        __syncthreads();
        start<X, static_cast<Operand>(X + 1), static_cast<Operand>(X + 2)>(chunk);
        ptx::wait_for_copies();
        __syncthreads();
        add_dots<X>(by_n, by_m, chunk);
      }
    }
  }

  // Adds the cells that the warps by m have put in the crossing.
  ATTNKIT_DEVICE void add_crossed(int cube, Cells& by_n) const {
    const Cells crossed = memory().crossing.template get<false>(cube);
    by_n.for_each([&](int slot, int i, float& x) { x += crossed.at[slot][i]; });
  }

  // Unsigned, as in `start_slice`, or the compiler keeps each in 64 bits.
  ATTNKIT_DEVICE unsigned own_n() const { return static_cast<unsigned>(n) + thread_number() / kWarp; }
  ATTNKIT_DEVICE unsigned own_m(int slot) const { return static_cast<unsigned>(m) + Cells::row_of(slot); }

  ATTNKIT_DEVICE bool has_pair(int slot) const {
    return own_n() < static_cast<unsigned>(a.p.n) && own_m(slot) < static_cast<unsigned>(a.p.m);
  }

  ATTNKIT_DEVICE int64_t pair_number(int slot) const {
    return batch_and_head().first_pair + own_n() * a.n_step + own_m(slot) * a.m_step;
  }

  ATTNKIT_DEVICE RowTerms pair_terms(int slot) const {
    return has_pair(slot) ? a.terms[pair_number(slot)] : RowTerms::none<T>();
  }

  // Turns dot products into scores. Returns whether the cube is plain, and otherwise sets the slopes.
  ATTNKIT_DEVICE bool apply_rule(Cells& scores, Cells& slopes) const {
    scores.for_each([&](int, int, float& x) { x *= a.p.rule.scale; });
    const int pivots = static_cast<int>(a.p.pivots) - pivot;
    if (!a.has_edits && pivots >= kEdge) return true;
    const ScoreRule& rule = ptx::read_anew(a).p.rule;
    const BatchAndHead own = batch_and_head();
    const auto is_inside = [&](int slot, int i) { return has_pair(slot) && Cells::column_of(i) < pivots; };
    slopes.for_each([](int, int, float& x) { x = 1; });
    const auto each = [&](auto visit) {
#pragma unroll
      for (int slot = 0; slot < Cells::kSlots; ++slot) {
        const RowRule row{.mask = rule.mask.rows.at(own.batch, own.head, own_n(), own_m(slot))};
        const RowRule first = row.from_key(rule, pivot + Cells::first_column());
#pragma unroll
        for (int i = 0; i < Cells::kLaneColumns; ++i)
          visit(Site<Along::kKeys>{first, Cells::steps_to(i), nullptr, is_inside(slot, i)},
                scores.at[slot][i], slopes.at[slot][i]);
      }
    };
    edit_scores<Lacking<ScoreEdit::kSlotBias, ScoreEdit::kAlibi>>(rule, each, [&] {
      scores.for_each([&](int slot, int i, float& x) {
        if (is_inside(slot, i)) return;
        x = -INFINITY;
        slopes.at[slot][i] = 0;
      });
    });
    return false;
  }

  ATTNKIT_DEVICE KeptWeights<Cells> draw_dropout() const {
    const Cube same{ptx::read_anew(a), batch, head, n, m, pivot};
    return KeptWeights<Cells>::of_rows(same.a.p.rule.dropout, pivot,
                                       [&](int slot) { return same.pair_number(slot); });
  }

 private:
  template <Operand Which>
  ATTNKIT_DEVICE void start_slice(Tile<T> tile, int chunk) const {
    constexpr bool kIsOverPairs = Which % 3 == 0;
    constexpr bool kIsSecond = Which % 3 == 2;
    const View& view = a.operands[Which];
    // Each size is at most the largest int, which the corner of a cube past the end may exceed.
    const unsigned slice = static_cast<unsigned>(kIsSecond ? m : n) + warp_index();
    const unsigned first = kIsOverPairs ? m : pivot;
    const bool has_slice = slice < static_cast<unsigned>(kIsSecond ? a.p.m : a.p.n);
    const int rows =
        has_slice ? static_cast<int>(static_cast<unsigned>(kIsOverPairs ? a.p.m : a.p.pivots) - first) : 0;
    const std::byte* start = Kind == Pass::kMaskGradient ? view.at(batch, head) : memory().heads[Which];
    TileCopy<T, kEdge, kWarp, Width>(tile, a.layouts[Which], chunk_of(chunk))
        .start(StridedRows{start + slice * view.strides[2], view.strides[3], rows, first});
  }
};

}  // namespace attnkit::cuda::floyd
