#pragma once

// The schedules of the training operators, which cut each head's scores, [n, m, key], into tiles.

#include "cpu/schedule/latin_order.h"
#include "cpu/schedule/schedule.h"

namespace attnkit::cpu {

struct TiledSchedule : Schedule {
  using Schedule::Schedule;

  Tiling n;
  Tiling m;
  Tiling keys;
};

// Gradients are added up in fp32, in the workspace. To keep that small, a few heads at a time go through one
// *stripe*, a run of key tiles, at a time. An item is one tile of one head, and a *round* is a phase of such
// items.
struct GradientSchedule : TiledSchedule {
  using TiledSchedule::TiledSchedule;

  struct Round {
    Range heads;   // indices into batch x heads
    Range stripe;  // tiles of keys
    int64_t latin_phase;
  };

  struct Item {
    int64_t head;
    int64_t member;           // its index among the heads that run at once
    LatinOrder::Block block;  // its key index counts from the stripe's first tile
    Range n, m, keys;
    Turn along_n, along_m, along_keys;
  };

  // Adds a phase for each round, once the tiles are set.
  void add_rounds(int64_t heads, int64_t most_stripe_tiles);
  Item item(int phase, int64_t index) const;

  std::vector<Round> rounds;
  int64_t heads_at_once = 0;
  int64_t stripe_tiles = 0;

 private:
  LatinOrder order(Range stripe) const { return LatinOrder({n.count(), m.count(), stripe.size()}); }
};

}  // namespace attnkit::cpu
