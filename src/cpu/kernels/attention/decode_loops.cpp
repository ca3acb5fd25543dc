#include "cpu/kernels/attention/decode_loops.h"

#include "cpu/kernels/formats/rows.h"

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
    } else {
      operands[0] = load_i8_pairs(source);
    }
  }
};

// Values as a right-hand side: word w holds key w, or the keys 2w and 2w + 1 interleaved.
template <class C>
struct StreamedValues {
  static constexpr int kStepsAtOnce = 2;
  template <int Vectors>
  static constexpr int kPrefetchBytes = Vectors / 2 * C::kBlockBytes* C::Dot::kDepth* kDepthStep;

  template <int Vectors>
  void load_word(int64_t word, Vec (&operands)[Vectors]) const {
    unroll<Vectors / 2>([&](auto block) {
      const int64_t place = offset + block * C::kBlockBytes;
      if constexpr (C::Dot::kDepth == 1) {
        C::load_block(rows[word] + place, operands + 2 * block);
      } else {
        Vec keys[2];
        unroll<2>([&](auto key) { C::load_block(rows[2 * word + key] + place, keys + key); });
        const auto [first, second] = interleave_pairs(keys[0], keys[1]);
        operands[2 * block] = first;
        operands[2 * block + 1] = second;
      }
    });
  }

  const std::byte* const* rows;
  int64_t offset;
};

// A piece is cut again if that is cheap: 8 rows cannot overflow a set of level 1.
template <class Dot>
constexpr int kStripKeys = std::max(+kLanes, 8 * Dot::kDepth);

// Multiplies `Keys` keys along their channels, and folds each row's sums into one vector.
template <class C, int Rows, int Keys>
void score_keys(Matrix queries, const std::byte* const* rows, int64_t offset, int blocks,
                typename C::Dot::Sum* folded, int64_t folded_stride, Prefetcher& ahead) {
  using Dot = typename C::Dot;
  typename Dot::Sum sums[Rows][Keys] = {};
  const std::byte* keys[Keys];
  unroll<Keys>([&](auto key) { keys[key] = rows[key]; });
  const auto add_block = [&] {
    unroll<C::kVectors>([&](auto v) {
      Vec operands[Keys][C::kVectors];
      unroll<Keys>([&](auto key) { C::load_block(keys[key] + offset, operands[key]); });
      unroll<Rows>([&](auto row) {
        const Vec query = in_register(load(queries.row(row) + v * kLanes));
        unroll<Keys>([&](auto key) {
          sums[row][key] = in_register(Dot::multiply_add(query, operands[key][v], sums[row][key]));
        });
      });
    });
    offset += C::kBlockBytes;
    queries.data += C::kVectors * kLanes;
  };
  // A step consumes at least what the prefetcher asks for.
  constexpr int kBlocksAStep = std::clamp<int>(Prefetcher::kLeastBytes / (Keys * C::kBlockBytes), 1, 4);
  for (; blocks >= kBlocksAStep; blocks -= kBlocksAStep) {
    ahead.step<kBlocksAStep * Keys * C::kBlockBytes>();
    unroll<kBlocksAStep>([&](auto) { add_block(); });
  }
  for (; kBlocksAStep > 1 && blocks > 0; --blocks) {
    ahead.step<Keys * C::kBlockBytes>();
    add_block();
  }
  unroll<Rows>([&](auto row) { folded[row * folded_stride] = fold_sums<Keys>(sums[row]); });
}

// Folding the sums of kLanes keys into one vector takes three instructions a score, where summing each
// vector alone would take eight.
template <class C, int Rows>
[[gnu::flatten, gnu::noinline]] void score_rows(Matrix queries, int64_t head_rows, const TileRows& piece,
                                                float* scores, Prefetcher& prefetcher) {
  using Dot = typename C::Dot;
  constexpr int kKeys = 4 * Rows + 8 <= kRegisters ? 4 : 2;
  constexpr int kGroups = kLanes / kKeys;
  const TileRows keys = piece;
  Prefetcher ahead = prefetcher;
  for (int strip = 0; strip < keys.count; strip += kStripKeys<Dot>) {
    for (int64_t head = 0; head < keys.heads; ++head) {
      for (int64_t first = strip; first < strip + kStripKeys<Dot>; first += kLanes) {
        typename Dot::Sum folded[Rows][kGroups];
#pragma GCC unroll 1
        for (int64_t group = 0; group < kGroups; ++group) {
          score_keys<C, Rows, kKeys>(queries.at(head * head_rows, 0), keys.rows + first + group * kKeys,
                                     keys.offset + head * keys.head_stride, keys.blocks, &folded[0][group],
                                     kGroups, ahead);
        }
        unroll<Rows>([&](auto row) {
          store(scores + (head * head_rows + row) * kTileKeys + first,
                Dot::as_float(fold_sums<kGroups, __builtin_ctz(kKeys)>(folded[row])));
        });
      }
    }
  }
  prefetcher = ahead;
}

