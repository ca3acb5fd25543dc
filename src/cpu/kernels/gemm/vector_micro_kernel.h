#pragma once

#include "cpu/kernels/gemm/panel_packing.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The micro-kernel for any of the instructions in dot.h.
template <class DotType>
struct VectorMicroKernel : PanelPacking<DotType, ColumnInEachLane<kDepthStep>> {
  using Dot = DotType;
  using Packing = PanelPacking<Dot, ColumnInEachLane<kDepthStep>>;
  using Packing::a_words;
  static constexpr Operands kOperands = Dot::kOperands;
  static constexpr bool kIsInteger = Dot::kIsInteger;
  static constexpr TileShape kTile{kTileRows, kPanelWidth, Packing::kStepDepth, Prefetcher::kLeastBytes};

  struct ThreadSetup {};

  // Words run down the columns, so this writes zeros below the last row of `floats`.
  static Matrix pack_a_transposed(Matrix floats, int rows, int columns, [[maybe_unused]] float* memory) {
    clear(floats.at(rows, 0), a_words(rows) * Dot::kDepth - rows, columns);
    if constexpr (Dot::kDepth == 1) {
      return floats;
    } else {
      static_assert(kOperands == Operands::kBFloat16);
      const Matrix packed{memory, round_up(columns, kLanes)};
      for (int word = 0; word < a_words(rows); ++word) {
        for (int k = 0; k < columns; k += kLanes) {
          store(packed.row(word) + k,
                pair_bf16(load(floats.row(2 * word) + k), load(floats.row(2 * word + 1) + k)));
        }
      }
      return packed;
    }
  }

  static Matrix transposed_from(Matrix a, int depth) { return a.at(a_words(depth), 0); }

  static void multiply(Matrix a, int rows, const PackedB& b, const Target& c, Prefetcher& prefetcher) {
    multiply_as<ALayout::kPlain>(a, rows, b, c, prefetcher);
  }
  static void multiply_transposed(Matrix a, int rows, const PackedB& b, const Target& c,
                                  Prefetcher& prefetcher) {
    multiply_as<ALayout::kTransposed>(a, rows, b, c, prefetcher);
  }

  [[gnu::flatten]] static double multiply_in_registers(int64_t steps) {
    constexpr int kChains = kRegisters * 3 / 4;  // enough to hide the latency, and too few to spill
    // This is read and written as volatile, so that the compiler can neither fold the loop nor drop it.
    volatile float opaque = 1;
    const Vec factor = splat(opaque - 1);
    typename Dot::Sum sums[kChains];
    unroll<kChains>([&](auto i) { sums[i] = as<typename Dot::Sum>(splat(opaque)); });
    for (int64_t step = 0; step < steps; ++step) {
      // Each sum is also a factor, so that no product can be hoisted where multiply and add are apart.
      unroll<kChains>(
          [&](auto i) { sums[i] = in_register(Dot::multiply_add(as<Vec>(sums[i]), factor, sums[i])); });
    }
    unroll<kChains>([&](auto i) { opaque = Dot::as_float(sums[i])[0]; });
    return 2.0 * static_cast<double>(steps) * kChains * kLanes * Dot::kDepth;
  }

  // It takes long to compile, so vector_micro_kernel.cpp instantiates it.
  template <ALayout Layout>
  static void multiply_as(Matrix a, int rows, const PackedB& b, const Target& c, Prefetcher& prefetcher);
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
