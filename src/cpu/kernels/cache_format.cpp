#include "cpu/kernels/cache_format.h"

#include <type_traits>

#include "cpu/kernels/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Turns a block of one row's channels into operands of the instruction.
template <class DotType, DType Type>
struct Codec {
  using Dot = DotType;
  static constexpr int kBlockBytes = kBlock * size_of(Type);
  static constexpr int kVectors = 2 / Dot::kDepth;
  // A shift and a mask widen 2 * kLanes bf16 values; widening them in order takes twice the instructions.
  static constexpr bool kEvenOdd = Dot::kDepth == 1 && Type == DType::kBFloat16;

  static void load_block(const std::byte* source, Vec* operands) {
    if constexpr (kEvenOdd) {
      const auto pairs = load<Bits>(source);
      operands[0] = as<Vec>(pairs << 16);
      operands[1] = as<Vec>(pairs & 0xffff0000);
    } else if constexpr (Dot::kDepth == 1) {
      operands[0] = load_as_float<Type>(source);
      operands[1] = load_as_float<Type>(source + kBlockBytes / 2);
    } else if constexpr (Type == DType::kBFloat16) {
      operands[0] = load(source);
    } else if constexpr (Dot::kIsInteger) {
      operands[0] = load_i8_pairs(source);
    } else {
      float words[kLanes];
      Dot::store_block(words, load_as_float<Type>(source), load_as_float<Type>(source + kBlockBytes / 2));
      operands[0] = load(words);
    }
  }
};

// Values as a right-hand side: word w holds key w, or the keys 2w and 2w + 1 interleaved.
template <class C>
struct StreamedValues {
  static constexpr int kWordsAStep = 1;
  template <int Vectors>
  static constexpr int kPrefetchBytes = Vectors / 2 * C::kBlockBytes * C::Dot::kDepth;

  template <int Vectors>
  void load_word(int64_t word, Vec (&operands)[Vectors]) const {
    unroll<Vectors / 2>([&](auto block) {
      const int64_t place = offset + block * C::kBlockBytes;
      if constexpr (C::Dot::kDepth == 1) {
        C::load_block(rows[word] + place, operands + 2 * block);
      } else {
        Vec keys[2];
        unroll<2>([&](auto key) { C::load_block(rows[2 * word + key] + place, keys + key); });
        const auto [even, odd] = interleave_pairs(keys[0], keys[1]);
        operands[2 * block] = even;
        operands[2 * block + 1] = odd;
      }
    });
  }

  const std::byte* const* rows;
  int64_t offset;
};

// Multiplies along the channels, a few keys at a time, and then folds the sums of kLanes keys into one
// vector: three instructions a score, where summing each vector alone would take eight.
template <class C, int Rows>
[[gnu::flatten, gnu::noinline]] void score_rows(Matrix queries, TileRows keys, Matrix scores,
                                                Prefetcher& prefetcher) {
  using Dot = typename C::Dot;
  constexpr int kKeys = 4 * Rows + 10 <= kRegisters ? 4 : 2;
  Prefetcher ahead = prefetcher;
  for (int first = 0; first < keys.count; first += kLanes) {
    Vec folded[Rows][kLanes / kKeys];
    for (int group = 0; group < kLanes / kKeys; ++group) {
      const std::byte* const* rows = keys.rows + first + group * kKeys;
      typename Dot::Sum sums[Rows][kKeys] = {};
      int64_t block = 0;
      do {
        ahead.step<kKeys * C::kBlockBytes>();
        Vec operands[kKeys][C::kVectors];
        unroll<kKeys>(
            [&](auto key) { C::load_block(rows[key] + keys.offset + block * C::kBlockBytes, operands[key]); });
        unroll<C::kVectors>([&](auto v) {
          unroll<Rows>([&](auto row) {
            const Vec query = load(queries.row(row) + (block * C::kVectors + v) * kLanes);
            unroll<kKeys>(
                [&](auto key) { sums[row][key] = Dot::multiply_add(query, operands[key][v], sums[row][key]); });
          });
        });
      } while (++block < keys.blocks);
      unroll<Rows>([&](auto row) {
        Vec floats[kKeys];
        unroll<kKeys>([&](auto key) { floats[key] = Dot::as_float(sums[row][key]); });
        folded[row][group] = fold_sums<kKeys>(floats);
      });
    }
    unroll<Rows>([&](auto row) {
      store(scores.row(row) + first, fold_sums<kLanes / kKeys, __builtin_ctz(kKeys)>(folded[row]));
    });
  }
  prefetcher = ahead;
}

