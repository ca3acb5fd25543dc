#include "cpu/kernels/matrix/matrix_micro_kernel.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

constexpr int kBandRows = MatrixUnit::kBandRows;

template <int Vectors, class Body>
[[gnu::always_inline]] inline void for_vectors(int rows, Body body) {
  for (int r = 0; r < rows; ++r) unroll<Vectors>([&](auto v) { body(r, v * kLanes); });
}

// The unit adds to floats where they lie. Rows that do not fill their band go through a copy and the same
// instructions, so a row's bits do not depend on its neighbours.
template <int Bands, int Vectors>
void multiply_floats(const MatrixUnit::Strip<1>& a, int rows, const float* b, int steps, const Target& c,
                     Prefetcher& ahead) {
  alignas(kCacheLine) float copy[Bands * kBandRows * kBlock];
  const bool is_whole = rows == Bands * kBandRows;
  const Matrix sums = is_whole ? c.matrix : Matrix{copy, kBlock};
  if (c.accumulate && !is_whole) {
    for_vectors<Vectors>(Bands * kBandRows, [&](int r, int column) {
      store(sums.row(r) + column, r < rows ? load(c.matrix.row(r) + column) : Vec{});
    });
  }
  MatrixUnit::multiply<Vec, Bands, Vectors>(a, b, steps, sums, c.accumulate, ahead);
  if (is_whole) return;
  for_vectors<Vectors>(
      rows, [&](int r, int column) { store(c.matrix.row(r) + column, load(sums.row(r) + column)); });
}

template <int Bands, int Terms>
void multiply_integers(const MatrixUnit::Strip<Terms>& a, int rows, const float* b, int steps,
                       const Target& c, Prefetcher& ahead) {
  alignas(kCacheLine) float words[Bands * kBandRows * kBlock];
  const Matrix sums{words, kBlock};
  MatrixUnit::multiply<Ints, Bands, 2>(a, b, steps, sums, false, ahead);
  for_vectors<2>(rows, [&](int r, int column) {
    auto sum = load<Bits>(sums.row(r) + column);
    if constexpr (Terms == 2) sum = (sum << 8) + load<Bits>(sums.row(kBandRows + r) + column);
    const Vec value = to_float(as<Ints>(sum));
    float* place = c.matrix.row(r) + column;
    store(place,
          c.accumulate ? fma(value, splat(c.row_gains != nullptr ? c.row_gains[r] : 1), load(place)) : value);
  });
}

template <Operands Kind, int Bands>
[[gnu::flatten, gnu::noinline]] void multiply_strip(Matrix a, int rows, const PackedB& b, const Target& c,
                                                    Prefetcher& prefetcher) {
  using Gemm = MatrixMicroKernel<Kind>;
  const int steps = Gemm::depth_words(b.depth) / MatrixUnit::kStepWords;
  const MatrixUnit::Strip<kTermsOf<Kind>> strip(a, rows, steps);
  Prefetcher ahead = prefetcher;
  for (int column = 0; column < b.columns; column += kBlock) {
    const float* panel = b.words + Gemm::b_offset(column / kLanes, 0, Gemm::depth_words(b.packed_depth));
    if constexpr (Gemm::kIsInteger) {
      multiply_integers<Bands>(strip, rows, panel, steps, c.at(0, column), ahead);
    } else if (column + kLanes < b.columns) {
      multiply_floats<Bands, 2>(strip, rows, panel, steps, c.at(0, column), ahead);
    } else {
      multiply_floats<Bands, 1>(strip, rows, panel, steps, c.at(0, column), ahead);
    }
  }
  prefetcher = ahead;
}

}  // namespace

template <Operands Kind>
void MatrixMicroKernel<Kind>::multiply(Matrix a, int rows, const PackedB& b, const Target& c,
                                       Prefetcher& prefetcher) {
  // Most rows' maxima stay, and their decay is 1.
  for (int r = 0; c.accumulate && c.row_decays != nullptr && r < rows && b.depth > 0; ++r) {
    for (int column = 0; c.row_decays[r] != 1 && column < b.columns; column += kLanes)
      store(c.matrix.row(r) + column, load(c.matrix.row(r) + column) * c.row_decays[r]);
  }
  for (int row = 0; row < rows && b.depth > 0; row += kTile.rows) {
    const int count = std::min(+kTile.rows, rows - row);
    const auto loop = count > kBandRows ? multiply_strip<Kind, 2> : multiply_strip<Kind, kTermsOf<Kind>>;
    loop(a.at(row, 0), count, b, c.at(row, 0), prefetcher);
  }
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): a template argument
#define ATTNKIT_INSTANTIATE(kind)                                                                       \
  template void MatrixMicroKernel<Operands::kind>::multiply(Matrix, int, const PackedB&, const Target&, \
                                                            Prefetcher&)

ATTNKIT_INSTANTIATE(kBFloat16);
ATTNKIT_INSTANTIATE(kInt16);
ATTNKIT_INSTANTIATE(kInt8);

}  // namespace attnkit::cpu::ATTNKIT_ISA
