#pragma once

// The pipeline that brings an attention block its tiles of keys and values.
//
// Tiles count from the item's first key. Keys and values are copied in turns, each as one group, and a buffer
// is filled again as soon as all the warps have finished with it. With one stage the values arrive during
// QK^T, and the next keys during the PV product. In MLA the values are the keys, and two buffers take turns.

#include "cuda/sm80/attention/shapes.h"

namespace attnkit::cuda {

// Reads the tables for the batch that starts with this tile.
template <class T>
ATTNKIT_DEVICE void locate_keys(const AttentionArguments<T>& arguments, unsigned first_tile) {
  const AttentionArguments<T>& a = ptx::read_anew(arguments);
  const detail::AttentionProblem& p = a.plan.p;
  const AttentionMemory<T>& memory = a.memory;
  const AttentionItem& item = memory.item[0];
  const KvSequence& h = item.kv;
  const int keys = a.sizes.keys;
#pragma unroll 1
  for (int k = thread_index(); k < kBatchTiles * keys; k += block_threads()) {
    const int entry = static_cast<int>(first_tile % kLocatedTiles) * keys + k;
    const unsigned key = item.keys.begin + first_tile * keys + k;
    const Place place = key < item.keys.end ? a.plan.place_of(h, memory.rows[0].token, key) : kNowhere;
    const uint32_t present = __ballot_sync(~0U, place.page >= 0);
    if (lane_index() == 0) element<uint32_t>(&memory.present_keys[entry / 16]) = present;
    memory.key_rows[entry] = row_at(p.keys, place, h.kv_head);
    if (a.key_layout.is_narrow) a.key_scales[entry] = RowScales(p.keys, place, h.kv_head);
    if (p.rule.slot_bias) {
      a.slot_biases[entry] =
          place.page >= 0 ? number(p.rule.slot_bias, place.page, place.slot) * scale_for(p.rule, h.sequence)
                          : 0;
    }
    if (a.values_in_keys) continue;
    memory.value_rows[entry] = row_at(p.values, place, h.kv_head);
    if (a.value_layout.is_narrow) a.value_scales[entry] = RowScales(p.values, place, h.kv_head);
  }
}

template <class T, class Shape>
class KvPipeline : BlockPart<T, Shape> {
  using Part = BlockPart<T, Shape>;
  using Part::a, Part::p, Part::memory, Part::item, Part::chunk;
  using Part::kIsFixed, Part::kIsLatent, Part::kKeys, Part::kThreads, Part::kStages, Part::kKeyWidth,
      Part::kChannels;

 public:
  ATTNKIT_DEVICE explicit KvPipeline(const AttentionArguments<T>& arguments) : Part(arguments) {}

  // A tile's place in the arrays that have an entry for each located key.
  static ATTNKIT_DEVICE int entry_of(unsigned tile) { return static_cast<int>(tile % kLocatedTiles) * kKeys; }

  // The item and its rows have to be in shared memory. Copies that the caller has started land with the first
  // keys.
  ATTNKIT_DEVICE void start() const {
    locate_keys(a, 0);
    __syncthreads();
#pragma unroll
    for (unsigned tile = 0; tile < kStages; ++tile) {
      start_keys(tile);
      if (tile + 1 < kStages) start_values(tile);
    }
  }

  // Both of these end with a barrier. Every thread calls one after the other for each tile.
  ATTNKIT_DEVICE Tile<T> wait_for_keys(unsigned tile) const {
    ptx::wait_for_groups<kPendingGroups>();
    // The batch before this one has been dead since the last tile's barriers.
    const bool locates = tile % kBatchTiles == 1;
    if (locates | a.key_layout.is_narrow) {
      if (locates) locate_keys(a, tile + kBatchTiles - 1);
      if (a.key_layout.is_narrow) {
        key_copy(tile).template expand<kExpandedRows>(p.keys, a.key_channels, &a.key_scales[entry_of(tile)]);
      }
    }
    __syncthreads();
    if (values_in_keys()) {
      start_keys(tile + 1);
    } else {
      start_values(tile + kStages - 1);
    }
    return keys_of(tile);
  }

  ATTNKIT_DEVICE Tile<T> wait_for_values(unsigned tile) const {
    if (values_in_keys()) {
      __syncthreads();
      return keys_of(tile).from(0, chunk().first);
    }
    ptx::wait_for_groups<kPendingGroups>();
    if (a.value_layout.is_narrow) {
      value_copy(tile).template expand<kExpandedRows>(p.values, a.value_channels,
                                                      &a.value_scales[entry_of(tile)]);
    }
    __syncthreads();
    start_keys(tile + kStages);
    return values_of(tile);
  }

  // A bit for each of the tile's keys that is there.
  ATTNKIT_DEVICE uint64_t present_keys(unsigned tile) const {
    using Bits =
        std::conditional_t<kKeys == 64, uint64_t, std::conditional_t<kKeys == 32, uint32_t, uint16_t>>;
    return element<Bits>(&memory().present_keys[entry_of(tile) / 16]);
  }

 private:
  static constexpr int kPendingGroups = 2 * kStages - 2;
  // Widening codes is most of the work of a block with few rows, which has the registers for it.
  static constexpr int kExpandedRows = kIsFixed && Part::kRows == kFewRows ? 2 : 1;
  static_assert(kStages < kBatchTiles, "a tile would be copied before it is located");
  static_assert(kStages == 1 || (kIsFixed && !kIsLatent));

  ATTNKIT_DEVICE bool values_in_keys() const { return kIsFixed ? kIsLatent : a.values_in_keys; }

  ATTNKIT_DEVICE Tile<T> keys_of(unsigned tile) const {
    const int step = values_in_keys() ? memory().stage_bytes / 2 : memory().stage_bytes;
    return memory().keys.moved(static_cast<int>(tile % (values_in_keys() ? 2 : kStages)) * step);
  }

  ATTNKIT_DEVICE Tile<T> values_of(unsigned tile) const {
    return memory().values.moved(static_cast<int>(tile % kStages) * memory().stage_bytes);
  }

  ATTNKIT_DEVICE auto key_copy(unsigned tile) const {
    return TileCopy<T, kKeys, kThreads, kKeyWidth>(keys_of(tile), a.key_layout, {0, p.keys.channels});
  }

  ATTNKIT_DEVICE auto value_copy(unsigned tile) const {
    return TileCopy < T, kKeys, kThreads,
           kIsFixed ? kChannels : kAnyWidth > (values_of(tile), a.value_layout, chunk());
  }

  // A tile past the end has no rows, so its copy reads nothing.
  template <class Copy>
  static ATTNKIT_DEVICE void start(const Copy& copy, const LocatedRow* rows) {
    copy.start([&](int k) { return rows[k].source(); });
    ptx::commit_copies();
  }

  ATTNKIT_DEVICE void start_keys(unsigned tile) const {
    start(key_copy(tile), &memory().key_rows[entry_of(tile)]);
  }

  ATTNKIT_DEVICE void start_values(unsigned tile) const {
    start(value_copy(tile), &memory().value_rows[entry_of(tile)]);
  }
};

}  // namespace attnkit::cuda
