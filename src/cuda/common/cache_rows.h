#pragma once

// Stores rows in a paged cache, quantising them if it holds codes.

#include "cuda/common/codec.h"
#include "cuda/common/threads.h"

namespace attnkit::cuda {

// The lanes that store one row: each takes a run, and so together 128 channels.
inline constexpr int kRowLanes = 16;

// The whole warp has to call it. Lanes whose `slot` is negative store nothing.
ATTNKIT_DEVICE void store_row(const detail::Cache& cache, int64_t slot, int64_t head, const Line& row) {
  const bool stores = slot >= 0;
  int64_t page = stores ? slot : 0;
  const int64_t offset = peel(page, cache.slots);
  const int lane = lane_index() % kRowLanes;
  const View& scales = cache.scale;
  float token_scale = 1;
  if (cache.format.scale_per_token()) {
    // As integers, magnitudes have the same order, and a NaN is the largest.
    uint32_t largest = 0;
    for (int c = lane * kRun; stores && c < cache.channels; c += kRowLanes * kRun) {
      const Floats<kRun> run = row.run(c).load();
#pragma unroll
      for (const float x : run.at) largest = larger(largest, __float_as_uint(x) & 0x7fffffff);
    }
    largest = combine_lanes<kRowLanes>(largest, [](uint32_t a, uint32_t b) { return larger(a, b); });
    // The codes are made with the scale as it reads back, in its own dtype.
    token_scale = __uint_as_float(largest) / traits_of(cache.format.encoding).largest_code;
    if (scales.dtype == DType::kFloat16) token_scale = widen(narrow<Half>(token_scale));
    if (scales.dtype == DType::kBFloat16) token_scale = widen(narrow<BFloat16>(token_scale));
    if (stores && lane == 0) store_number(scales.at(page, offset, head), scales.dtype, token_scale);
  }

  // A run stays within a group of channels.
  const int length = cache.group == cache.channels || cache.group % kRun == 0 ? kRun : 1;
  for (int c = lane * length; stores && c < cache.channels; c += kRowLanes * length) {
    const Run source = row.run(c, length);
    const int group = cache.group == cache.channels ? 0 : c / cache.group;
    std::byte* place = cache.rows.at(page, offset, head) + group * cache.group_stride;
    const Run target{place + (c - group * cache.group) * cache.channel_stride, cache.rows.dtype,
                     cache.channel_stride, source.count};
    if (source.dtype == target.dtype) {
      source.copy_to(target);
      continue;
    }
    Floats<kRun> x = source.load();
    const auto parameters = [&](const View& view) {
      return Run{view.at(head, c), view.dtype, view.strides[1], source.count}.load();
    };
    // Both divide, as the definition does: a reciprocal would move some ties to the other side.
    switch (cache.format.scales) {
      case Grouping::kNone: break;
      case Grouping::kPerChannel: {
        const Floats<kRun> scale = parameters(scales);
        const Floats<kRun> zero = cache.zero ? parameters(cache.zero) : Floats<kRun>{};
#pragma unroll
        for (int i = 0; i < kRun; ++i) x.at[i] = x.at[i] / scale.at[i] + zero.at[i];
        break;
      }
      case Grouping::kPerToken:
#pragma unroll
        for (float& value : x.at) value = token_scale != 0 ? value / token_scale : 0;
    }
    with_codec(cache.format.encoding,
               [&](auto codec) { codec.encode(x, target.count, target.data, target.stride); });
  }
}

ATTNKIT_DEVICE Line line_of(const View& rows, int64_t token, int64_t head, int channels) {
  return {rows.at(token, head), rows.dtype, rows.strides[2], channels};
}

}  // namespace attnkit::cuda
