#pragma once

// The inner loop of the vector GEMMs, C (+)= A x B. Words of A are broadcast. B gives whole vectors, from a
// packed panel or straight from a cache.

#include <type_traits>

#include "cpu/kernels/gemm/dot.h"
#include "cpu/kernels/gemm/micro_kernel.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// 6 x 4 sums, 4 vectors of B and a broadcast fill 29 of 32 registers; 6 x 2 fill 15 of 16.
inline constexpr int kTileRows = 6;
inline constexpr int kPanelVectors = kRegisters / 8;
inline constexpr int kPanelWidth = kPanelVectors * kLanes;

// Depths, in words, are multiples of this.
inline constexpr int kDepthStep = 4;

// Whether a row of A lies along a row of its matrix of words, or down a column.
enum class ALayout : uint8_t { kPlain, kTransposed };

template <ALayout Layout>
Matrix a_at(Matrix a, int64_t row, int64_t word) {
  return Layout == ALayout::kPlain ? a.at(row, word) : a.at(word, row);
}

// Sums start from zero and join the target at the end, so a long sum is added up in two levels and its
// rounding error grows with neither level's full length. `ahead` should be a local of the caller, so that it
// stays in registers.
template <class Dot, int Rows, int Vectors, ALayout Layout = ALayout::kPlain, class BSource>
[[gnu::always_inline]] inline void multiply_tile(Matrix a, BSource b, int depth, Target target,
                                                 Prefetcher& ahead) {
  typename Dot::Sum sums[Rows][Vectors] = {};
  int64_t word = 0;
  const auto multiply_step = [&](auto) __attribute__((always_inline)) {
    constexpr bool kIsPlain = Layout == ALayout::kPlain;
    const float* lines[kIsPlain ? Rows : kDepthStep];
    const float* line = a.data;
    unroll<kIsPlain ? Rows : kDepthStep>([&](auto i) {
      // This hides the address from GCC, which would keep an offset on the stack for each word of each line.
      if (!__builtin_constant_p(a.stride)) asm volatile("" : "+r"(line));
      lines[i] = line;
      line += a.stride;
    });
    ahead.step<BSource::template kPrefetchBytes<Vectors>>();
    unroll<kDepthStep>([&](auto step) {
      Vec operands[Vectors];
      b.load_word(word + step, operands);
      unroll<Vectors>([&](auto v) { operands[v] = in_register(operands[v]); });
      unroll<Rows>([&](auto row) {
        const auto factor = load_factor(lines[kIsPlain ? +row : +step] + (kIsPlain ? +step : +row));
        unroll<Vectors>([&](auto v) { sums[row][v] = Dot::multiply_add(factor, operands[v], sums[row][v]); });
        unroll<Vectors>([&](auto v) { hold_here(sums[row][v]); });
        keep_until_here(factor);
      });
      unroll<Vectors>([&](auto v) { keep_until_here(operands[v]); });
    });
    a = a_at<Layout>(a, 0, kDepthStep);
    word += kDepthStep;
  };
  do {  // NOLINT(bugprone-infinite-loop): each step advances `word`
    unroll<BSource::kStepsAtOnce>(multiply_step);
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

}  // namespace attnkit::cpu::ATTNKIT_ISA
