#include "cpu/kernels/product.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

struct Panel {
  static constexpr int kWordsAStep = kDepthStep;
  // Enough for the fewest rows that are packed; with more, the prefetcher finishes early.
  template <int Vectors>
  static constexpr int kPrefetchBytes = Vectors * kVectorBytes / 2;

  template <int Vectors>
  void load_word(int word, Vec (&operands)[Vectors]) const {
    unroll<Vectors>([&](auto v) { operands[v] = load(words + int64_t{word} * kPanelWidth + v * kLanes); });
  }

  const float* words;
};

// The stretch of a panel that stays in level 1 while the rows pass over it: 16 KiB.
constexpr int kResidentWords = 16 * 1024 / (kPanelVectors * kVectorBytes);

}  // namespace

template <class Dot>
void multiply_packed(Matrix left, int rows, const float* packed, int words, int depth, int vectors,
                     const Target& target, Prefetcher& prefetcher) {
  for (int vector = 0; vector < vectors; vector += kPanelVectors) {
    for (int word = 0; word < depth; word += kResidentWords) {
      const Panel panel{packed + packed_offset(vector, word, words)};
      const int stretch = std::min(+kResidentWords, depth - word);
      for_each_row_tile<kTileRows>(rows, [&](int row, auto length) {
        Target tile = target.at(row, int64_t{vector} * kLanes);
        tile.accumulate |= word > 0;
        if (vectors - vector >= kPanelVectors) {
          multiply_tile<Dot, length, kPanelVectors>(left.at(row, word), panel, stretch, tile, prefetcher);
        } else {
          multiply_tile<Dot, length, 2>(left.at(row, word), panel, stretch, tile, prefetcher);
        }
      });
    }
  }
}

template decltype(multiply_packed<FloatDot>) multiply_packed<FloatDot>;
template decltype(multiply_packed<IntegerDot>) multiply_packed<IntegerDot>;
#ifdef ATTNKIT_DOT_INSTRUCTIONS
template decltype(multiply_packed<Bf16Dot>) multiply_packed<Bf16Dot>;
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
