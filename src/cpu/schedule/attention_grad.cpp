#include <algorithm>

#include "cpu/schedule/attention.h"

namespace attnkit::cpu {

// The tiles decide the order of each sum, so they depend on the lengths alone.
std::shared_ptr<GradientSchedule> make_schedule(const AttentionGradProblem& p, const Platform& platform) {
  p.refuse_if(static_cast<bool>(p.rule.dropout), "dropout");
  p.refuse_if(p.layout.packed() || p.addressing.has_tables(), "packed queries or paged keys");
  const auto tiles_of = [](int64_t length) {
    constexpr int64_t kShortest = 256;
    constexpr int64_t kMostTiles = 32;
    const int64_t tiles = std::clamp<int64_t>(length / kShortest, 1, kMostTiles);
    return Tiling{length, round_up(ceil_div(std::max<int64_t>(length, 1), tiles), kTileKeys)};
  };
  auto schedule = std::make_shared<GradientSchedule>(p.name(), platform);
  const int64_t queries = p.layout.tokens;
  const int64_t keys = p.addressing.capacity;
  const int64_t heads = queries + keys > 0 ? p.layout.sequences * p.kv_heads : 0;
  schedule->choose_threads(static_cast<double>(heads * p.group) *
                           (3 * p.keys.channels + 2 * p.values.channels) *
                           static_cast<double>((queries + 1) * (keys + 1)));
  schedule->n = tiles_of(queries);
  schedule->keys = tiles_of(keys);
  schedule->add_rounds(heads, schedule->keys.count());
  if (p.grad_sinks) schedule->phases.push_back({"sinks", p.query_heads});
  return schedule;
}

}  // namespace attnkit::cpu
