#pragma once

// A GEMM computes C (+)= A x B, with C in fp32. A *micro-kernel* is a type that does so on one instruction,
// and owns all that depends on it: the shape of its tile, the packed layouts of A and B, and what a thread
// has to set up first. It has no state, and allocates nothing. Its callers count rows, columns and depth in
// values, and never read a packed layout.

#include <concepts>

#include "cpu/kernels/formats/codec.h"
#include "cpu/kernels/formats/tile_rows.h"
#include "cpu/kernels/prefetch.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Rows of 32-bit words: floats, or a packed A.
struct Matrix {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Matrix at(int64_t row_index, int64_t column) const { return {row(row_index) + column, stride}; }
};

inline void clear(Matrix matrix, int rows, int columns) {
  for (int r = 0; r < rows; ++r) __builtin_memset(matrix.row(r), 0, padded(columns) * sizeof(float));
}

// The C of a GEMM. Its rows have room for whole blocks, of which a GEMM on floats writes only the vectors
// that hold its columns.
struct Target {
  Matrix matrix;
  bool accumulate = false;
  const float* row_gains = nullptr;   // for an integer GEMM that accumulates: multiplies A x B
  const float* row_decays = nullptr;  // for a float GEMM that accumulates: multiplies what C held

  Target at(int64_t row, int64_t column) const {
    const auto from_row = [&](const float* factors) { return factors != nullptr ? factors + row : nullptr; };
    return {matrix.at(row, column), accumulate, from_row(row_gains), from_row(row_decays)};
  }
};

// The B of a GEMM, in its micro-kernel's layout.
struct PackedB {
  const float* words;
  int depth;
  int columns;
  int packed_depth = depth;  // as it was packed; a GEMM may use less of it

  PackedB first_columns(int count) const { return {words, depth, count, packed_depth}; }
  PackedB first_rows(int count) const { return {words, count, columns, packed_depth}; }
};

// What a micro-kernel multiplies in one step. `depth` divides kTileKeys, and a row of A holds zeros from its
// own depth up to a multiple of it. The micro-kernel itself deals with the rows and columns that are left
// over.
struct TileShape {
  int rows;
  int columns;
  int depth;
  int prefetch_bytes;  // by how much a step advances a prefetcher at its full rate
};

// The rows that go through a packed tile of keys together. Their scores take about 12 KiB of level 1, beside
// a panel's 16.
template <class Gemm>
inline constexpr int kBlockRows = round_up(48, Gemm::kTile.rows);

// The largest magnitude of a 16-bit fixed-point operand. It is 127 * 256 + 127, so that an operand is also
// two int8 terms.
inline constexpr float kLargestFixedPoint = 32639;

// The same for a query, whose products with int8 codes have to sum without overflow.
constexpr float query_levels(int channels) { return channels <= 512 ? kLargestFixedPoint : 16383; }

// Returns the factor that takes `top` to `levels`, or 0 if `top` is too small for that.
inline constexpr float kLeastFixedPointTop = 0x1p-110F;
inline float fixed_point_factor(float levels, float top) {
  return top > kLeastFixedPointTop ? levels / top : 0;
}

// clang-format off
template <class Gemm, class AnyCodec>
concept PacksFrom = requires(const TileRows& rows, float* memory) {
  // Packs each row as a column of B, as the keys of QK^T are.
  { Gemm::template pack_b_columns<AnyCodec>(rows, memory) } -> std::same_as<PackedB>;
  // Packs each row as a row of B, as the values of PV are.
  { Gemm::template pack_b_rows<AnyCodec>(rows, memory) } -> std::same_as<PackedB>;
  // Packs each row as a row of A, for a B that pack_b_columns has packed with the same codec.
  { Gemm::template pack_a_rows<AnyCodec>(rows, memory) } -> std::same_as<Matrix>;
  // The orders in which the first two leave the channels: along B's depth, and along its columns.
  { Gemm::template kDepthOrder<AnyCodec> } -> std::convertible_to<ChannelOrder>;
  { Gemm::template kColumnOrder<AnyCodec> } -> std::convertible_to<ChannelOrder>;
};

template <class Gemm>
concept MicroKernel = requires(Matrix a, PackedB b, Target c, float* row, int size, Vec x, Prefetcher& prefetcher) {
  { Gemm::kOperands } -> std::convertible_to<Operands>;
  { Gemm::kIsInteger } -> std::convertible_to<bool>;
  { Gemm::kTile } -> std::convertible_to<TileShape>;
  // A thread holds one of these for as long as it multiplies.
  typename Gemm::ThreadSetup;

  // The words of a row of A with this depth.
  { Gemm::a_words(size) } -> std::same_as<int>;
  // Packs a block of floats into a row of A, from the given depth on. The floats may have been loaded from that row.
  Gemm::pack_a_block(row, size, x, x);
  // The values that floats have once they are packed, and the value at some depth of a packed row.
  { Gemm::rounded(x) } -> std::same_as<Vec>;
  { Gemm::a_value(row, size) } -> std::same_as<float>;
  // Adds the values that a block of floats has once it is packed to a vector of sums, each to any lane.
  { Gemm::add_rounded(x, x, x) } -> std::same_as<Vec>;

  // The words of a B with this depth and these columns.
  { Gemm::b_words(size, size) } -> std::same_as<int64_t>;
  // An upper bound, above 0, on the norm of each of B's columns. It is NaN if B holds a NaN.
  { Gemm::largest_column_norm(b) } -> std::same_as<float>;

  // C (+)= A x B for this many rows. It steps the prefetcher as it goes.
  Gemm::multiply(a, size, b, c, prefetcher);
  // Runs only its instruction for that many steps, and returns the operations done. It sets the benchmark's floor.
  { Gemm::multiply_in_registers(int64_t{size}) } -> std::same_as<double>;
};

// The training operators, whose operands are floats, also pack floats and multiply by a transposed A.
template <class Gemm>
concept TrainingMicroKernel = MicroKernel<Gemm> && requires(Matrix a, PackedB b, Target c, float* memory, int size,
                                                            Prefetcher& prefetcher) {
  // Both pack a matrix of floats with some rows and columns, as it is or transposed. They may return it unchanged.
  // Its rows have zeros up to whole vectors.
  { Gemm::pack_a(a, size, size, memory) } -> std::same_as<Matrix>;
  { Gemm::pack_a_transposed(a, size, size, memory) } -> std::same_as<Matrix>;
  // The part of a transposed A from some depth on, which is a multiple of kTile.depth.
  { Gemm::transposed_from(a, size) } -> std::same_as<Matrix>;
  Gemm::multiply_transposed(a, size, b, c, prefetcher);
  // Packs, in place, a matrix of floats with some rows and columns, whose rows lie kTile.columns apart. It has room
  // for its rows rounded up to kTile.depth.
  { Gemm::pack_b(memory, size, size) } -> std::same_as<PackedB>;
};
// clang-format on

// Whether packing rounds softmax weights to a shorter float. Dense and Floyd attention then divide by the sum
// of the rounded weights. An offset that all the values share thus reaches the output exactly, and cancels in
// the backward pass.
template <class Gemm>
inline constexpr bool kRoundsWeights = !Gemm::kIsInteger && Gemm::kOperands != Operands::kFloat32;

}  // namespace attnkit::cpu::ATTNKIT_ISA
