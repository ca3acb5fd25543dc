#pragma once

// How the gradient of a mask is summed without atomics, in dense and Floyd attention. A block owns a tile of
// the gradient, and adds up its *terms*: the tiles of scores that it serves along the axes that broadcast.
//
// A small gradient would leave most of the GPU idle. Then several blocks each take a *share* of a tile's
// terms, and a last kernel adds the shares in order.

#include <array>

#include "cuda/runtime/launcher.h"
#include "ops/common/score_rule.h"

namespace attnkit::cuda {

// A number for each of the axes [batch, head, n, m, key].
template <class T>
using ScoreAxes = std::array<T, View::kAxes>;

struct MaskGradientTiling {
  detail::MaskGradient gradient;
  ScoreAxes<int> edges;  // of a tile
  int64_t sequences;
  int batch_shares;  // into which the sequences are cut
  int inner_shares;  // into which one sequence's terms are cut
  View shares;       // the first share, with the gradient's axes. An only share is the gradient itself
  int64_t share_stride;
  int64_t blocks;

  MaskGradientTiling() = default;
  // `extents` bound the scores' shape.
  MaskGradientTiling(const detail::MaskGradient& mask_gradient, const ScoreAxes<int64_t>& extents,
                     const ScoreAxes<int>& tile_edges, Launcher& launcher);

  // Queues what has to follow the blocks.
  void add_shares(Launcher& launcher) const;

  constexpr bool sums_over(int axis) const { return gradient.sizes[axis] == 1; }
};

// One block's tile and share.
class MaskGradientShare {
 public:
  ATTNKIT_DEVICE explicit MaskGradientShare(const MaskGradientTiling& tiling) : t_(tiling) {
    unsigned index = blockIdx.x;
#pragma unroll
    for (int axis = View::kAxes - 1; axis >= 0; --axis) {
      const unsigned tiles = tiles_of(t_.gradient.sizes[axis], axis);
      corner_[axis] = static_cast<int>(index % tiles) * t_.edges[axis];
      index /= tiles;
    }
    share_ = static_cast<int>(index);
  }

  ATTNKIT_DEVICE Range sequences() const {
    return t_.sums_over(0) ? detail::even_share(t_.sequences, t_.batch_shares, share_ / t_.inner_shares)
                           : Range{corner_[0], corner_[0] + 1}.intersect({0, t_.sequences});
  }

  // Calls visit(a term's corner) for this share of one sequence's terms. The batch axis is not used.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_term(const ScoreAxes<int64_t>& extents, Visit visit) const {
    const auto count = [&](int axis) -> int64_t {
      return t_.sums_over(axis) ? tiles_of(extents[axis], axis) : corner_[axis] < extents[axis] ? 1 : 0;
    };
    const Range terms = detail::even_share(count(1) * count(2) * count(3) * count(4), t_.inner_shares,
                                           share_ % t_.inner_shares);
#pragma unroll 1
    for (int64_t term = terms.begin; term < terms.end; ++term) {
      ScoreAxes<int> corner = corner_;
      int64_t index = term;
#pragma unroll
      for (int axis = View::kAxes - 1; axis > 0; --axis) {
        if (t_.sums_over(axis))
          corner[axis] = static_cast<int>(peel(index, tiles_of(extents[axis], axis))) * t_.edges[axis];
      }
      visit(corner);
    }
  }

  // Folds the tile along the axes that broadcast, and writes it. `sum_at(n, m, key)` is the sum of the terms
  // there, and has to be 0 past the scores' edges.
  template <class SumAt>
  ATTNKIT_DEVICE void write(SumAt sum_at) const {
    const auto folded = [&](int axis) { return t_.sums_over(axis) ? t_.edges[axis] : 1; };
    const auto kept = [&](int axis) {
      return static_cast<int>(smaller(t_.gradient.sizes[axis] - corner_[axis], t_.edges[axis]));
    };
#pragma unroll 1
    for (int entry = thread_index(); entry < kept(2) * kept(3) * kept(4); entry += block_threads()) {
      const int n = entry / kept(4) / kept(3);
      const int m = entry / kept(4) % kept(3);
      const int key = entry % kept(4);
      float sum = 0;
#pragma unroll 1
      for (int line = 0; line < folded(2) * folded(3); ++line) {
#pragma unroll 1
        for (int k = 0; k < folded(4); ++k)
          sum += sum_at(n + line / folded(3), m + line % folded(3), key + k);
      }
      std::byte* row = t_.shares.at(corner_[0], corner_[1], corner_[2] + n, corner_[3] + m);
      element<float>(row + (corner_[4] + key) * t_.shares.strides[4] + share_ * t_.share_stride) = sum;
    }
  }

 private:
  ATTNKIT_DEVICE unsigned tiles_of(int64_t size, int axis) const {
    return static_cast<unsigned>(size + t_.edges[axis] - 1) / static_cast<unsigned>(t_.edges[axis]);
  }

  const MaskGradientTiling& t_;
  ScoreAxes<int> corner_;
  int share_;
};

}  // namespace attnkit::cuda
