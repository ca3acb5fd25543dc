#pragma once

// The schedules of the training operators, which cut each head's scores, [n, m, key], into tiles.

#include "core/arithmetic.h"
#include "cpu/schedule/latin_order.h"
#include "cpu/schedule/schedule.h"

namespace attnkit::detail {

struct TiledSchedule : Schedule {
  using Schedule::Schedule;

  Tiling n;
  Tiling m;
  Tiling keys;
};

// Gradients are added up in fp32, in the workspace. To keep that small, a few heads at a time go through a
// slab of keys at a time. An item is one tile of one head.
struct GradientSchedule : TiledSchedule {
  using TiledSchedule::TiledSchedule;

  struct Round {
    Range heads;  // of batch x head
    Range slab;   // tiles of keys
    int64_t latin_phase;
  };

  struct Item {
    int64_t head;
    int64_t member;           // of the heads that run at once
    LatinOrder::Block block;  // whose keys count from the slab's first
    Range n, m, keys;
    Turn along_n, along_m, along_keys;
  };

  // Adds a phase for each round, once the tiles are set.
  void add_rounds(int64_t heads, int64_t most_slab_tiles);
  Item item(int phase, int64_t index) const;

  std::vector<Round> rounds;
  int64_t heads_at_once = 0;
  int64_t slab_tiles = 0;

 private:
  LatinOrder order(Range slab) const { return LatinOrder({n.count(), m.count(), slab.size()}); }
};

}  // namespace attnkit::detail
