#include "cpu/kernels/gemm/vector_micro_kernel.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

struct PanelOfB {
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

// Multiplies `tiles` register tiles, one below the other, by one panel.
template <class Dot, int Rows, int Vectors, ALayout Layout>
[[gnu::flatten, gnu::noinline]] void multiply_panel(Matrix a, int tiles, PanelOfB panel, int depth,
                                                    const Target& first_target, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  for (Target target = first_target; tiles > 0;
       --tiles, a = a_at<Layout>(a, Rows, 0), target = target.at(Rows, 0)) {
    if (target.accumulate) {
      unroll<Rows>([&](auto row) {
        unroll<ceil_div(Vectors * kVectorBytes, kCacheLine)>(
            [&](auto line) { prefetch<CacheLevel::kFirst>(target.matrix.row(row) + line * kCacheLine / 4); });
      });
    }
    multiply_tile<Dot, Rows, Vectors, Layout>(a, panel, depth, target, ahead);
  }
  prefetcher = ahead;
}

}  // namespace

template <class Dot>
template <ALayout Layout>
void VectorMicroKernel<Dot>::multiply_as(Matrix a, int rows, const PackedB& b, const Target& c,
                                         Prefetcher& prefetcher) {
  const float* packed = b.words;
  const int words = a_words(b.packed_depth);
  const int depth = a_words(b.depth);
  // Short sequences and odd head sizes have floats, so only those get a loop for each number of vectors.
  constexpr int kVectorStep = Dot::kIsInteger ? 2 : 1;
  const auto vectors = static_cast<int>(round_up(b.columns, kVectorStep * kLanes) / kLanes);
  for (int vector = 0; vector < vectors; vector += kPanelVectors) {
    for (int word = 0; word < depth; word += kResidentWords) {
      const PanelOfB panel{packed + Packing::b_offset(vector, word, words)};
      const int stretch = std::min(+kResidentWords, depth - word);
      for_row_tiles<kTileRows>(rows, [&](int row, auto length, int tiles) {
        Target part = c.at(row, int64_t{vector} * kLanes);
        if (word > 0) part = {part.matrix, true, part.row_gains};
        auto loop = multiply_panel<Dot, length, kPanelVectors, Layout>;
        unroll<kPanelVectors / kVectorStep - 1>([&](auto narrower) {
          constexpr int kVectors = (narrower + 1) * kVectorStep;
          if (vectors - vector == kVectors)
            loop = multiply_panel<Dot, decltype(length)::value, kVectors, Layout>;
        });
        loop(a_at<Layout>(a, row, word), tiles, panel, stretch, part, prefetcher);
      });
    }
  }
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): template arguments
#define ATTNKIT_INSTANTIATE(Dot, layout)                                                          \
  template void VectorMicroKernel<Dot>::multiply_as<ALayout::layout>(Matrix, int, const PackedB&, \
                                                                     const Target&, Prefetcher&)

ATTNKIT_INSTANTIATE(FloatDot, kPlain);
ATTNKIT_INSTANTIATE(FloatDot, kTransposed);
ATTNKIT_INSTANTIATE(IntegerDot, kPlain);
#ifdef ATTNKIT_BYTE_DOT
ATTNKIT_INSTANTIATE(ByteDot, kPlain);
#endif
#ifdef ATTNKIT_BF16_DOT
ATTNKIT_INSTANTIATE(Bf16Dot, kPlain);
ATTNKIT_INSTANTIATE(Bf16Dot, kTransposed);
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
