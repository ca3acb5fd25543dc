#include "cpu/kernels/attention/kv_tile.h"

#include "cpu/kernels/formats/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// `Bytes` is a group's size where that is one of the common ones, and otherwise 0.
template <int Bytes>
void gather_dense_groups(const Cache& cache, const std::byte* const* rows, int64_t offset, int count,
                         std::byte* staged) {
  const int64_t group_bytes = Bytes != 0 ? Bytes : cache.format.bytes(cache.group);
  const int64_t channel_bytes = cache.format.bytes(cache.channels);
  const int64_t row_bytes = cache.format.bytes(padded(cache.channels));
  const int64_t group_stride = cache.group_stride;
  for (int lane = 0; lane < count; ++lane, staged += row_bytes) {
    const std::byte* group = rows[lane] + offset;
    for (int64_t byte = 0; byte < channel_bytes; byte += group_bytes, group += group_stride) {
      copy_bytes(group, staged + byte, group_bytes);
    }
  }
}

}  // namespace

void KvTile::load_per_slot(const View& values, int64_t head, float* target) const {
  // The runs go in order, because each run's last vector spills over the start of the next.
  for (const Run* run = runs; run != runs + run_count; ++run) {
    load_row(values.at(run->page, run->slot, head), values.dtype, values.strides[1], run->count,
             target + run->lane);
  }
}

KvTileReader::KvTileReader(const Cache& cache, std::byte* staging)
    : cache_(cache), in_place_(cache.rows_are_dense() && cache.channels % kBlock == 0), staging_(staging) {
  if (in_place_) return;
  const int64_t row_bytes = cache.format.bytes(padded(cache.channels));
  // The padding is never written again.
  if (cache.channels % kBlock != 0) __builtin_memset(staging, 0, kTileKeys * row_bytes);
  for (int lane = 0; lane < kTileKeys; ++lane) staged_[lane] = staging + lane * row_bytes;
}

void KvTileReader::locate(const KvTile& tile) {
  end_ = tile.end;
  const int64_t slot_stride = cache_.rows.strides[1];
  for (const KvTile::Run* run = tile.runs; run != tile.runs + tile.run_count; ++run) {
    const std::byte* row = cache_.rows.at(run->page, run->slot);
    const std::byte** lanes = table_ + run->lane;
    for (int64_t i = 0, count = run->count; i < count; ++i) lanes[i] = row + i * slot_stride;
  }
  for (int lane = 0; lane < tile.begin; ++lane) table_[lane] = table_[tile.begin];
  for (int lane = tile.end; lane < kTileKeys; ++lane) table_[lane] = table_[tile.begin];
}

TileRows KvTileReader::rows(Range heads, int first_lane, int lanes) {
  TileRows rows{.rows = table_ + first_lane,
                .offset = heads.begin * cache_.rows.strides[2],
                .head_stride = cache_.rows.strides[2],
                .heads = static_cast<int>(heads.size()),
                .count = std::min(lanes, end_ - first_lane),
                .blocks = padded(cache_.channels) / kBlock};
  if (in_place_) return rows;
  gather(rows.rows, rows.offset, std::min(lanes, rows.lanes_read()));
  rows.rows = staged_;
  rows.offset = 0;
  return rows;
}

void KvTileReader::gather(const std::byte* const* rows, int64_t offset, int count) {
  static_assert(detail::kElementsHoldOneValue);
  const int64_t group_bytes = cache_.format.bytes(cache_.group);
  if (cache_.groups_are_dense()) {
    if (group_bytes == 16) return gather_dense_groups<16>(cache_, rows, offset, count, staging_);
    if (group_bytes == 32) return gather_dense_groups<32>(cache_, rows, offset, count, staging_);
    return gather_dense_groups<0>(cache_, rows, offset, count, staging_);
  }
  const int size = size_of(cache_.rows.dtype);
  for (int64_t lane = 0; lane < count; ++lane) {
    const std::byte* group = rows[lane] + offset;
    for (int c = 0; c < cache_.channels; c += cache_.group, group += cache_.group_stride) {
      std::byte* staged = staging_ + cache_.format.bytes(lane * padded(cache_.channels) + c);
      copy_strided(group, cache_.channel_stride, staged, size, size, static_cast<int>(group_bytes / size));
    }
  }
}

KvTileWalk::KvTileWalk(const AttentionProblem& problem, const AttentionItem& item)
    : problem_(problem), item_(item) {
  locate(item.keys.begin / kTileKeys * kTileKeys, tiles_[1]);
}

void KvTileWalk::locate(int64_t first_key, KvTile& tile) const {
  tile.run_count = tile.begin = tile.end = 0;
  // Only a tile of indices can come out empty before the end.
  for (; tile.run_count == 0; first_key += kTileKeys) {
    const Range keys = item_.keys.intersect({first_key, first_key + kTileKeys});
    if (keys.empty()) return;
    tile.first_key = first_key;
    tile.begin = tile.end = static_cast<int>(keys.begin - first_key);
    for (int64_t key = keys.begin; key < keys.end;) {
      if (!problem_.addressing.indexed()) {
        key += add_run(key, keys.end - key, tile);
      } else if (const int64_t position =
                     problem_.addressing.indices.integer(item_.kv.tokens.begin, item_.kv_heads.begin, key++);
                 position >= 0) {
        add_run(position, 1, tile);
      }
    }
  }
}

int KvTileWalk::add_run(int64_t position, int64_t most, KvTile& tile) const {
  const auto [page, slot] = problem_.addressing.place_of(item_.kv.sequence, item_.kv_heads.begin, position);
  const auto count = static_cast<int>(std::min(problem_.keys.slots - slot, +most));
  tile.runs[tile.run_count++] = {page, slot, tile.end, count};
  tile.end += count;
  return count;
}

const KvTile* KvTileWalk::next() {
  current_ ^= 1;
  const KvTile& tile = tiles_[current_];
  if (tile.run_count == 0) return nullptr;
  locate(tile.first_key + kTileKeys, tiles_[current_ ^ 1]);
  return &tile;
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
