#pragma once

// The register-tiled matrix product, out (+)= left x right. Words of `left` are broadcast; `right` gives
// whole vectors, from a packed panel or straight from a cache.

#include <algorithm>

#include "cpu/kernels/gemm/dot.h"
#include "cpu/kernels/prefetch.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// 6 x 4 sums, 4 vectors of `right` and a broadcast fill 29 of 32 registers; 6 x 2 fill 15 of 16.
inline constexpr int kTileRows = 6;
inline constexpr int kPanelVectors = kRegisters / 8;
inline constexpr int kPanelWidth = kPanelVectors * kLanes;

// Depths, in words, are multiples of this.
inline constexpr int kDepthStep = 4;

struct Matrix {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Matrix at(int64_t row_index, int64_t column) const { return {row(row_index) + column, stride}; }
};

struct Target {
  Matrix matrix;
  bool accumulate = false;
  const float* row_gains = nullptr;   // scales what an integer product accumulates
  const float* row_decays = nullptr;  // scales what the matrix held, as a float product accumulates

  Target at(int64_t row, int64_t column) const {
    const auto from_row = [&](const float* factors) { return factors != nullptr ? factors + row : nullptr; };
    return {matrix.at(row, column), accumulate, from_row(row_gains), from_row(row_decays)};
  }
};

// Whether a row of `left` is a row of its matrix, or a column.
enum class Left : uint8_t { kPlain, kTransposed };

template <Left Layout>
Matrix left_at(Matrix left, int64_t row, int64_t word) {
  return Layout == Left::kPlain ? left.at(row, word) : left.at(word, row);
}

// Where vector `vector` of word `word` lies in a right-hand side packed as [panel][word][kPanelVectors].
constexpr int64_t packed_offset(int64_t vector, int64_t word, int64_t words) {
  return (vector / kPanelVectors * words + word) * kPanelWidth + vector % kPanelVectors * kLanes;
}

// Sums start from zero and join the target at the end, so a long sum is added up in two levels and its
// rounding error grows with neither level's full length. `ahead` should be a local of the caller.
template <class Dot, int Rows, int Vectors, Left Layout = Left::kPlain, class Right>
[[gnu::always_inline]] inline void multiply_tile(Matrix left, Right right, int depth, Target target,
                                                 Prefetcher& ahead) {
  typename Dot::Sum sums[Rows][Vectors] = {};
  int64_t word = 0;
  const auto multiply_step = [&](auto) __attribute__((always_inline)) {
    constexpr bool kIsPlain = Layout == Left::kPlain;
    const float* lines[kIsPlain ? Rows : kDepthStep];
    const float* line = left.data;
    unroll<kIsPlain ? Rows : kDepthStep>([&](auto i) {
      // Hidden from GCC, which would keep an offset on the stack for each word of each line.
      if (!__builtin_constant_p(left.stride)) asm volatile("" : "+r"(line));
      lines[i] = line;
      line += left.stride;
    });
    ahead.step<Right::template kPrefetchBytes<Vectors>>();
    unroll<kDepthStep>([&](auto step) {
      Vec operands[Vectors];
      right.load_word(word + step, operands);
      unroll<Vectors>([&](auto v) { operands[v] = in_register(operands[v]); });
      unroll<Rows>([&](auto row) {
        const auto factor = load_factor(lines[kIsPlain ? +row : +step] + (kIsPlain ? +step : +row));
        unroll<Vectors>([&](auto v) { sums[row][v] = Dot::multiply_add(factor, operands[v], sums[row][v]); });
        unroll<Vectors>([&](auto v) { hold_here(sums[row][v]); });
        keep_until_here(factor);
      });
      unroll<Vectors>([&](auto v) { keep_until_here(operands[v]); });
    });
    left = left_at<Layout>(left, 0, kDepthStep);
    word += kDepthStep;
  };
  do {  // NOLINT(bugprone-infinite-loop): each step advances `word`
    unroll<Right::kStepsAtOnce>(multiply_step);
  } while (word < depth);

  unroll<Rows>([&](auto row) {
    const float* factors = Dot::kIsInteger ? target.row_gains : target.row_decays;
    const Vec factor = splat(factors != nullptr ? factors[row] : 1);
    unroll<Vectors>([&](auto v) {
      float* place = target.matrix.row(row) + v * kLanes;
      const Vec value = Dot::as_float(sums[row][v]);
      if (!target.accumulate) return store(place, value);
      store(place, Dot::kIsInteger ? fma(value, factor, load(place)) : fma(load(place), factor, value));
    });
  });
}

// Cuts `rows` into the fewest tiles of at most MaxRows, as even as can be. Calls body(first row, a tile's
// rows as a constant, tiles) for the longer tiles and then for the shorter.
template <int MaxRows, class Body>
[[gnu::always_inline]] inline void for_row_tiles(int rows, Body body) {
  int tiles = (rows + MaxRows - 1) / MaxRows;
  int first = 0;
  unroll<MaxRows>([&](auto i) {
    constexpr int kLength = MaxRows - i;
    const int count = rows - first - (kLength - 1) * tiles;
    if (count <= 0) return;
    body(first, std::integral_constant<int, kLength>{}, count);
    first += count * kLength;
    tiles -= count;
  });
}

// No column of a packed right-hand side is longer, and it is above 0. NaN if one holds a NaN.
template <class Dot>
float longest_column(const float* packed, int words, int vectors) {
  Vec top{};
  for (int v = 0; v < vectors; v += 2) {
    typename Dot::Sum squares[2][kDepthStep] = {};
    const float* word = packed + packed_offset(v, 0, words);
    for (int64_t left = words; left > 0; left -= kDepthStep, word += kDepthStep * kPanelWidth) {
      unroll<2 * kDepthStep>([&](auto i) {
        const Vec operand = load(word + i / 2 * kPanelWidth + i % 2 * kLanes);
        squares[i % 2][i / 2] = Dot::multiply_add(operand, operand, squares[i % 2][i / 2]);
      });
    }
    unroll<2>([&](auto i) {
      const auto sum = (squares[i][0] + squares[i][1]) + (squares[i][2] + squares[i][3]);
      top = max_magnitude(top, abs(Dot::as_float(sum)));
    });
  }
  return __builtin_sqrtf(reduce_max_magnitude(top) + 0x1p-100F);
}

// The product with a right-hand side of `words` words a panel, of which `depth` are used. `vectors` is
// even.
template <class Dot, Left Layout = Left::kPlain>
void multiply_packed(Matrix left, int rows, const float* packed, int words, int depth, int vectors,
                     const Target& target, Prefetcher& prefetcher);

}  // namespace attnkit::cpu::ATTNKIT_ISA
