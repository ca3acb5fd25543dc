#pragma once

// The micro-kernels on matrix instructions. The instruction set's `MatrixUnit` is a word order, and
// multiplies one or two *bands* of kBandRows rows by one or two vectors of columns. The two bands make a
// *strip*. Where a value of A has two terms, they are the two terms of the same rows.

#include "cpu/kernels/matrix/byte_packing.h"
#include ATTNKIT_MATRIX_UNIT

namespace attnkit::cpu::ATTNKIT_ISA {

template <Operands Kind>
inline constexpr int kTermsOf = Kind == Operands::kInt16 ? 2 : 1;

template <Operands Kind>
using MatrixPacking = std::conditional_t<Kind == Operands::kBFloat16, PanelPacking<Bf16Dot, MatrixUnit>,
                                         BytePacking<kTermsOf<Kind>, MatrixUnit>>;

template <Operands Kind>
struct MatrixMicroKernel : MatrixPacking<Kind> {
  using Packing = MatrixPacking<Kind>;
  static constexpr Operands kOperands = Kind;
  static constexpr bool kIsInteger = Kind != Operands::kBFloat16;
  static constexpr TileShape kTile{2 * MatrixUnit::kBandRows / kTermsOf<Kind>, kPanelWidth,
                                   Packing::kStepDepth, kPanelWidth / kBlock* MatrixUnit::kPrefetchBytes};

  using ThreadSetup = MatrixUnit::ThreadSetup;
  using Sum = std::conditional_t<kIsInteger, Ints, Vec>;

  static void multiply(Matrix a, int rows, const PackedB& b, const Target& c, Prefetcher& prefetcher);

  // The instructions take A only along its rows, so this really transposes.
  [[gnu::flatten]] static Matrix pack_a_transposed(Matrix floats, int rows, int columns, float* memory) {
    static_assert(!kIsInteger && MatrixUnit::kStepWords == kLanes);
    const Matrix packed{memory, Packing::a_words(rows)};
    for (int word = 0; word < packed.stride; word += kLanes) {
      for (int column = 0; column < columns; column += kLanes) {
        const auto row = [&](int r) { return r < rows ? load(floats.row(r) + column) : Vec{}; };
        Vec square[kLanes];
        unroll<kLanes>([&](auto i) { square[i] = pair_bf16(row(2 * (word + i)), row(2 * (word + i) + 1)); });
        transpose(square);
        unroll<kLanes>([&](auto i) { store(packed.row(column + i) + word, square[i]); });
      }
    }
    return packed;
  }
  static Matrix transposed_from(Matrix a, int depth) { return a.at(0, Packing::a_words(depth)); }
  static void multiply_transposed(Matrix a, int rows, const PackedB& b, const Target& c,
                                  Prefetcher& prefetcher) {
    multiply(a, rows, b, c, prefetcher);
  }

  static double multiply_in_registers(int64_t steps) {
    return 2 * MatrixUnit::multiply_in_registers<Sum>(steps) * (kIsInteger ? 4 : 2) / kTermsOf<Kind>;
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