template <class C>
void score(Matrix queries, int rows, const TileRows& keys, Matrix scores, Prefetcher& prefetcher) {
  for_each_row_tile<kStreamRows>(rows, [&](int row, auto length) {
    score_rows<C, length>(queries.at(row, 0), keys, scores.at(row, 0), prefetcher);
  });
}

template <class C>
void weigh(Matrix weights, int rows, const TileRows& values, const Target& target, Prefetcher& prefetcher) {
  using Dot = typename C::Dot;
  const auto depth = static_cast<int>(ceil_div(values.count, Dot::kDepth));
  for_each_row_tile<kStreamRows>(rows, [&](int row, auto length) {
    constexpr int kWide = 4 * length + 7 <= kRegisters ? 4 : 2;
    for (int64_t block = 0; block < values.blocks;) {
      const StreamedValues<C> right{values.rows, values.offset + block * C::kBlockBytes};
      const Target tile = target.at(row, block * kBlock);
      if (block + kWide / 2 <= values.blocks) {
        multiply_tile<Dot, length, kWide>(weights.at(row, 0), right, depth, tile, prefetcher);
        block += kWide / 2;
      } else {
        multiply_tile<Dot, length, 2>(weights.at(row, 0), right, depth, tile, prefetcher);
        block += 1;
      }
    }
  });
}

template <class C>
[[gnu::flatten]] void pack_keys(const TileRows& tile, float* packed) {
  const TileRows keys = tile;
  const int words = keys.blocks * C::kVectors * kLanes;
  for (int64_t vector = 0; vector < padded(keys.count) / kLanes; ++vector) {
    const std::byte* const* rows = keys.rows + vector * kLanes;
    for (int64_t block = 0; block < keys.blocks; ++block) {
      unroll<C::kVectors>([&](auto v) {
        Vec square[kLanes];
        unroll<kLanes>([&](auto key) {
          Vec operands[C::kVectors];
          C::load_block(rows[key] + keys.offset + block * C::kBlockBytes, operands);
          square[key] = operands[v];
        });
        transpose(square);
        float* place = packed + packed_offset(vector, (block * C::kVectors + v) * kLanes, words);
        unroll<kLanes>([&](auto word) { store(place + word * kPanelWidth, square[word]); });
      });
    }
  }
}

template <class C>
[[gnu::flatten]] void pack_values(const TileRows& tile, int words, float* packed) {
  const TileRows values = tile;
  for (int word = 0; word < key_words<typename C::Dot>(values.count); ++word) {
    for (int64_t block = 0; block < values.blocks; ++block) {
      Vec operands[2];
      StreamedValues<C>{values.rows, values.offset + block * C::kBlockBytes}.load_word(word, operands);
      float* place = packed + packed_offset(2 * block, word, words);
      store(place, operands[0]);
      store(place + kLanes, operands[1]);
    }
  }
}

template <class Dot, DType Type, class C = Codec<Dot, Type>>
constexpr CacheFormat kFormat{C::kEvenOdd, C::kEvenOdd || Dot::kDepth == 2, score<C>, weigh<C>, pack_keys<C>,
                              pack_values<C>};

}  // namespace

template <class Dot>
const CacheFormat& cache_format(DType dtype) {
  if constexpr (Dot::kDepth == 1) {
    if (dtype == DType::kFloat32) return kFormat<Dot, DType::kFloat32>;
    if (dtype == DType::kFloat16) return kFormat<Dot, DType::kFloat16>;
  }
  if constexpr (!Dot::kIsInteger) {
    if (dtype == DType::kBFloat16) return kFormat<Dot, DType::kBFloat16>;
  }
  return kFormat<Dot, DType::kInt8>;
}

template const CacheFormat& cache_format<FloatDot>(DType);
template const CacheFormat& cache_format<IntegerDot>(DType);
#ifdef ATTNKIT_DOT_INSTRUCTIONS
template const CacheFormat& cache_format<Bf16Dot>(DType);
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
