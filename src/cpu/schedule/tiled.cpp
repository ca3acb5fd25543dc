#include "cpu/schedule/tiled.h"

#include <algorithm>

namespace attnkit::cpu {

void GradientSchedule::add_rounds(int64_t heads, int64_t most_stripe_tiles) {
  constexpr int64_t kItemsPerThread = 8;  // between barriers, to balance the threads
  const int64_t stripes = ceil_div(keys.count(), most_stripe_tiles);
  stripe_tiles = ceil_div(keys.count(), stripes);
  const LatinOrder widest = order({0, stripe_tiles});
  const int64_t wanted = threads > 1 ? ceil_div(kItemsPerThread * threads, widest.blocks_a_phase()) : 1;
  // Heads of a single tile keep nothing in the workspace, so they all run at once.
  const int64_t waves = widest.phases() == 1 ? std::min<int64_t>(heads, 1) : ceil_div(heads, wanted);
  for (int64_t wave = 0; wave < waves; ++wave) {
    const Range wave_heads = even_share(heads, waves, wave);
    heads_at_once = std::max(heads_at_once, wave_heads.size());
    for (int64_t index = 0; index < stripes; ++index) {
      const Range stripe = even_share(keys.count(), stripes, index);
      for (int64_t phase = 0; phase < order(stripe).phases(); ++phase) {
        rounds.push_back({wave_heads, stripe, phase});
        phases.push_back({"add up gradients", wave_heads.size() * order(stripe).blocks_a_phase()});
      }
    }
  }
}

GradientSchedule::Item GradientSchedule::item(int phase, int64_t index) const {
  const Round& round = rounds[phase];
  const LatinOrder latin = order(round.stripe);
  const int64_t member = index / latin.blocks_a_phase();
  const LatinOrder::Block block = latin.block(round.latin_phase, index % latin.blocks_a_phase());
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
                         in_stripe.last && round.stripe.end == keys.count()}};
}

}  // namespace attnkit::cpu
