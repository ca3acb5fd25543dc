#include "cpu/kernels/attention/prefetch_planner.h"

namespace attnkit::cpu::ATTNKIT_ISA {

Lookahead::Lookahead(const AttentionProblem& p, const AttentionItem& item, int operands_a_word)
    : values_lie_in_keys_(p.keys.rows.data == p.values.rows.data && p.values.channels <= p.keys.channels),
      by_piece_(!item.packed && !values_lie_in_keys_),
      rate_(Prefetcher::kFullRate),
      keys_(p.keys, item.kv_heads),
      values_(p.values, item.kv_heads) {
  if (item.packed) {
    // Each tile of rows passes over all of a tile of keys, and fetches its share of the next. Any faster, and
    // the products would wait for memory.
    const int step_bytes = kDepthStep * kPanelWidth * operands_a_word * size_of(p.keys.rows.dtype);
    const int64_t share =
        ceil_div(rate_ * step_bytes / Prefetcher::kLeastBytes, ceil_div(item.rows.size(), kTileRows));
    rate_ = static_cast<int>(std::clamp<int64_t>(share, rate_ / 8, rate_));
  } else {
    rate_ /= static_cast<int>(ceil_div(item.rows.size(), kStreamRows));
    if (values_lie_in_keys_) rate_ = rate_ * p.keys.channels / (p.keys.channels + p.values.channels) + 1;
  }
  const auto watch = [&](const View& view) {
    terms_[term_count_++] = {{.rows = view, .channels = 1, .group = 1}, item.kv_heads};
  };
  for (const Cache* cache : {&p.keys, &p.values}) {
    if (cache->scale.per_token()) watch(cache->scale.values);
    if (cache->zero.per_token()) watch(cache->zero.values);
  }
  if (p.slot_bias) watch(p.slot_bias);
}

void Lookahead::list(Footprint& footprint, const Tile& tile, Range lanes) {
  for (const Tile::Run* run = tile.runs; run != tile.runs + tile.run_count && run->lane < lanes.end; ++run) {
    const Range part = lanes.intersect({run->lane, run->lane + run->count});
    if (part.empty()) continue;
    footprint.append(run->page, run->slot + part.begin - run->lane, static_cast<int>(part.size()), list_);
  }
}

void Lookahead::before_tile(const Tile& following) {
  constexpr Range kAll{0, kTileKeys};
  prefetcher_.drain();
  for (int term = 0; term < term_count_; ++term) list(terms_[term], following, kAll);
  if (!by_piece_) {
    list(keys_, following, kAll);
    if (!values_lie_in_keys_) list(values_, following, kAll);
  }
  prefetcher_ = list_.start(rate_);
}

void Lookahead::before_piece(const Tile& tile, int step, const Tile& following) {
  if (!by_piece_) return;
  const int next = step + 1 < 2 * tile.pieces() ? step + 1 : 0;
  const Tile& target = next == 0 ? following : tile;
  const bool of_keys = next < tile.pieces();
  const int lane = target.piece_lane(of_keys ? next : next - tile.pieces());
  prefetcher_.drain();
  list(of_keys ? keys_ : values_, target, {lane, lane + kPieceKeys});
  prefetcher_ = list_.start(rate_);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
