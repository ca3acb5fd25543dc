#include <algorithm>

#include "cuda/common/mask_gradient.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
// Terms are shared out until there are about this many blocks. It is the same on every GPU, as are the bits.
constexpr int64_t kEnoughBlocks = 512;
constexpr int64_t kMostInnerShares = 16;

// A thread takes each entry.
__global__ void __launch_bounds__(kThreads) add_mask_shares(const __grid_constant__ MaskGradientTiling t) {
  int64_t index = grid_thread_index();
  const int64_t offset = index * int64_t{sizeof(float)};
  if (offset >= t.share_stride) return;
  float sum = 0;
  for (int share = 0; share < t.batch_shares * t.inner_shares; ++share)
    sum += element<float>(t.shares.data + share * t.share_stride + offset);
  std::byte* entry = t.gradient.entries.data;
#pragma unroll
  for (int axis = View::kAxes - 1; axis >= 0; --axis)
    entry += peel(index, t.gradient.sizes[axis]) * t.gradient.entries.strides[axis];
  element<float>(entry) = sum;
}

}  // namespace

MaskGradientTiling::MaskGradientTiling(const detail::MaskGradient& mask_gradient,
                                       const ScoreAxes<int64_t>& extents, const ScoreAxes<int>& tile_edges,
                                       Launcher& launcher)
    : gradient(mask_gradient),
      edges(tile_edges),
      sequences(std::ranges::min(extents) == 0 ? 0 : extents[0]),
      batch_shares(1),
      inner_shares(1),
      shares(gradient.entries),
      share_stride(0),
      blocks(0) {
  if (std::ranges::min(gradient.sizes) == 0) return;
  // These describe one sequence, so that a mask with a batch axis gets the same bits in any batch.
  int64_t tiles = 1;
  int64_t inner_terms = 1;
  bool tiles_fold = false;
  for (int axis = 1; axis < View::kAxes; ++axis) {
    tiles *= ceil_div(gradient.sizes[axis], edges[axis]);
    if (!sums_over(axis)) continue;
    inner_terms = smaller(inner_terms * ceil_div(extents[axis], edges[axis]), kMostInnerShares);
    tiles_fold = tiles_fold || edges[axis] > 1;
  }
  const auto shares_of = [](int64_t terms, int64_t blocks_each) {
    return static_cast<int>(larger(smaller(terms, kEnoughBlocks / blocks_each), 1));
  };
  // Only a gradient whose tiles fold is so small that each sequence can have copies of it.
  if (tiles_fold) inner_shares = shares_of(inner_terms, tiles);
  if (sums_over(0)) batch_shares = shares_of(sequences, tiles * inner_shares);
  const int64_t count = batch_shares * inner_shares;
  blocks = gradient.sizes[0] * tiles * count;
  if (count == 1) return;
  share_stride = sizeof(float);
  for (int axis = View::kAxes - 1; axis >= 0; --axis) {
    shares.strides[axis] = share_stride;
    share_stride *= gradient.sizes[axis];
  }
  shares.data = launcher.allocate<std::byte>(count * share_stride);
}

void MaskGradientTiling::add_shares(Launcher& launcher) const {
  launcher.launch(add_mask_shares, ceil_div(share_stride, kThreads * sizeof(float)), kThreads, 0, *this);
}

}  // namespace attnkit::cuda
