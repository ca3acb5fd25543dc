#pragma once

// Finds a history's keys in their pages, a tile at a time.

#include "cpu/kernels/cache_format.h"
#include "ops/attention_schedule.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using detail::AttentionItem;
using detail::AttentionProblem;

inline constexpr int kMaxTileKeys = detail::kPackedTileKeys;

// Tiles start at multiples of their width, wherever an item's keys start, so that a row's arithmetic
// does not depend on how the rows were shared out.
struct Tile {
  // Consecutive keys in one page.
  struct Run {
    int64_t page;
    int64_t slot;
    int lane;
    int count;
  };

  int64_t first_key;  // the position of lane 0
  int width;
  int begin;  // the lanes that hold keys
  int end;
  int run_count;
  Run runs[kMaxTileKeys];

  // The value that each key has in a [page, slot, head] tensor. Other lanes are left undefined.
  void load_per_slot(const View& values, int64_t head, float* target) const;
};

// A tile's rows in one cache.
class TileSource {
 public:
  // `staging` has room for kMaxTileKeys padded rows.
  TileSource(const Cache& cache, std::byte* staging) : cache_(cache), staging_(staging) {}

  void locate(const Tile& tile);
  // In place if the rows are dense and whole blocks. Other layouts are first gathered in level 1, so the
  // same loops, and the same bits, serve them.
  TileRows rows(int64_t head);

 private:
  const Cache& cache_;
  std::byte* staging_;
  int count_ = 0;
  int width_ = 0;
  // For head 0. Lanes without a key repeat one that has, so no slot outside the history is ever read.
  const std::byte* table_[kMaxTileKeys];
  const std::byte* staged_[kMaxTileKeys];
};

// Steps through an item's tiles, and sets the prefetcher on the tile after the current one.
class TileWalk {
 public:
  TileWalk(const AttentionProblem& problem, const AttentionItem& item, int width, int prefetch_rate);

  // Null after the last.
  const Tile* next();
  Prefetcher& prefetcher() { return prefetcher_; }

 private:
  static constexpr int kMaxSpans = 512;
  static constexpr int kMaxFootprints = 7;

  void locate(int64_t first_key, Tile& tile) const;

  const AttentionProblem& problem_;
  const AttentionItem& item_;
  int prefetch_rate_;
  int current_ = 0;
  Tile tiles_[2];
  Prefetcher prefetcher_;
  int footprint_count_ = 0;
  Footprint footprints_[kMaxFootprints];
  Span spans_[kMaxSpans];
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
