#pragma once

#include "cpu/kernels/gemm/block_loader.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The micro-kernel for any of the instructions in dot.h. A's rows are dense words. B is packed in panels of
// kPanelVectors vectors, as [panel][word of depth][vector].
template <class DotType>
struct VectorMicroKernel {
  using Dot = DotType;
  static constexpr Operands kOperands = Dot::kOperands;
  static constexpr bool kIsInteger = Dot::kIsInteger;
  static constexpr TileShape kTile{kTileRows, kPanelWidth, Dot::kDepth* kDepthStep};

  struct ThreadSetup {};

  static constexpr int a_words(int depth) {
    return static_cast<int>(round_up(depth, kTile.depth)) / Dot::kDepth;
  }
  static void pack_a_block(float* row, int depth, Vec first, Vec second) {
    Dot::store_block(row + depth / Dot::kDepth, first, second);
  }
  static Vec rounded(Vec values) { return Dot::rounded(values); }
  static Vec add_rounded(Vec sums, Vec first, Vec second) {
    if constexpr (kOperands == Operands::kBFloat16) {
      return Dot::multiply_add(pack_bf16(first, second), as<Vec>(Bits{} + 0x3f803f80), sums);  // pairs of 1
    } else {
      return sums + (rounded(first) + rounded(second));
    }
  }
  static float a_value(const float* row, int depth) { return Dot::operand(row, depth); }

  template <class AnyCodec>
  [[gnu::flatten]] static Matrix pack_a_rows(const TileRows& tile, float* memory) {
    using Loader = BlockLoader<Dot, AnyCodec>;
    const TileRows queries = tile;
    float* packed = memory;
    for (int row = 0; row < queries.count; ++row) {
      const std::byte* source = queries.rows[row] + queries.offset;
      for (int64_t block = 0; block < queries.blocks; ++block, packed += Loader::kVectors * kLanes) {
        Vec operands[Loader::kVectors];
        Loader::load_block(source + block * Loader::kBlockBytes, operands);
        unroll<Loader::kVectors>([&](auto v) { store(packed + v * kLanes, operands[v]); });
      }
    }
    return {memory, a_words(queries.blocks * kBlock)};
  }

  static Matrix pack_a(Matrix floats, int rows, int columns, float* memory) {
    if constexpr (Dot::kDepth == 1) return floats;
    const Matrix packed{memory, a_words(padded(columns))};
    for (int r = 0; r < rows; ++r) {
      for (int k = 0; k < columns; k += kBlock) {
        const Vec second = k + kLanes < columns ? load(floats.row(r) + k + kLanes) : Vec{};
        pack_a_block(packed.row(r), k, load(floats.row(r) + k), second);
      }
    }
    return packed;
  }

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

  static PackedB pack_b(float* floats, int rows, int columns) {
    const Matrix matrix{floats, kPanelWidth};
    for (int c = 0; c < columns; c += kLanes) {
      for (int r = rows; r % kTile.depth != 0; ++r) store(matrix.row(r) + c, Vec{});
      for (int word = 0; Dot::kDepth == 2 && word < a_words(rows); ++word) {
        store(matrix.row(word) + c,
              pair_bf16(load(matrix.row(2 * word) + c), load(matrix.row(2 * word + 1) + c)));
      }
    }
    return {floats, rows, columns};
  }

  static constexpr int64_t b_words(int depth, int columns) {
    return a_words(depth) * round_up(columns, kPanelWidth);
  }

  template <class AnyCodec>
  static constexpr ChannelOrder kDepthOrder = BlockLoader<Dot, AnyCodec>::kKeyOrder;
  template <class AnyCodec>
  static constexpr ChannelOrder kColumnOrder = BlockLoader<Dot, AnyCodec>::kValueOrder;

  template <class AnyCodec>
  [[gnu::flatten]] static PackedB pack_b_columns(const TileRows& tile, float* packed) {
    using Loader = BlockLoader<Dot, AnyCodec>;
    const TileRows keys = tile;
    const int words = keys.blocks * Loader::kVectors * kLanes;
    for (int64_t vector = 0; vector < padded(keys.count) / kLanes; ++vector) {
      const std::byte* const* rows = keys.rows + vector * kLanes;
      for (int64_t block = 0; block < keys.blocks; ++block) {
        unroll<Loader::kVectors>([&](auto v) {
          Vec square[kLanes];
          unroll<kLanes>([&](auto key) {
            Vec operands[Loader::kVectors];
            Loader::load_block(rows[key] + keys.offset + block * Loader::kBlockBytes, operands);
            square[key] = operands[v];
          });
          transpose(square);
          float* place = packed + b_offset(vector, (block * Loader::kVectors + v) * kLanes, words);
          unroll<kLanes>([&](auto word) { store(place + word * kPanelWidth, square[word]); });
        });
      }
    }
    return {packed, keys.blocks * kBlock, keys.count};
  }

  template <class AnyCodec>
  [[gnu::flatten]] static PackedB pack_b_rows(const TileRows& tile, float* packed) {
    using Loader = BlockLoader<Dot, AnyCodec>;
    const TileRows values = tile;
    const int words = a_words(values.count);
    for (int word = 0; word < words; ++word) {
      for (int64_t block = 0; block < values.blocks; ++block) {
        Vec operands[2];
        ValuesInCache<Loader>{values.rows, values.offset + block * Loader::kBlockBytes}.load_word(word,
                                                                                                  operands);
        float* place = packed + b_offset(2 * block, word, words);
        store(place, operands[0]);
        store(place + kLanes, operands[1]);
      }
    }
    return {packed, values.count, values.blocks * kBlock};
  }

  static float largest_column_norm(const PackedB& b) {
    const int words = a_words(b.depth);
    Vec top{};
    for (int v = 0; v < padded(b.columns) / kLanes; v += 2) {
      typename Dot::Sum squares[2][kDepthStep] = {};
      const float* word = b.words + b_offset(v, 0, a_words(b.packed_depth));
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

 private:
  // Where a vector of one word of depth lies in a B whose panels have `words` words of depth.
  static constexpr int64_t b_offset(int64_t vector, int64_t word, int64_t words) {
    return (vector / kPanelVectors * words + word) * kPanelWidth + vector % kPanelVectors * kLanes;
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
