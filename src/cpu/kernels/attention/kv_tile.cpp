#include "cpu/kernels/attention/kv_tile.h"

#include "cpu/kernels/formats/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {

void KvTile::load_per_slot(const View& values, int64_t head, float* target) const {
  // The runs go in order, because each run's last vector spills over the start of the next.
  for (const Run* run = runs; run != runs + run_count; ++run) {
    load_row(values.at(run->page, run->slot, head), values.dtype, values.strides[1], run->count,
             target + run->lane);
  }
}

KvTileWalk::KvTileWalk(const AttentionProblem& problem, const AttentionItem& item, Range keys)
    : problem_(problem), item_(item), keys_(keys) {
  locate(keys.begin / kTileKeys * kTileKeys, tiles_[1]);
}

void KvTileWalk::locate(int64_t first_key, KvTile& tile) const {
  tile.run_count = tile.begin = tile.end = 0;
  // Only a tile of indices can come out empty before the end.
  for (; tile.run_count == 0; first_key += kTileKeys) {
    const Range keys = keys_.intersect({first_key, first_key + kTileKeys});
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

const KvTile* KvTileWalk::next(int64_t end_key) {
  const KvTile& tile = following();
  if (tile.run_count == 0 || tile.first_key >= end_key) return nullptr;
  current_ ^= 1;
  locate(tile.first_key + kTileKeys, tiles_[current_ ^ 1]);
  return &tile;
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
