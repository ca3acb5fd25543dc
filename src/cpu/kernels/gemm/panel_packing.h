#pragma once

// The packed layouts that the micro-kernels share. A's rows are dense words. B lies in panels of
// kPanelVectors vectors, as [panel][word of depth][vector].

#include "cpu/kernels/gemm/block_loader.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// A *word order* says how many words of depth a micro-kernel takes in a step, and how it wants the vectors of
// each two neighbouring words of B shuffled. This one leaves a column in each lane.
template <int StepWords>
struct ColumnInEachLane {
  static constexpr int kStepWords = StepWords;

  static VecPair arrange(Vec first, Vec second) { return {first, second}; }
  static VecPair restore(Vec first, Vec second) { return {first, second}; }
};

// Where the words of B lie, for words that hold the operands of `Dot`.
template <class Dot, class WordOrder>
struct PanelLayout {
  static constexpr int kStepDepth = Dot::kDepth * WordOrder::kStepWords;

  static constexpr int depth_words(int depth) {
    return static_cast<int>(round_up(depth, kStepDepth)) / Dot::kDepth;
  }
  static constexpr int64_t b_words(int depth, int columns) {
    return depth_words(depth) * round_up(columns, kPanelWidth);
  }
  // Where a vector of one word of depth lies in a B whose panels have `words` words of depth.
  static constexpr int64_t b_offset(int64_t vector, int64_t word, int64_t words) {
    return (vector / kPanelVectors * words + word) * kPanelWidth + vector % kPanelVectors * kLanes;
  }

  static float largest_column_norm(const PackedB& b) {
    Vec top{};
    for (int v = 0; v < padded(b.columns) / kLanes; v += 2) {
      typename Dot::Sum squares[2][kDepthStep] = {};
      const float* word = b.words + b_offset(v, 0, depth_words(b.packed_depth));
      for (int64_t left = depth_words(b.depth); left > 0;
           left -= kDepthStep, word += kDepthStep * kPanelWidth) {
        unroll<2 * kDepthStep>([&](auto i) {
          const Vec operand = load(word + i / 2 * kPanelWidth + i % 2 * kLanes);
          squares[i % 2][i / 2] = Dot::multiply_add(operand, operand, squares[i % 2][i / 2]);
        });
      }
      unroll<2>([&](auto i) {
        const auto [even, odd] = WordOrder::restore(Dot::as_float(squares[i][0] + squares[i][2]),
                                                    Dot::as_float(squares[i][1] + squares[i][3]));
        top = max_magnitude(top, abs(even + odd));
      });
    }
    return __builtin_sqrtf(reduce_max_magnitude(top) + 0x1p-100F);
  }

 protected:
  // Stores a vector of an even word of depth, and the same vector of the next word.
  static void store_words(float* place, Vec first, Vec second) {
    const VecPair words = WordOrder::arrange(first, second);
    store(place, words.first);
    store(place + kPanelWidth, words.second);
  }

  // Stores kLanes words of each of kLanes columns.
  [[gnu::always_inline]] static void store_columns(float* place, Vec (&columns)[kLanes]) {
    transpose(columns);
    unroll<kLanes / 2>([&](auto pair) {
      store_words(place + 2 * pair * kPanelWidth, columns[2 * pair], columns[2 * pair + 1]);
    });
  }
};

// The packing members of a micro-kernel whose words are those of an instruction in dot.h.
template <class Dot, class WordOrder>
struct PanelPacking : PanelLayout<Dot, WordOrder> {
  using Layout = PanelLayout<Dot, WordOrder>;

  static constexpr int a_words(int depth) { return Layout::depth_words(depth); }
  static void pack_a_block(float* row, int depth, Vec first, Vec second) {
    Dot::store_block(row + depth / Dot::kDepth, first, second);
  }
  static Vec rounded(Vec values) { return Dot::rounded(values); }
  static Vec add_rounded(Vec sums, Vec first, Vec second) {
    if constexpr (Dot::kOperands == Operands::kBFloat16) {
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

  static PackedB pack_b(float* floats, int rows, int columns) {
    const Matrix matrix{floats, kPanelWidth};
    for (int c = 0; c < columns; c += kLanes) {
      for (int r = rows; r % Layout::kStepDepth != 0; ++r) store(matrix.row(r) + c, Vec{});
      const auto paired = [&](int word) {
        return pair_bf16(load(matrix.row(2 * word) + c), load(matrix.row(2 * word + 1) + c));
      };
      for (int word = 0; Dot::kDepth == 2 && word < a_words(rows); word += 2)
        Layout::store_words(matrix.row(word) + c, paired(word), paired(word + 1));
    }
    return {floats, rows, columns};
  }

  template <class AnyCodec>
  static constexpr ChannelOrder kDepthOrder = BlockLoader<Dot, AnyCodec>::kKeyOrder;
  template <class AnyCodec>
  static constexpr ChannelOrder kColumnOrder = BlockLoader<Dot, AnyCodec>::kKeyOrder;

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
          const int64_t word = (block * Loader::kVectors + v) * kLanes;
          Layout::store_columns(packed + Layout::b_offset(vector, word, words), square);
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
    for (int word = 0; word < words; word += 2) {
      for (int64_t block = 0; block < values.blocks; ++block) {
        const ValuesInCache<Loader> source{values.rows, values.offset + block * Loader::kBlockBytes};
        Vec operands[2][2];
        unroll<2>([&](auto i) {
          source.load_word(word + i, operands[i]);
          if constexpr (Dot::kDepth == 2) {
            // The loop waits for its stores, so putting the channels in order is free here.
            const VecPair ordered = undeal<Loader::kValueRun>(operands[i][0], operands[i][1]);
            operands[i][0] = ordered.first;
            operands[i][1] = ordered.second;
          }
        });
        float* place = packed + Layout::b_offset(2 * block, word, words);
        unroll<2>([&](auto v) { Layout::store_words(place + v * kLanes, operands[0][v], operands[1][v]); });
      }
    }
    return {packed, values.count, values.blocks * kBlock};
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
