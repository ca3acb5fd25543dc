#pragma once

// Finds a history's keys in their pages, a tile at a time.

#include "cpu/kernels/attention/decode_loops.h"
#include "cpu/schedule/attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using detail::AttentionItem;
using detail::AttentionProblem;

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
  int begin;          // the lanes that hold keys; sparse attention's close ranks over each -1
  int end;
  int run_count;
  Run runs[kTileKeys];

  // The pieces that hold keys, and the lane where each starts.
  int pieces() const { return static_cast<int>(ceil_div(end, kPieceKeys)) - begin / kPieceKeys; }
  int piece_lane(int piece) const { return (begin / kPieceKeys + piece) * kPieceKeys; }

  // The value that each key has in a [page, slot, head] tensor. Other lanes are left undefined.
  void load_per_slot(const View& values, int64_t head, float* target) const;
};

// A tile's rows in one cache.
class TileSource {
 public:
  // `staging` has room for a tile of padded rows.
  TileSource(const Cache& cache, std::byte* staging);

  void locate(const Tile& tile);

  // Rows that are dense and whole blocks are used where they lie. Other layouts are first gathered in
  // level 1, a head at a time, so the same loops, and the same bits, serve them.
  bool in_place() const { return in_place_; }
  TileRows rows(Range heads, int first_lane, int lanes);

 private:
  void gather(const std::byte* const* rows, int64_t offset, int count);

  const Cache& cache_;
  bool in_place_;
  std::byte* staging_;
  int end_ = 0;
  // For head 0. Lanes without a key repeat one that has, so no slot outside the history is ever read.
  const std::byte* table_[kTileKeys];
  const std::byte* staged_[kTileKeys];
};

// Steps through an item's tiles, and knows the one after the current one.
class TileWalk {
 public:
  TileWalk(const AttentionProblem& problem, const AttentionItem& item);

  // Null after the last.
  const Tile* next();
  const Tile& following() const { return tiles_[current_ ^ 1]; }

 private:
  void locate(int64_t first_key, Tile& tile) const;
  // Appends up to `most` keys from one page, and returns how many.
  int add_run(int64_t position, int64_t most, Tile& tile) const;

  const AttentionProblem& problem_;
  const AttentionItem& item_;
  int current_ = 0;
  Tile tiles_[2];
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
