#pragma once

#include <memory>

#include "cpu/schedule/training/latin_order.h"
#include "cpu/schedule/training/mask_gradient.h"
#include "ops/floyd/floyd_attention.h"

namespace attnkit::cpu {

// Both passes cut each head's scores, [n, m, pivot], into tiles.
struct FloydTiles {
  Tiling n;
  Tiling m;
  Tiling keys;
};

// It has one phase, whose items are [batch and head][tile of n][tile of m].
struct FloydSchedule : Schedule, FloydTiles {
  using Schedule::Schedule;
};

// Gradients are added up in fp32, in the workspace. To keep that small, a few heads at a time go through one
// *stripe*, a run of key tiles, at a time. An item is one tile of one head, and a *round* is a phase of such
// items. Where a round has too few tiles for the threads, each of a tile's three crossings is a phase, and
// several items share its slices. That changes no sum's order.
struct FloydGradSchedule : BackwardSchedule, FloydTiles {
  using BackwardSchedule::BackwardSchedule;

  struct Round {
    Range heads;   // indices into batch x heads
    Range stripe;  // tiles of keys
    int64_t latin_phase;
    Range crossings;
  };

  struct Item {
    int64_t head;
    int64_t member;           // its index among the heads that run at once
    LatinOrder::Block block;  // its key index counts from the stripe's first tile
    Range n, m, keys;
    Turn along_n, along_m, along_keys;
    Range crossings;
    int64_t tile;   // its index in the round
    int64_t share;  // of the tile's slices
  };

  Item item(int phase, int64_t index) const;
  LatinOrder order(Range stripe) const { return LatinOrder({n.count(), m.count(), stripe.size()}); }

  std::vector<Round> rounds;  // by phase
  int64_t heads_at_once = 0;
  int64_t stripe_tiles = 0;
  int64_t tiles_at_once = 0;
  int64_t shares = 1;  // the items that a crossing is cut into
};

std::shared_ptr<FloydSchedule> make_schedule(const detail::FloydProblem& problem, const Platform& platform);
std::shared_ptr<FloydGradSchedule> make_schedule(const detail::FloydGradProblem& problem,
                                                 const Platform& platform);

}  // namespace attnkit::cpu