template <class C>
void score(Matrix queries, int rows, const TileRows& keys, float* scores, Prefetcher& prefetcher) {
  for_row_tiles<kStreamRows>(rows, [&](int64_t row, auto length, int tiles) {
    for (; tiles > 0; --tiles, row += length) {
      score_rows<C, length>(queries.at(row, 0), rows, keys, scores + row * kTileKeys, prefetcher);
    }
  });
}

template <class C, int Rows>
[[gnu::flatten, gnu::noinline]] void weigh_rows(float* weights, const float* gains, int64_t head_rows,
                                                const TileRows& piece, Matrix outputs,
                                                Prefetcher& prefetcher) {
  using Dot = typename C::Dot;
  constexpr int kWide = 4 * Rows + 7 <= kRegisters ? 4 : 2;
  constexpr int kWords = kStripKeys<Dot> / Dot::kDepth;
  const TileRows values = piece;
  Prefetcher ahead = prefetcher;
  for (int strip = 0; strip < values.count; strip += kStripKeys<Dot>) {
    for (int64_t head = 0; head < values.heads; ++head) {
      const int64_t row = head * head_rows;
      const Matrix left = Matrix{weights, kTileKeys}.at(row, strip / Dot::kDepth);
      StreamedValues<C> right{values.rows + strip, values.offset + head * values.head_stride};
      Target target{outputs.at(row, 0), true, gains + row};
      int blocks = values.blocks;
      for (; blocks >= kWide / 2; blocks -= kWide / 2) {
        multiply_tile<Dot, Rows, kWide>(left, right, kWords, target, ahead);
        right.offset += kWide / 2 * C::kBlockBytes;
        target.matrix.data += kWide * kLanes;
      }
      if (kWide > 2 && blocks > 0) multiply_tile<Dot, Rows, 2>(left, right, kWords, target, ahead);
    }
  }
  prefetcher = ahead;
}

template <class C>
void weigh(float* weights, const float* gains, int rows, const TileRows& values, Matrix outputs,
           Prefetcher& prefetcher) {
  for_row_tiles<kStreamRows>(rows, [&](int64_t row, auto length, int tiles) {
    for (; tiles > 0; --tiles, row += length) {
      weigh_rows<C, length>(weights + row * kTileKeys, gains + row, rows, values, outputs.at(row, 0),
                            prefetcher);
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

template <class C>
[[gnu::flatten]] void pack_queries(const TileRows& tile, float* packed) {
  const TileRows queries = tile;
  for (int row = 0; row < queries.count; ++row) {
    const std::byte* source = queries.rows[row] + queries.offset;
    for (int64_t block = 0; block < queries.blocks; ++block, packed += C::kVectors * kLanes) {
      Vec operands[C::kVectors];
      C::load_block(source + block * C::kBlockBytes, operands);
      unroll<C::kVectors>([&](auto v) { store(packed + v * kLanes, operands[v]); });
    }
  }
}

template <VecPair (*Shuffle)(Vec, Vec)>
void shuffle_blocks(float* row, int channels) {
  for (int c = 0; c < channels; c += kBlock) store(row + c, Shuffle(load(row + c), load(row + c + kLanes)));
}

template <int Run>
constexpr ChannelOrder kDealtOrder{shuffle_blocks<deal<Run>>, shuffle_blocks<undeal<Run>>};

template <class Dot, DType Type, class C = Codec<Dot, Type>, int KeyRun = C::kEvenOdd ? 1 : kLanes>
constexpr CacheFormat kFormat{kDealtOrder<KeyRun>,
                              kDealtOrder<Dot::kDepth == 2 ? 4 : KeyRun>,
                              score<C>,
                              weigh<C>,
                              pack_keys<C>,
                              pack_values<C>,
                              pack_queries<C>};

}  // namespace

template <class Dot>
const CacheFormat& cache_format(DType dtype) {
  if constexpr (Dot::kDepth == 1) {
    if (dtype == DType::kFloat32) return kFormat<Dot, DType::kFloat32>;
    if (dtype == DType::kFloat16) return kFormat<Dot, DType::kFloat16>;
    if (dtype == DType::kInt8) return kFormat<Dot, DType::kInt8>;
  }
  return kFormat < Dot, Dot::kIsInteger ? DType::kInt8 : DType::kBFloat16 > ;
}

template const CacheFormat& cache_format<FloatDot>(DType);
template const CacheFormat& cache_format<IntegerDot>(DType);
#ifdef ATTNKIT_BYTE_DOT
template const CacheFormat& cache_format<ByteDot>(DType);
#endif
#ifdef ATTNKIT_BF16_DOT
template const CacheFormat& cache_format<Bf16Dot>(DType);
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
