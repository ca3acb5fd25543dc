#include "cpu/schedule/floyd.h"

#include <algorithm>

namespace attnkit::cpu {
namespace {

using detail::FloydGradProblem;
using detail::FloydProblem;

Tiling even_tiles(int64_t size, int64_t longest) {
  return {size, size > 0 ? ceil_div(size, ceil_div(size, longest)) : 1};
}

// Counts the multiply-adds of a pass that has this many GEMMs.
double cost_of(const FloydProblem& p, int gemms) {
  const auto cube = static_cast<double>((p.n + 1) * (p.m + 1)) * static_cast<double>(p.pivots + 1);
  return static_cast<double>(p.batch * p.heads * p.channels * gemms) * cube;
}

}  // namespace

// No bit depends on the tiles of n and m, so they shrink until the threads can be balanced.
std::shared_ptr<TiledSchedule> make_schedule(const FloydProblem& p, const Platform& platform) {
  constexpr int64_t kShortestTile = 16;
  auto schedule = std::make_shared<TiledSchedule>(FloydProblem::name(), platform);
  schedule->choose_threads(cost_of(p, 4));
  schedule->keys = {p.pivots, kTileKeys};
  int64_t items = 0;
  for (int64_t longest = kTileKeys; longest >= kShortestTile; longest /= 2) {
    schedule->n = even_tiles(p.n, longest);
    schedule->m = even_tiles(p.m, longest);
    items = p.n * p.m > 0 ? p.batch * p.heads * schedule->n.count() * schedule->m.count() : 0;
    if (schedule->threads == 1 || items >= 4 * schedule->threads) break;
  }
  schedule->phases = {{"attend", items}};
  return schedule;
}

// The tiles and the stripes decide the order of each sum, so they depend on one head's shape alone.
std::shared_ptr<GradientSchedule> make_schedule(const FloydGradProblem& p, const Platform& platform) {
  constexpr int64_t kStripeBytes = 64 << 20;
  constexpr int64_t kLeastStripeTiles = 4;
  auto schedule = std::make_shared<GradientSchedule>(FloydGradProblem::name(), platform);
  schedule->choose_threads(cost_of(p, 10));
  // A small graph takes shorter tiles, or one head would have too few for the threads.
  const int64_t longest = std::max(p.n, p.m) <= 2 * kTileKeys ? kTileKeys / 2 : kTileKeys;
  schedule->n = even_tiles(p.n, longest);
  schedule->m = even_tiles(p.m, longest);
  schedule->keys = {p.pivots, kTileKeys};
  const int64_t tile_bytes = (p.n + p.m + 1) * kTileKeys * p.channels * 8;
  const bool has_gradients = p.n * p.m + (p.n + p.m) * p.pivots > 0;
  schedule->add_rounds(has_gradients ? p.batch * p.heads : 0,
                       std::max(kStripeBytes / tile_bytes, kLeastStripeTiles));
  return schedule;
}

}  // namespace attnkit::cpu
