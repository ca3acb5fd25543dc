#pragma once

// What the decode path and the prefill path share while they run one item.

#include "cpu/kernels/attention/decode_loops.h"
#include "cpu/kernels/attention/non_finite_fallback.h"
#include "cpu/kernels/attention/page_folder.h"
#include "cpu/kernels/attention/prefetch_planner.h"
#include "cpu/kernels/attention/tile_reader.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// It has room for the decode path and the prefill path alike, which may read the caches in different ways.
struct AttentionScratch {
  AttentionScratch(const AttentionProblem& p, const AttentionSchedule& schedule, Arena& arena) {
    const int key_channels = padded(p.keys.channels);
    const int value_channels = padded(p.values.channels);
    const Reading decode = reading_for_attention(p, false);
    const Reading prefill = schedule.any_prefill ? reading_for_attention(p, true) : decode;
    with_micro_kernel(prefill.operands, [&]<class Gemm>(Gemm) {
      queries = arena.take<float>(schedule.max_rows * std::max(+key_channels, Gemm::a_words(key_channels)));
      packed_keys = arena.take<float>(schedule.any_prefill ? Gemm::b_words(key_channels, kTileKeys) : 0);
      packed_values = arena.take<float>(schedule.any_prefill ? Gemm::b_words(kTileKeys, value_channels) : 0);
    });
    rows = arena.take<Row>(schedule.max_rows);
    outputs = arena.take<float>(schedule.max_rows * value_channels);
    scores = arena.take<float>(schedule.max_rows * kTileKeys);
    gains = arena.take<float>(schedule.max_rows);
    const auto take_staging = [&](const Cache& cache, const CacheReading& one, const CacheReading& other) {
      return arena.take<std::byte>(
          std::max(KvTileReader::staging_bytes(cache, one), KvTileReader::staging_bytes(cache, other)));
    };
    staged_keys = take_staging(p.keys, decode.keys, prefill.keys);
    staged_values = take_staging(p.values, decode.values, prefill.values);
    const bool loads_nibbles = decode.keys.loads_nibbles() || decode.values.loads_nibbles();
    for_loops = arena.take<float>(loads_nibbles ? kNibbleScratchFloats : 0);
    for_folder = arena.take<float>(
        decode.folds_key_pages ? PageFolder::floats_for(schedule.max_rows, p.keys.channels) : 0);
    running_states = arena.take<float>(
        schedule.any_in_turn ? schedule.max_rows * partial_state_floats(p.values.channels) : 0);
  }

  Row* rows;
  float* queries;
  float* outputs;
  float* scores;
  float* gains;
  float* packed_keys;
  float* packed_values;
  std::byte* staged_keys;
  std::byte* staged_values;
  float* for_loops;
  float* for_folder;
  float* running_states;  // of an item that takes its splits in turn
};

struct ItemState {
  template <class Gemm>
  ItemState(Gemm /*gemm*/, const AttentionProblem& problem, const AttentionItem& item, const Reading& reading,
            const AttentionScratch& scratch)
      : p(problem),
        item(item),
        reading(reading),
        scratch(scratch),
        all{scratch.rows,
            {scratch.queries, Gemm::a_words(padded(problem.keys.channels))},
            {scratch.outputs, padded(problem.values.channels)}},
        head_rows(static_cast<int>(item.rows.size())),
        keys(problem.keys, reading.keys, scratch.staged_keys),
        values(problem.values, reading.values, scratch.staged_values),
        planner(problem, item, reading, Gemm::kTile) {}

  int64_t first_row(int64_t head) const { return (head - item.kv_heads.begin) * head_rows; }

  TileRule rule_for(const KvTile& tile, const Visibility& visible) const {
    return {p.rule, visible, tile.keys(), kTileKeys, terms.slot_bias};
  }

  TileRows key_rows(Range heads, int first_lane, int lanes) {
    return keys.rows(heads, first_lane, lanes, planner.prefetcher());
  }

  TileRows value_rows(Range heads, int first_lane, int lanes) {
    const TileRows rows = values.rows(heads, first_lane, lanes, planner.prefetcher());
    return fallback != nullptr ? fallback->set_aside(rows, lanes) : rows;
  }

  KeyTerms terms;
  const AttentionProblem& p;
  const AttentionItem& item;
  const Reading& reading;
  const AttentionScratch& scratch;
  ItemRows all;
  int head_rows;
  KvTileReader keys;
  KvTileReader values;
  PrefetchPlanner planner;
  NonFiniteFallback* fallback = nullptr;  // set only when the item is run again
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
