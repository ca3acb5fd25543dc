#include "cpu/kernels/attention/prefetch_planner.h"

#include "cpu/kernels/attention/decode_loops.h"

namespace attnkit::cpu::ATTNKIT_ISA {

namespace {

// The bytes for which the decode path steps the prefetcher as it reads one row of a cache.
int64_t stepped_bytes(const Cache& cache, const CacheReading& reading, int64_t rows) {
  const int64_t passes = ceil_div(rows, kDecodeTileRows) * (reading.loads_nibbles() ? kNibblePace : 1);
  const bool widens =
      reading.encoding != cache.format.encoding && widened(cache.format.encoding) != cache.format.encoding;
  return passes * detail::bytes_of(reading.encoding, cache.channels) +
         (widens ? cache.format.bytes(cache.channels) : 0);
}

// What a page's scales and zero points add to each of its rows.
int64_t page_scale_bytes(const Cache& cache) {
  return cache.format.scale_per_page() ? ceil_div(2 * sizeof(float) * cache.channels, cache.slots) : 0;
}

// A page's scales and its zero points, as two groups of channels that all its slots share.
PagedView page_scales_of(const Cache& cache) {
  const View& scale = cache.scale;
  return {.rows = {scale.data, {scale.strides[0], 0, scale.strides[1]}, scale.dtype, true},
          .channels = 2 * cache.channels,
          .group = cache.channels,
          .group_stride = cache.zero.data - scale.data,
          .channel_stride = scale.strides[2]};
}

}  // namespace

PrefetchPlanner::PrefetchPlanner(const AttentionProblem& p, const AttentionItem& item, const Reading& reading,
                                 TileShape gemm_tile)
    : values_lie_in_keys_(p.keys.rows.data == p.values.rows.data && p.values.channels <= p.keys.channels),
      by_subtile_(!item.prefill && !values_lie_in_keys_ && !reading.keys.loads_nibbles() &&
                  !reading.values.loads_nibbles()),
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
    int64_t fetched = p.keys.format.bytes(p.keys.channels) + (by_subtile_ ? 0 : page_scale_bytes(p.keys));
    if (!values_lie_in_keys_) fetched += p.values.format.bytes(p.values.channels);
    const int64_t stepped = stepped_bytes(p.keys, reading.keys, item.rows.size()) +
                            stepped_bytes(p.values, reading.values, item.rows.size());
    rate_ = static_cast<int>(std::min<int64_t>(ceil_div(rate_ * fetched, stepped), rate_));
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
  if (p.keys.format.scale_per_page()) terms_[term_count_++] = {page_scales_of(p.keys), item.kv_heads};
  if (p.values.format.scale_per_page() && !values_lie_in_keys_)
    terms_[term_count_++] = {page_scales_of(p.values), item.kv_heads};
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
