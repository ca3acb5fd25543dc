#include "cpu/schedule/training/floyd.h"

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

// Sharing a tile sends its scores from core to core and triples the barriers, so it has to gain clearly.
int64_t count_shares(int64_t tiles, int threads) {
  constexpr int64_t kMostShares = 8;
  int64_t best = 1;
  for (int64_t shares = 2; shares <= kMostShares && tiles < 2 * threads; ++shares) {
    if (busy_share(tiles * shares, threads) > 1.2 * busy_share(tiles * best, threads)) best = shares;
  }
  return best;
}

// Adds a phase for each round, once the tiles are set.
void add_rounds(const FloydGradProblem& p, int64_t heads, int64_t most_stripe_tiles, FloydGradSchedule& s) {
  const int64_t stripes = ceil_div(s.keys.count(), most_stripe_tiles);
  s.stripe_tiles = ceil_div(s.keys.count(), stripes);
  const auto plane = [&](int64_t head) {
    return plane_for(p.grad_mask, head / p.heads, {head % p.heads, head % p.heads + 1}, s.n, s.m, p.pivots);
  };
  const LatinOrder widest = s.order({0, s.stripe_tiles});
  // Heads of a single tile keep no sums in the workspace, so they can all run at once.
  int64_t at_once = widest.phases() == 1 ? heads : ceil_div(s.wanted_items(), widest.blocks_a_phase());
  if (p.grad_mask && heads > 0)
    at_once = std::min(at_once, s.most_wave_floats() / (plane(0).floats() + 1) + 1);
  const int64_t waves = heads > 0 ? ceil_div(heads, at_once) : 0;
  s.tiles_at_once = waves > 0 ? ceil_div(heads, waves) * widest.blocks_a_phase() : 0;
  // The slices of a tile may add to one row of the mask's gradient.
  s.shares = p.grad_mask ? 1 : count_shares(s.tiles_at_once, s.threads);
  s.begin_waves();
  for (int64_t wave = 0; wave < waves; ++wave) {
    const Range wave_heads = even_share(heads, waves, wave);
    s.heads_at_once = std::max(s.heads_at_once, wave_heads.size());
    for (int64_t head = wave_heads.begin; p.grad_mask && head < wave_heads.end; ++head)
      s.add_plane(plane(head));
    s.rounds.resize(s.phases.size());
    for (int64_t index = 0; index < stripes; ++index) {
      const Range stripe = even_share(s.keys.count(), stripes, index);
      for (int64_t phase = 0; phase < s.order(stripe).phases(); ++phase) {
        const int64_t items = wave_heads.size() * s.order(stripe).blocks_a_phase() * s.shares;
        for (int64_t first = 0, step = s.shares > 1 ? 1 : 3; first < 3; first += step) {
          s.rounds.push_back({wave_heads, stripe, phase, {first, first + step}});
          s.phases.push_back({"add up gradients", items});
        }
      }
    }
    s.end_wave();
  }
}

}  // namespace

// No bit depends on the tiles of n and m, so they shrink until the threads can be balanced.
std::shared_ptr<FloydSchedule> make_schedule(const FloydProblem& p, const Platform& platform) {
  constexpr int64_t kShortestTile = 16;
  auto schedule = std::make_shared<FloydSchedule>(FloydProblem::name(), platform);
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
std::shared_ptr<FloydGradSchedule> make_schedule(const FloydGradProblem& p, const Platform& platform) {
  constexpr int64_t kStripeBytes = 64 << 20;
  constexpr int64_t kLeastStripeTiles = 4;
  auto schedule = std::make_shared<FloydGradSchedule>(FloydGradProblem::name(), platform, p.grad_mask);
  schedule->choose_threads(cost_of(p, 10));
  // A small graph takes shorter tiles, or one head would have too few for the threads.
  const int64_t longest = std::max(p.n, p.m) <= 2 * kTileKeys ? kTileKeys / 2 : kTileKeys;
  schedule->n = even_tiles(p.n, longest);
  schedule->m = even_tiles(p.m, longest);
  schedule->keys = {p.pivots, kTileKeys};
  const int64_t tile_bytes = (p.n + p.m + 1) * kTileKeys * p.channels * 8;
  const bool has_gradients = p.n * p.m + (p.n + p.m) * p.pivots > 0;
  add_rounds(p, has_gradients ? p.batch * p.heads : 0, std::max(kStripeBytes / tile_bytes, kLeastStripeTiles),
             *schedule);
  return schedule;
}

FloydGradSchedule::Item FloydGradSchedule::item(int phase, int64_t index) const {
  const Round& round = rounds[phase];
  const LatinOrder latin = order(round.stripe);
  const int64_t tile = index / shares;
  const int64_t member = tile / latin.blocks_a_phase();
  const LatinOrder::Block block = latin.block(round.latin_phase, tile % latin.blocks_a_phase());
  const Turn in_stripe = latin.turn(block, 2);
  return {.head = round.heads.begin + member,
          .member = member,
          .block = block,
          .n = n.tile(block[0]),
          .m = m.tile(block[1]),
          .keys = keys.tile(round.stripe.begin + block[2]),
          .along_n = latin.turn(block, 0),
          .along_m = latin.turn(block, 1),
          .along_keys = {in_stripe.first && round.stripe.begin == 0,
                         in_stripe.last && round.stripe.end == keys.count()},
          .crossings = round.crossings,
          .tile = tile,
          .share = index % shares};
}

}  // namespace attnkit::cpu
