#pragma once

#include "cpu/kernels/attention/kv_tile.h"
#include "cpu/kernels/attention/reading.h"
#include "cpu/kernels/prefetch.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Finds a tile's rows in one cache. Rows that the GEMMs can load are used where they lie. Others go through
// up to three stages in level 1, a head at a time, so the same loops, and the same bits, serve them:
//
//   1. Rows that are not dense and whole are gathered.
//   2. Narrow codes are widened.
//   3. Integer codes are converted to floats, with their pages' scales if they have those.
class KvTileReader {
 public:
  static int64_t staging_bytes(const Cache& cache, const CacheReading& reading);

  KvTileReader(const Cache& cache, const CacheReading& reading, std::byte* staging);

  void locate(const KvTile& tile);

  bool in_place() const { return !gathered_ && !widened_ && !converted_; }
  // Widening steps the prefetcher.
  TileRows rows(Range heads, int first_lane, int lanes, Prefetcher& prefetcher);

 private:
  // The rows that a stage writes. It has none if it is skipped.
  struct Stage {
    explicit operator bool() const { return row_bytes != 0; }

    int64_t row_bytes;
    std::byte* rows[kTileKeys];
  };

  void gather(const TileRows& rows, int count);
  void widen(const TileRows& rows, int count, Prefetcher& prefetcher);
  void convert(const TileRows& rows, int count, int first_lane, int64_t head);

  const Cache& cache_;
  CacheReading reading_;
  int end_ = 0;
  // The address of head 0 for each lane. A lane without a key repeats one that has a key, so no slot outside
  // the KV sequence is ever read.
  const std::byte* table_[kTileKeys];
  int64_t pages_[kTileKeys];  // each lane's, if their scales are applied
  Stage gathered_;
  Stage widened_;
  Stage converted_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
