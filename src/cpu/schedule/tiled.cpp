#include "cpu/schedule/tiled.h"

#include <algorithm>

namespace attnkit::detail {

void GradientSchedule::add_rounds(int64_t heads, int64_t most_slab_tiles) {
  constexpr int64_t kItemsPerThread = 8;  // between barriers, to balance the threads
  const int64_t slabs = ceil_div(keys.count(), most_slab_tiles);
  slab_tiles = ceil_div(keys.count(), slabs);
  const LatinOrder widest = order({0, slab_tiles});
  const int64_t wanted = threads > 1 ? ceil_div(kItemsPerThread * threads, widest.blocks_a_phase()) : 1;
  // Heads of a single tile keep nothing in the workspace, so they all run at once.
  const int64_t waves = widest.phases() == 1 ? std::min<int64_t>(heads, 1) : ceil_div(heads, wanted);
  for (int64_t wave = 0; wave < waves; ++wave) {
    const Range wave_heads = even_piece(heads, waves, wave);
    heads_at_once = std::max(heads_at_once, wave_heads.size());
    for (int64_t index = 0; index < slabs; ++index) {
      const Range slab = even_piece(keys.count(), slabs, index);
      for (int64_t phase = 0; phase < order(slab).phases(); ++phase) {
        rounds.push_back({wave_heads, slab, phase});
        phases.push_back({"add up gradients", wave_heads.size() * order(slab).blocks_a_phase()});
      }
    }
  }
}

GradientSchedule::Item GradientSchedule::item(int phase, int64_t index) const {
  const Round& round = rounds[phase];
  const LatinOrder latin = order(round.slab);
  const int64_t member = index / latin.blocks_a_phase();
  const LatinOrder::Block block = latin.block(round.latin_phase, index % latin.blocks_a_phase());
  const Turn in_slab = latin.turn(block, 2);
  return {
      .head = round.heads.begin + member,
      .member = member,
      .block = block,
      .n = n.tile(block[0]),
      .m = m.tile(block[1]),
      .keys = keys.tile(round.slab.begin + block[2]),
      .along_n = latin.turn(block, 0),
      .along_m = latin.turn(block, 1),
      .along_keys = {in_slab.first && round.slab.begin == 0, in_slab.last && round.slab.end == keys.count()}};
}

}  // namespace attnkit::detail
