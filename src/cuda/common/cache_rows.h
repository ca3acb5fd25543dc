#pragma once

// Stores rows in a paged cache, quantising them if it holds codes.

#include "cuda/common/code_scales.h"
#include "cuda/common/codec.h"
#include "ops/kv_cache/code_range.h"

namespace attnkit::cuda {

// The lanes that store one row: each takes a run, and so together 128 channels.
inline constexpr int kRowLanes = 16;

// The least and the greatest of some values.
struct ValueRange {
  float low = INFINITY;
  float high = -INFINITY;
  float spoiled = 0;  // NaN once a value was not finite

  ATTNKIT_DEVICE void add(float x) {
    low = fminf(x, low);
    high = fmaxf(x, high);
    spoiled += x * 0;
  }

  ATTNKIT_DEVICE float middle() const { return low * 0.5F + high * 0.5F; }

  // The scale that spreads this share of the range over the codes. It is NaN for a range that is not finite.
  ATTNKIT_DEVICE float scale(const detail::CodeRange& codes, float share = 1) const {
    const float least =
        fmaxf(fmaxf(fabsf(low), fabsf(high)) * detail::kLeastRelativeScale, detail::kLeastScale);
    const float step = fmaxf((high * 0.5F - low * 0.5F) * share / (codes.steps / 2), least);
    return step + (spoiled + step * 0);
  }
};

// Where a row goes. Lanes that have no row to store have no `slot`.
struct RowTarget {
  const detail::Cache& cache;
  int64_t page, slot, head;

  ATTNKIT_DEVICE bool stores() const { return slot >= 0; }

  // Of the element that holds this channel.
  ATTNKIT_DEVICE std::byte* at(int channel) const {
    const int group = cache.group == cache.channels ? 0 : channel / cache.group;
    const int within = channel - group * cache.group;
    return cache.rows.at(page, slot, head) + group * cache.group_stride +
           (cache.values_per_element == 1 ? within : within / 2) * cache.channel_stride;
  }
};

// Chooses and stores a row's own scale, and its zero point if it has one.
ATTNKIT_DEVICE Affine choose_token_scale(const RowTarget& target, const Line& row) {
  const detail::Cache& cache = target.cache;
  const int lane = lane_index() % kRowLanes;
  ValueRange range;
  // As integers, magnitudes have the same order, and a NaN is the largest.
  uint32_t largest = 0;
  for (int c = lane * kRun; target.stores() && c < cache.channels; c += kRowLanes * kRun) {
    const Floats<kRun> run = row.run(c).load();
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      largest = larger(largest, __float_as_uint(run.at[i]) & 0x7fffffff);
      if (c + i < cache.channels) range.add(run.at[i]);
    }
  }
  const detail::CodeRange codes(cache.format.encoding);
  Affine chosen;
  if (cache.zero) {
    range = {-max_of_lanes<kRowLanes>(-range.low), max_of_lanes<kRowLanes>(range.high),
             sum_of_lanes<kRowLanes>(range.spoiled)};
    chosen.scale = range.scale(codes);
    chosen.zero = codes.least - range.low / chosen.scale;
  } else {
    largest = combine_lanes<kRowLanes>(largest, [](uint32_t a, uint32_t b) { return larger(a, b); });
    // The codes are made with the scale as it reads back, in its own dtype.
    chosen.scale = __uint_as_float(largest) / codes.most;
    if (cache.scale.dtype == DType::kFloat16) chosen.scale = widen(narrow<Half>(chosen.scale));
    if (cache.scale.dtype == DType::kBFloat16) chosen.scale = widen(narrow<BFloat16>(chosen.scale));
  }
  if (target.stores() && lane == 0) {
    store_number(cache.scale.at(target.page, target.slot, target.head), cache.scale.dtype, chosen.scale);
    if (cache.zero) element<float>(cache.zero.at(target.page, target.slot, target.head)) = chosen.zero;
  }
  return chosen;
}

// The whole warp has to call it. Lanes whose `slot` is negative store nothing. A cache with scales for each
// page takes write_page instead.
ATTNKIT_DEVICE void store_row(const detail::Cache& cache, int64_t slot, int64_t head, const Line& row) {
  int64_t page = larger(slot, 0);
  const int64_t offset = peel(page, cache.slots);
  const RowTarget target{cache, page, slot >= 0 ? offset : -1, head};
  const Affine token = cache.format.scale_per_token() ? choose_token_scale(target, row) : Affine{};

  // A run stays within a group of channels.
  const int per_element = cache.values_per_element;
  const int length = cache.group == cache.channels || cache.group % kRun == 0 ? kRun : per_element;
  for (int c = lane_index() % kRowLanes * length; target.stores() && c < cache.channels;
       c += kRowLanes * length) {
    const int count = smaller(cache.channels - c, length);
    if (row.dtype == cache.rows.dtype) {
      const Run source = row.run(c / per_element, count / per_element);
      source.copy_to({target.at(c), row.dtype, cache.channel_stride, source.count});
      continue;
    }
    Floats<kRun> x = row.run(c, count).load();
    const auto parameters = [&](const View& view) {
      return Run{view.at(head, c), view.dtype, view.strides[1], count}.load();
    };
    // They divide, as the definition does: a reciprocal would move some ties to the other side.
    switch (cache.format.scales) {
      case Grouping::kNone: break;
      case Grouping::kPerChannel: {
        const Floats<kRun> scale = parameters(cache.scale);
        const Floats<kRun> zero = cache.zero ? parameters(cache.zero) : Floats<kRun>{};
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          x.at[i] = cache.zero ? x.at[i] / scale.at[i] + zero.at[i] : x.at[i] / scale.at[i];
        break;
      }
      case Grouping::kPerToken:
#pragma unroll
        for (float& value : x.at)
          value = token.scale == 0 ? 0 : cache.zero ? value / token.scale + token.zero : value / token.scale;
        break;
      case Grouping::kPerPage: __trap();
    }
    with_codec(cache.format.encoding,
               [&](auto codec) { codec.encode(x, count, target.at(c), cache.channel_stride); });
  }
}

ATTNKIT_DEVICE Line line_of(const View& rows, int64_t token, int64_t head, int channels) {
  return {rows.at(token, head), rows.dtype, rows.strides[2], channels};
}

}  // namespace attnkit::cuda
