#include "cpu/kernels/attention/prefetch_planner.h"

#include "cpu/kernels/attention/decode_loops.h"

namespace attnkit::cpu::ATTNKIT_ISA {

PrefetchPlanner::PrefetchPlanner(const AttentionProblem& p, const AttentionItem& item, TileShape gemm_tile)
    : values_lie_in_keys_(p.keys.rows.data == p.values.rows.data && p.values.channels <= p.keys.channels),
      by_subtile_(!item.prefill && !values_lie_in_keys_),
      rate_(Prefetcher::kFullRate),
      keys_(p.keys, item.kv_heads),
      values_(p.values, item.kv_heads) {
  if (item.prefill) {
    // Each tile of rows passes over all of a tile of keys, and fetches its share of the next. Any faster, and
    // the GEMMs would wait for memory.
    const int64_t step_bytes = p.keys.format.bytes(gemm_tile.depth * gemm_tile.columns);
    const int64_t share =
        ceil_div(rate_ * step_bytes / Prefetcher::kLeastBytes, ceil_div(item.rows.size(), gemm_tile.rows));
    rate_ = static_cast<int>(std::clamp<int64_t>(share, rate_ / 8, rate_));
  } else {
    rate_ /= static_cast<int>(ceil_div(item.rows.size(), kDecodeTileRows));
    if (values_lie_in_keys_) rate_ = rate_ * p.keys.channels / (p.keys.channels + p.values.channels) + 1;
  }
  const auto per_token = [](Grouping grouping, const View& view) {
    return grouping == Grouping::kPerToken ? &view : nullptr;
  };
  const View* terms[kMaxTerms] = {
      per_token(p.keys.format.scales, p.keys.scale), per_token(p.keys.format.zeros, p.keys.zero),
      per_token(p.values.format.scales, p.values.scale), per_token(p.values.format.zeros, p.values.zero),
      p.rule.slot_bias ? &p.rule.slot_bias : nullptr};
  for (const View* term : terms) {
    if (term != nullptr) terms_[term_count_++] = {{.rows = *term, .channels = 1, .group = 1}, item.kv_heads};
  }
}

void PrefetchPlanner::list(Footprint& footprint, const KvTile& tile, Range lanes) {
  for (const KvTile::Run* run = tile.runs; run != tile.runs + tile.run_count && run->lane < lanes.end;
       ++run) {
    const Range overlap = lanes.intersect({run->lane, run->lane + run->count});
    if (overlap.empty()) continue;
    footprint.append(run->page, run->slot + overlap.begin - run->lane, static_cast<int>(overlap.size()),
                     list_);
  }
}

void PrefetchPlanner::before_tile(const KvTile& following) {
  constexpr Range kAll{0, kTileKeys};
  prefetcher_.drain();
  for (int term = 0; term < term_count_; ++term) list(terms_[term], following, kAll);
  if (!by_subtile_) {
    list(keys_, following, kAll);
    if (!values_lie_in_keys_) list(values_, following, kAll);
  }
  prefetcher_ = list_.start(rate_);
}

void PrefetchPlanner::before_subtile(const KvTile& tile, int step, const KvTile& following) {
  if (!by_subtile_) return;
  const int next = step + 1 < 2 * tile.subtiles() ? step + 1 : 0;
  const KvTile& target = next == 0 ? following : tile;
  const bool of_keys = next < tile.subtiles();
  const int lane = target.subtile_lane(of_keys ? next : next - tile.subtiles());
  prefetcher_.drain();
  list(of_keys ? keys_ : values_, target, {lane, lane + kSubtileKeys});
  prefetcher_ = list_.start(rate_);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
