#pragma once

// The first pair's products are matrix products for each n, and the second pair's for each m. So a tile is
// crossed three times, and keeps its scores in between:
//
//   by n   the first pair's scores
//   by m   the second pair's scores, the softmax, and all that the second pair does with the weights
//   by n   all that the first pair does with the weights

#include "cpu/kernels/softmax/tile_softmax.h"
#include "ops/floyd/floyd_attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Rows of floats for each (n, m) of a tile.
class Cube {
 public:
  // A stride that is an odd number of lines spreads the rows of one m over all the cache's sets.
  Cube(float* data, int64_t m, int width)
      : data_(data),
        width_(width),
        n_stride_(round_up(m, SliceProducts::kRowStep) * width + kCacheLine / 4) {}

  static int64_t floats(int64_t n, int64_t m, int width) {
    return round_up(n, SliceProducts::kRowStep) * Cube(nullptr, m, width).n_stride_;
  }

  Matrix of_n(int64_t n) const { return {data_ + n * n_stride_, width_}; }
  Matrix of_m(int64_t m) const { return {data_ + m * width_, n_stride_}; }

 private:
  float* data_;
  int64_t width_;
  int64_t n_stride_;
};

// Slices are numbered within the tile.
struct FloydTile {
  const detail::FloydProblem& p;
  int64_t head;  // of batch x head
  Range n;
  Range m;
  Range pivots;

  int ns() const { return static_cast<int>(n.size()); }
  int ms() const { return static_cast<int>(m.size()); }
  int keys() const { return static_cast<int>(pivots.size()); }

  View face(const View& tensor) const { return tensor.below(head / p.heads, head % p.heads); }
  // Of a tensor like the query.
  Slice by_n(const View& tensor, int i) const { return {face(tensor), n.begin + i, m, p.channels}; }
  Slice by_m(const View& tensor, int j) const {
    return {face(tensor).swapped(0, 1), m.begin + j, n, p.channels};
  }
  // Of a tensor like a key.
  Slice first_pair(const View& tensor, int i) const {
    return {face(tensor), n.begin + i, pivots, p.channels};
  }
  Slice second_pair(const View& tensor, int j) const {
    return {face(tensor), m.begin + j, pivots, p.channels};
  }

  Slice mask_rows(int j) const { return by_m(p.mask, j).columns(pivots); }

  ScoreBlock scores(int j) const {
    return {.rule = p.rule,
            .rows = ns(),
            .keys = keys(),
            .has_mask = p.mask.given,
            .mask = mask_rows(j),
            .first_row = (head * p.n + n.begin) * p.m + m.begin + j,
            .row_step = p.m,
            .first_key = pivots.begin};
  }
};

// The width of a cube of scores.
inline int score_width(const detail::FloydProblem& p) {
  return padded(static_cast<int>(p.pivots < kTileKeys ? p.pivots : kTileKeys));
}

// Runs work(slice) for each slice, while the memory that reads(slice + 1) lists is on its way.
template <class Reads, class Work>
void cross(SliceProducts& products, int slices, Reads reads, Work work) {
  for (int slice = 0; slice < slices; ++slice) {
    if (slice + 1 < slices) reads(slice + 1);
    products.start_fetching();
    work(slice);
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
