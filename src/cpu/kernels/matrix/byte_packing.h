#pragma once

// Packs int8 codes four to a word, which is how the matrix instructions take them.

#include "cpu/kernels/gemm/panel_packing.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// As much of an instruction in dot.h as PanelLayout needs, for words of four int8 values.
struct QuadDot {
  static constexpr int kDepth = 4;
  using Sum = Ints;

  static Sum multiply_add(Vec a, Vec b, Sum sums) {
    using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
    const auto odd = [](auto bytes) { return as<Vec>(as<Shorts>(bytes) >> 8); };
    return dot_i16(odd(a), odd(b), dot_i16(odd(as<Bits>(a) << 8), odd(as<Bits>(b) << 8), sums));
  }
  static Vec as_float(Sum sums) { return to_float(sums); }
};

// With two *terms*, a value of A is 256 x its first + its second. Each step of depth in a row of A then has
// the words of its first terms, and after them those of its second.
template <int Terms, class WordOrder>
struct BytePacking : PanelLayout<QuadDot, WordOrder> {
  using Layout = PanelLayout<QuadDot, WordOrder>;
  static_assert(Layout::kStepDepth == 2 * kBlock);

  static constexpr int a_words(int depth) { return Terms * Layout::depth_words(depth); }
  static void pack_a_block(float* row, int depth, Vec first, Vec second) {
    unroll<2>([&](auto v) {
      const Ints values = round_to_ints(v == 0 ? first : second);
      std::byte* place = reinterpret_cast<std::byte*>(row) + a_byte(depth) + v * kLanes;
      if (Terms == 2) store_i8(place, (values + 128) >> 8);
      store_i8(place + (Terms - 1) * kVectorBytes, values);
    });
  }
  static Vec rounded(Vec values) { return round_even(values); }
  static Vec add_rounded(Vec sums, Vec first, Vec second) {
    return sums + (rounded(first) + rounded(second));
  }
  static float a_value(const float* row, int depth) {
    const int8_t* terms = reinterpret_cast<const int8_t*>(row) + a_byte(depth);
    return static_cast<float>(Terms == 2 ? 256 * terms[0] + terms[kVectorBytes] : terms[0]);
  }

  template <class AnyCodec>
  static Matrix pack_a_rows(const TileRows& tile, float* memory) {
    const Matrix packed{memory, a_words(tile.blocks * kBlock)};
    for (int row = 0; row < tile.count; ++row) {
      for (int block = 0; block < round_up(tile.blocks, 2); ++block) {
        Vec codes[2] = {};
        if (block < tile.blocks)
          AnyCodec::load_block(Constant<Operands::kFloat32>{}, tile.rows[row] + tile.offset + block * kBlock,
                               codes);
        pack_a_block(packed.row(row), block * kBlock, codes[0], codes[1]);
      }
    }
    return packed;
  }

  template <class AnyCodec>
  static constexpr ChannelOrder kDepthOrder = kDealtOrder<kLanes>;
  template <class AnyCodec>
  static constexpr ChannelOrder kColumnOrder = kDealtOrder<kLanes>;

  template <class AnyCodec>
  [[gnu::flatten]] static PackedB pack_b_columns(const TileRows& tile, float* packed) {
    static_assert(AnyCodec::kBlockBytes == kBlock);
    const TileRows keys = tile;
    const int words = Layout::depth_words(keys.blocks * kBlock);
    for (int64_t vector = 0; vector < padded(keys.count) / kLanes; ++vector) {
      const auto pack_square = [&](int64_t block, auto load_row) {
        Vec square[kLanes];
        unroll<kLanes>([&](auto key) {
          square[key] = load_row(keys.rows[vector * kLanes + key] + keys.offset + block * kBlock);
        });
        Layout::store_columns(packed + Layout::b_offset(vector, block * kLanes / 2, words), square);
      };
      int block = 0;
      for (; block + 2 <= keys.blocks; block += 2) pack_square(block, [](auto row) { return load(row); });
      if (block < keys.blocks) pack_square(block, [](auto row) { return load_half(row); });
    }
    return {packed, keys.blocks * kBlock, keys.count};
  }

  template <class AnyCodec>
  [[gnu::flatten]] static PackedB pack_b_rows(const TileRows& tile, float* packed) {
    static_assert(AnyCodec::kBlockBytes == kBlock);
    const TileRows values = tile;
    const int words = Layout::depth_words(values.count);
    for (int64_t word = 0; word < words; word += 2) {
      for (int64_t vector = 0; vector < 2 * int64_t{values.blocks}; ++vector) {
        const int64_t at = values.offset + vector * kLanes;
        const auto quads = [&](int64_t key) {
          if (key >= values.count) return Vec{};
          const std::byte* const* rows = values.rows + key;
          return as<Vec>(load_quads(rows[0] + at, rows[1] + at, rows[2] + at, rows[3] + at));
        };
        Layout::store_words(packed + Layout::b_offset(vector, word, words), quads(4 * word),
                            quads(4 * word + 4));
      }
    }
    return {packed, values.count, values.blocks * kBlock};
  }

 private:
  // Where the first term at this depth lies in a row of A.
  static constexpr int64_t a_byte(int64_t depth) {
    return depth / kVectorBytes * Terms * kVectorBytes + depth % kVectorBytes;
  }

  // Its upper half is 0.
  static Vec load_half(const std::byte* source) {
    using Half = float __attribute__((vector_size(kVectorBytes / 2)));
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return __builtin_shufflevector(load<Half>(source), Half{}, Lane...);
    }
    (std::make_integer_sequence<int, kLanes>{});
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
