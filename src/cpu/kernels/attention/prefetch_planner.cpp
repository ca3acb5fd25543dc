#include "cpu/kernels/attention/prefetch_planner.h"

#include "cpu/kernels/attention/decode_loops.h"

namespace attnkit::cpu::ATTNKIT_ISA {

namespace {

// The bytes for which the decode path steps the prefetcher as it reads one row of a cache.
int64_t stepped_bytes(const Cache& cache, const CacheReading& reading, int64_t rows) {
  const int64_t stored = cache.format.bytes(cache.channels);
  const int64_t loaded = ceil_div(rows, kDecodeTileRows) * detail::bytes_of(reading.encoding, cache.channels);
  return is_narrow(cache.format.encoding) && reading.encoding != cache.format.encoding ? loaded + stored
                                                                                       : loaded;
}

// What a cache and its scales hold for one slot and head.
int64_t fetched_bytes(const Cache& cache) {
  const KvFormat& format = cache.format;
  const auto floats = [](int64_t count) { return count * size_of(DType::kFloat32); };
  if (format.scale_per_page())
    return format.bytes(cache.channels) + ceil_div(floats(2 * cache.channels), cache.slots);
  return format.bytes(cache.channels) +
         floats((format.scale_per_token() ? 1 : 0) + (format.zero_per_token() ? 1 : 0));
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
        ceil_div(rate_ * step_bytes / gemm_tile.prefetch_bytes, ceil_div(item.rows.size(), gemm_tile.rows));
    rate_ = static_cast<int>(std::clamp<int64_t>(share, rate_ / 8, rate_));
  } else {
    const int64_t rows = item.rows.size();
    int64_t fetched = fetched_bytes(p.keys) + (values_lie_in_keys_ ? 0 : fetched_bytes(p.values));
    int64_t stepped =
        stepped_bytes(p.keys, reading.keys, rows) + stepped_bytes(p.values, reading.values, rows);
    if (by_subtile_) {
      fetched = p.keys.format.bytes(p.keys.channels) + p.values.format.bytes(p.values.channels);
    } else {
      // What is left at the end of a tile comes in one burst, which is slow, so this finishes a little early.
      fetched += fetched / 8;
      stepped += rows * kRowPrefetchBytes / kTileKeys * (reading.folds_key_pages ? 2 : 1);
    }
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

void PrefetchPlanner::list_terms(const KvTile& tile) {
  for (int term = 0; term < term_count_; ++term) list(terms_[term], tile, {0, kTileKeys});
}

// The first keys arrive while the queries are loaded.
void PrefetchPlanner::before_item(const KvTile& first) {
  if (first.run_count == 0) return;
  if (by_subtile_) {
    list(keys_, first, {first.subtile_lane(0), first.subtile_lane(1)});
    prefetcher_ = list_.start(rate_);
  } else {
    before_tile(first);
  }
  prefetcher_.drain();
}

void PrefetchPlanner::before_tile(const KvTile& following) {
  if (by_subtile_) return;
  prefetcher_.drain();
  list_terms(following);
  list(keys_, following, {0, kTileKeys});
  if (!values_lie_in_keys_) list(values_, following, {0, kTileKeys});
  prefetcher_ = list_.start(rate_);
}

void PrefetchPlanner::before_softmax(const KvTile& following) {
  if (!by_subtile_ || term_count_ == 0) return;
  prefetcher_.drain();
  list_terms(following);
  prefetcher_ = list_.start(Prefetcher::kFullRate);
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
