#include "cpu/kernels/paged_tile.h"

#include "cpu/kernels/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// As in MLA, where the values are the keys' leading channels.
bool values_lie_in_keys(const Cache& keys, const Cache& values) {
  return keys.rows.data == values.rows.data && values.channels <= keys.channels;
}

}  // namespace

void Tile::load_per_slot(const View& values, int64_t head, float* target) const {
  // In order, because each run's last vector spills over the start of the next.
  for (const Run* run = runs; run != runs + run_count; ++run) {
    load_row(values.at(run->page, run->slot, head), values.dtype, values.strides[1], run->count,
             target + run->lane);
  }
}

void TileSource::locate(const Tile& tile) {
  count_ = tile.end;
  width_ = tile.width;
  const int64_t slot_stride = cache_.rows.strides[1];
  for (const Tile::Run* run = tile.runs; run != tile.runs + tile.run_count; ++run) {
    const std::byte* row = cache_.rows.at(run->page, run->slot);
    const std::byte** lanes = table_ + run->lane;
    for (int64_t i = 0, count = run->count; i < count; ++i) lanes[i] = row + i * slot_stride;
  }
  for (int lane = 0; lane < tile.begin; ++lane) table_[lane] = table_[tile.begin];
  for (int lane = tile.end; lane < tile.width; ++lane) table_[lane] = table_[tile.begin];
}

TileRows TileSource::rows(int64_t head) {
  const PagedView cache = cache_;
  const int64_t offset = head * cache.rows.strides[2];
  const int blocks = padded(cache.channels) / kBlock;
  if (cache.rows_are_dense() && cache.channels % kBlock == 0) return {table_, offset, count_, blocks};

  const int size = size_of(cache.rows.dtype);
  const int64_t row_bytes = int64_t{padded(cache.channels)} * size;
  const int64_t channel_bytes = int64_t{cache.channels} * size;
  const int64_t group_bytes = int64_t{cache.group} * size;
  for (int lane = 0; lane < count_; ++lane) {
    std::byte* staged = staging_ + lane * row_bytes;
    staged_[lane] = staged;
    // Zeros that run over the row's end land on the next row, which is yet to be written.
    for (int64_t byte = channel_bytes; byte < row_bytes; byte += kVectorBytes) store(staged + byte, Vec{});
    const std::byte* group = table_[lane] + offset;
    for (int64_t byte = 0; byte < channel_bytes; byte += group_bytes, group += cache.group_stride) {
      copy_elements(group, cache.channel_stride, staged + byte, size, size, cache.group);
    }
  }
  for (int lane = count_; lane < width_; ++lane) staged_[lane] = staging_;
  return {staged_, 0, count_, blocks};
}

TileWalk::TileWalk(const AttentionProblem& problem, const AttentionItem& item, int width, int prefetch_rate)
    : problem_(problem), item_(item), prefetch_rate_(prefetch_rate) {
  const auto watch = [&](const PagedView& view) { footprints_[footprint_count_++] = {view, item.kv_heads}; };
  const auto watch_per_slot = [&](const View& view) { watch({.rows = view, .channels = 1, .group = 1}); };
  for (const Cache* cache : {&problem.keys, &problem.values}) {
    if (cache->scale.per_token()) watch_per_slot(cache->scale.values);
    if (cache->zero.per_token()) watch_per_slot(cache->zero.values);
  }
  if (problem.slot_bias) watch_per_slot(problem.slot_bias);
  watch(problem.keys);
  if (!values_lie_in_keys(problem.keys, problem.values)) watch(problem.values);

  tiles_[0].width = tiles_[1].width = width;
  locate(item.keys.begin / width * width, tiles_[1]);
}

void TileWalk::locate(int64_t first_key, Tile& tile) const {
  const Range keys = item_.keys.intersect({first_key, first_key + tile.width});
  tile.first_key = first_key;
  tile.run_count = 0;
  if (keys.empty()) return;
  tile.begin = static_cast<int>(keys.begin - first_key);
  tile.end = static_cast<int>(keys.end - first_key);
  const int64_t page_size = problem_.keys.slots;
  int64_t entry = static_cast<uint32_t>(keys.begin) / static_cast<uint32_t>(page_size);
  int64_t slot = keys.begin - entry * page_size;
  for (int lane = tile.begin; lane < tile.end; ++entry, slot = 0) {
    const auto count = static_cast<int>(std::min<int64_t>(page_size - slot, tile.end - lane));
    const int64_t page = problem_.block_tables.integer(item_.history.sequence, item_.kv_heads.begin, entry);
    tile.runs[tile.run_count++] = {page, slot, lane, count};
    lane += count;
  }
}

const Tile* TileWalk::next() {
  current_ ^= 1;
  const Tile& tile = tiles_[current_];
  if (tile.run_count == 0) return nullptr;
  Tile& following = tiles_[current_ ^ 1];
  locate(tile.first_key + tile.width, following);
  Span* end = spans_;
  for (Footprint* footprint = footprints_; footprint != footprints_ + footprint_count_; ++footprint) {
    for (const Tile::Run* run = following.runs; run != following.runs + following.run_count; ++run) {
      end = footprint->append(run->page, run->slot, run->count, end, spans_ + kMaxSpans);
    }
  }
  prefetcher_ = Prefetcher(spans_, end, prefetch_rate_, spans_);
  return &tile;
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
