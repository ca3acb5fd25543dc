#pragma once

// The scales and zero points by which a block reads a cache. A code stands for (code - zero) * scale.

#include <bit>

#include "cuda/common/tiles.h"

namespace attnkit::cuda {

struct Affine {
  float scale = 1;
  float zero = 0;
};

// What one row of a cache brings: its own scale and zero point, or else the address of its page's. A row that
// is not there has all bits 0, which make its values 0.
struct RowScales {
  uint64_t bits = 0;

  RowScales() = default;
  ATTNKIT_DEVICE RowScales(const detail::Cache& cache, detail::Place place, int64_t head) {
    static_assert(detail::kScalesArePerChannelTokenOrPage);
    if (place.page < 0) return;
    if (cache.format.scale_per_page()) {
      bits = reinterpret_cast<uintptr_t>(cache.scale.at(place.page, head));
      return;
    }
    bits = std::bit_cast<uint64_t>(
        Affine{cache.format.scale_per_token() ? number(cache.scale, place.page, place.slot, head) : 1,
               cache.format.zero_per_token() ? any_number(cache.zero, place.page, place.slot, head) : 0});
  }

  ATTNKIT_DEVICE Affine own() const { return std::bit_cast<Affine>(bits); }

  // A page's zero points lie in the same array as its scales.
  ATTNKIT_DEVICE Affine of_page(const detail::Cache& cache, int channel) const {
    if (bits == 0 || channel >= cache.channels) return {0, 0};
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const std::byte* scale = reinterpret_cast<const std::byte*>(bits) + channel * cache.scale.strides[2];
    return {element<float>(scale), element<float>(scale + (cache.zero.data - cache.scale.data))};
  }
};

// The scale and zero point of each of a tile's channels, in shared memory.
struct ChannelScales {
  Shared<float> scales;
  Shared<float> zeros;
  int width = 0;

  ChannelScales() = default;
  ChannelScales(SharedLayout& layout, int channels)
      : scales(layout.array<float>(padded(channels))),
        zeros(layout.array<float>(padded(channels))),
        width(padded(channels)) {}

  ATTNKIT_DEVICE void fill(const detail::Cache& cache, int64_t head, Chunk chunk, bool scaled = true) const {
    for (int c = thread_index(); c < width; c += block_threads()) {
      const bool real = c < chunk.width;
      const int channel = chunk.first + c;
      scales[c] = !real                                        ? 0
                  : scaled && cache.format.scale_per_channel() ? number(cache.scale, head, channel)
                                                               : 1;
      zeros[c] = real && cache.format.zero_per_channel() ? any_number(cache.zero, head, channel) : 0;
    }
  }
};

// Turns the codes of a tile's rows into values, `Count` neighbouring channels at a time.
template <int Count>
class Dequantizer {
 public:
  // `column` counts from the chunk's first channel.
  ATTNKIT_DEVICE Dequantizer(const detail::Cache& cache, const ChannelScales& channels, Chunk chunk,
                             int column)
      : cache_(cache),
        channel_(chunk.first + column),
        scales_(Floats<Count>::template load<float>(&channels.scales[column])),
        zeros_(Floats<Count>::template load<float>(&channels.zeros[column])) {}

  ATTNKIT_DEVICE void apply(RowScales row, float* x) {
    Affine own = row.own();
    if (cache_.format.scale_per_page()) {
      own = {};
      if (row.bits != page_) take_page(row);
    }
    if (cache_.zero) {
#pragma unroll
      for (int i = 0; i < Count; ++i) x[i] -= zeros_.at[i] + own.zero;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) x[i] *= scales_.at[i] * own.scale;
  }

 private:
  // A thread's rows are neighbours, so most of them share a page.
  ATTNKIT_DEVICE void take_page(RowScales row) {
    page_ = row.bits;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Affine affine = row.of_page(cache_, channel_ + i);
      scales_.at[i] = affine.scale;
      zeros_.at[i] = affine.zero;
    }
  }

  const detail::Cache& cache_;
  int channel_;
  Floats<Count> scales_;
  Floats<Count> zeros_;
  uint64_t page_ = ~uint64_t{0};
};

}  // namespace attnkit::cuda
