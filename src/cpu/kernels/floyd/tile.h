#pragma once

// The first pair has one GEMM for each n, and the second pair one for each m. So a tile is
// crossed three times, and keeps its scores in between:
//
//   by n   the first pair's scores
//   by m   the second pair's scores, the softmax, and all that the second pair does with the weights
//   by n   all that the first pair does with the weights

#include "cpu/kernels/gemm/tile_gemm.h"
#include "cpu/kernels/softmax/tile_softmax.h"
#include "ops/floyd/floyd_attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Rows of floats for each (n, m) of a tile.
class Cube {
 public:
  // A stride that is an odd number of lines spreads the rows of one m over all the cache's sets.
  Cube(float* data, int64_t m, int width)
      : data_(data), width_(width), n_stride_(round_up(m, TileGemm::kRowStep) * width + kCacheLine / 4) {}

  static int64_t floats(int64_t n, int64_t m, int width) {
    return round_up(n, TileGemm::kRowStep) * Cube(nullptr, m, width).n_stride_;
  }

  Matrix of_n(int64_t n) const { return {data_ + n * n_stride_, width_}; }
  Matrix of_m(int64_t m) const { return {data_ + m * width_, n_stride_}; }

 private:
  float* data_;
  int64_t width_;
  int64_t n_stride_;
};

// A *slice* is the part of a tile with one n, or with one m. Slices are numbered within the tile.
struct FloydTile {
  const detail::FloydProblem& p;
  int64_t head;  // an index into batch x heads
  Range n;
  Range m;
  Range pivots;

  int ns() const { return static_cast<int>(n.size()); }
  int ms() const { return static_cast<int>(m.size()); }
  int keys() const { return static_cast<int>(pivots.size()); }

  // The three axes of a tensor that remain for this batch and head.
  View of_head(const View& tensor) const { return tensor.below(head / p.heads, head % p.heads); }
  // These two take a slice of a tensor that is shaped like the query.
  TileView by_n(const View& tensor, int i) const {
    return tile_of(of_head(tensor), n.begin + i, m, p.channels);
  }
  TileView by_m(const View& tensor, int j) const {
    return tile_of(of_head(tensor).swapped(0, 1), m.begin + j, n, p.channels);
  }
  // These two take a slice of a tensor that is shaped like a key.
  TileView first_pair(const View& tensor, int i) const {
    return tile_of(of_head(tensor), n.begin + i, pivots, p.channels);
  }
  TileView second_pair(const View& tensor, int j) const {
    return tile_of(of_head(tensor), m.begin + j, pivots, p.channels);
  }

  // The scores of every n against the pivots, for one m. A pass takes them `step` lanes at a time.
  ScoreBlock scores(int j, int step = kBlock) const {
    const View mask = of_head(p.rule.mask.rows);
    const RowRule first{p.rule.scale, p.rule.scale, 0, 0, {0, p.pivots}, mask.at(n.begin, m.begin + j)};
    ScoreBlock block(p.rule, first, mask.strides[0], ns(), pivots, {pivots, pivots},
                     static_cast<int>(round_up(keys(), step)));
    block.first_row_number = (head * p.n + n.begin) * p.m + m.begin + j;
    block.row_number_step = p.m;
    return block;
  }

  bool mask_varies_with_m() const { return p.rule.mask.rows.strides[3] != 0; }
};

// The width of a cube of scores.
inline int score_width(const detail::FloydProblem& p) {
  return padded(static_cast<int>(p.pivots < kTileKeys ? p.pivots : kTileKeys));
}

// Runs work(slice) for each slice, while the memory that reads(slice + 1) lists is on its way.
template <class Reads, class Work>
void cross(TileGemm& gemm, Range slices, Reads reads, Work work) {
  for (auto slice = static_cast<int>(slices.begin); slice < slices.end; ++slice) {
    if (slice + 1 < slices.end) reads(slice + 1);
    gemm.start_fetching();
    work(slice);
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
