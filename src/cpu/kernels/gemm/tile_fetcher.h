#pragma once

#include "cpu/kernels/gemm/micro_kernel.h"
#include "cpu/kernels/gemm/tile_view.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Lists tiles for the GEMMs to prefetch, from the next call of `start_fetching` on. The caller lists what the
// next tile reads before it works on the present one.
class TileFetcher {
 public:
  explicit TileFetcher(Arena& arena) : list_(arena.take<Bundle>(kMaxBundles), kMaxBundles) {}

  void will_read(const TileView& tile) {
    const int size = size_of(tile.dtype);
    if (tile.channel_stride == size) list(tile.data, tile.row_stride, tile.rows, tile.channels * size);
  }
  void will_read(Matrix matrix, int rows, int columns) {
    list(reinterpret_cast<const std::byte*>(matrix.data), matrix.stride * 4, rows, padded(columns) * 4);
  }
  void start_fetching() { prefetcher_ = list_.start(kRate); }

  Prefetcher& prefetcher() { return prefetcher_; }

 private:
  static constexpr int kMaxBundles = 4 * kTileKeys;
  // With 16 registers a GEMM's steps are half as long and twice as many. Four new lines in each would be more
  // than the core can keep in flight, and the prefetches would stall the products.
  static constexpr int kRate = Prefetcher::kFullRate * kRegisters / 32;

  void list(const std::byte* start, int64_t stride, int rows, int64_t bytes) {
    if (rows == 0) return;
    if (stride >= 0 && stride <= bytes) {
      bytes += (rows - 1) * stride;
      rows = 1;
    }
    list_.add(start, bytes, rows, stride);
  }

  FetchList list_;
  Prefetcher prefetcher_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
