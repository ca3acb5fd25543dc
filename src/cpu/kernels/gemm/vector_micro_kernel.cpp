#include "cpu/kernels/gemm/register_tile.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

struct Panel {
  static constexpr int kStepsAtOnce = 1;
  template <int Vectors>
  static constexpr int kPrefetchBytes = Prefetcher::kLeastBytes;

  template <int Vectors>
  void load_word(int64_t word, Vec (&operands)[Vectors]) const {
    unroll<Vectors>([&](auto v) { operands[v] = load(words + word * kPanelWidth + v * kLanes); });
  }

  const float* words;
};

// The stretch of a panel that stays in level 1 while the rows pass over it: 16 KiB.
constexpr int kResidentWords = 16 * 1024 / (kPanelVectors * kVectorBytes);

// `tiles` tiles, one below the other.
template <class Dot, int Rows, int Vectors, Left Layout>
[[gnu::flatten, gnu::noinline]] void multiply_panel(Matrix left, int tiles, Panel panel, int depth,
                                                    const Target& first_target, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  for (Target target = first_target; tiles > 0;
       --tiles, left = left_at<Layout>(left, Rows, 0), target = target.at(Rows, 0)) {
    multiply_tile<Dot, Rows, Vectors, Layout>(left, panel, depth, target, ahead);
  }
  prefetcher = ahead;
}

}  // namespace

template <class Dot, Left Layout>
void multiply_packed(Matrix left, int rows, const float* packed, int words, int depth, int vectors,
                     const Target& target, Prefetcher& prefetcher) {
  for (int vector = 0; vector < vectors; vector += kPanelVectors) {
    for (int word = 0; word < depth; word += kResidentWords) {
      const Panel panel{packed + packed_offset(vector, word, words)};
      const int stretch = std::min(+kResidentWords, depth - word);
      for_row_tiles<kTileRows>(rows, [&](int row, auto length, int tiles) {
        Target part = target.at(row, int64_t{vector} * kLanes);
        if (word > 0) part = {part.matrix, true, part.row_gains};
        const auto multiply = vectors - vector >= kPanelVectors
                                  ? multiply_panel<Dot, length, kPanelVectors, Layout>
                                  : multiply_panel<Dot, length, 2, Layout>;
        multiply(left_at<Layout>(left, row, word), tiles, panel, stretch, part, prefetcher);
      });
    }
  }
}

template decltype(multiply_packed<FloatDot>) multiply_packed<FloatDot>;
template decltype(multiply_packed<FloatDot>) multiply_packed<FloatDot, Left::kTransposed>;
template decltype(multiply_packed<IntegerDot>) multiply_packed<IntegerDot>;
#ifdef ATTNKIT_BYTE_DOT
template decltype(multiply_packed<ByteDot>) multiply_packed<ByteDot>;
#endif
#ifdef ATTNKIT_BF16_DOT
template decltype(multiply_packed<Bf16Dot>) multiply_packed<Bf16Dot>;
template decltype(multiply_packed<Bf16Dot>) multiply_packed<Bf16Dot, Left::kTransposed>;
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
