#pragma once

// Finds a KV sequence's keys in their pages, a tile at a time.

#include "cpu/kernels/formats/tile_rows.h"
#include "cpu/schedule/attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Tiles start at multiples of their width, wherever an item's keys start, so that a row's arithmetic
// does not depend on how the rows were shared out.
struct KvTile {
  // Consecutive keys in one page.
  struct Run {
    int64_t page;
    int64_t slot;
    int lane;
    int count;
  };

  int64_t first_key;  // the position of lane 0
  int begin;          // lanes [begin, end) hold keys; an index of -1 takes no lane
  int end;
  int run_count;
  Run runs[kTileKeys];

  // The positions that lanes 0 to `end` stand for.
  Range keys() const { return {first_key, first_key + end}; }

  // How many subtiles hold keys, and the lane where each of them starts.
  int subtiles() const { return static_cast<int>(ceil_div(end, kSubtileKeys)) - begin / kSubtileKeys; }
  int subtile_lane(int subtile) const { return (begin / kSubtileKeys + subtile) * kSubtileKeys; }

  // The page of the first key from this lane on.
  int64_t page_at(int lane) const {
    const Run* run = runs;
    while (run->lane + run->count <= lane) ++run;
    return run->page;
  }

  // Loads each key's element of a [page, slot, head] tensor into its lane. Other lanes are left undefined.
  void load_per_slot(const View& values, int64_t head, float* target) const;
};

// Steps through the tiles of some of an item's keys, and knows the one after the current one.
class KvTileWalk {
 public:
  KvTileWalk(const AttentionProblem& problem, const AttentionItem& item, Range keys);

  // Returns null, and stays where it is, if no tile is left that starts before this key.
  const KvTile* next(int64_t end_key = INT64_MAX);
  const KvTile& following() const { return tiles_[current_ ^ 1]; }

 private:
  void locate(int64_t first_key, KvTile& tile) const;
  // Appends up to `most` keys from one page, and returns how many.
  int add_run(int64_t position, int64_t most, KvTile& tile) const;

  const AttentionProblem& problem_;
  const AttentionItem& item_;
  Range keys_;
  int current_ = 0;
  KvTile tiles_[2];
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
