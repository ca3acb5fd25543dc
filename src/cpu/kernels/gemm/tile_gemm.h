#pragma once

// The training operators work slice by slice: up to 64 rows of a tensor against up to 64 keys.

#include "cpu/kernels/attention/decode_loops.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Up to kTileKeys rows of a tensor, as it lies in memory.
struct Slice {
  // Some rows of `face`, which is [slice, row, channel].
  Slice(const View& face, int64_t index, Range some, int channels)
      : data(face.at(index, some.begin)),
        row_stride(face.strides[1]),
        channel_stride(face.strides[2]),
        dtype(face.dtype),
        rows(static_cast<int>(some.size())),
        channels(channels) {}

  std::byte* row(int64_t index) const { return data + index * row_stride; }

  Slice columns(Range some) const {
    Slice part = *this;
    part.data += some.begin * channel_stride;
    part.channels = static_cast<int>(some.size());
    return part;
  }

  std::byte* data;
  int64_t row_stride;
  int64_t channel_stride;
  DType dtype;
  int rows;
  int channels;
};

// A slice as the right-hand side of a product.
struct Panels {
  const float* words;
  int rows;
  int channels;
};

// The products of one slice, on the dot instruction that suits its dtype. Scores and weights are floats, in
// matrices with room for kTileKeys columns and for their rows rounded up to kRowStep. Sums have padded rows,
// in the order of channels that `write` undoes.
class SliceProducts {
 public:
  static constexpr int kRowStep = 2 * kDepthStep;

  SliceProducts(DType dtype, int most_channels, Arena& arena);
  SliceProducts(const SliceProducts&) = delete;
  SliceProducts& operator=(const SliceProducts&) = delete;

  static int64_t panel_floats(int channels) { return kTileKeys * round_up(channels, kPanelWidth); }
  // For `score` and for `weigh`. By default the panels last until the next product.
  Panels pack_transposed(const Slice& keys, float* memory = nullptr);
  Panels pack(const Slice& values, float* memory = nullptr);

  // scores[r][k] (+)= rows[r] . keys[k]
  void score(const Slice& rows, const Panels& keys, const Target& scores);
  // sums[r] (+)= the sum over k of weights[r][k] * values[k]
  void weigh(Matrix weights, int rows, const Panels& values, const Target& sums);
  // sums[k] (+)= the sum over r of weights[r][k] * rows[r]
  void weigh_transposed(Matrix weights, int keys, const Slice& rows, const Target& sums);

  // It spoils the sums.
  void write(Matrix sums, const Slice& target) const;

  // Lists memory for the products to prefetch, from the next call of `start_fetching` on. The list is the
  // next slice's, and is made before the present slice's work.
  void will_read(const Slice& slice);
  void will_read(Matrix matrix, int rows, int columns);
  void start_fetching() { prefetcher_ = list_.start(Prefetcher::kFullRate); }

 private:
  static constexpr int kMaxBundles = 4 * kTileKeys;

  TileRows locate(const Slice& slice);
  void list(const std::byte* start, int64_t stride, int rows, int64_t bytes);

  DType dtype_;
  const CacheFormat& format_;
  std::byte* staging_;
  float* left_;
  float* panels_;
  const std::byte* table_[kTileKeys];
  FetchList list_;
  Prefetcher prefetcher_;
};

void clear(Matrix matrix, int rows, int columns);

}  // namespace attnkit::cpu::ATTNKIT_ISA
