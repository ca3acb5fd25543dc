#pragma once

// What the decode path and the prefill path share while they run one item.

#include "cpu/kernels/attention/non_finite_fallback.h"
#include "cpu/kernels/attention/prefetch_planner.h"

namespace attnkit::cpu::ATTNKIT_ISA {

struct AttentionScratch {
  template <class Gemm>
  AttentionScratch(Gemm /*of the prefill path*/, const AttentionProblem& p, const AttentionSchedule& schedule,
                   Arena& arena) {
    const int key_channels = padded(p.keys.channels);
    const int value_channels = padded(p.values.channels);
    rows = arena.take<Row>(schedule.max_rows);
    queries = arena.take<float>(schedule.max_rows * std::max(+key_channels, Gemm::a_words(key_channels)));
    outputs = arena.take<float>(schedule.max_rows * value_channels);
    scores = arena.take<float>(schedule.max_rows * kTileKeys);
    gains = arena.take<float>(schedule.max_rows);
    packed_keys = arena.take<float>(schedule.any_prefill ? Gemm::b_words(key_channels, kTileKeys) : 0);
    packed_values = arena.take<float>(schedule.any_prefill ? Gemm::b_words(kTileKeys, value_channels) : 0);
    staged_keys = arena.take<std::byte>(kTileKeys * p.keys.format.bytes(key_channels));
    staged_values = arena.take<std::byte>(kTileKeys * p.values.format.bytes(value_channels));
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
};

struct ItemState {
  template <class Gemm>
  ItemState(Gemm /*gemm*/, const AttentionProblem& problem, const AttentionItem& item,
            const AttentionScratch& scratch)
      : p(problem),
        item(item),
        scratch(scratch),
        all{scratch.rows,
            {scratch.queries, Gemm::a_words(padded(problem.keys.channels))},
            {scratch.outputs, padded(problem.values.channels)}},
        head_rows(static_cast<int>(item.rows.size())),
        keys(problem.keys, scratch.staged_keys),
        values(problem.values, scratch.staged_values),
        planner(problem, item, Gemm::kTile) {}

  int64_t first_row(int64_t head) const { return (head - item.kv_heads.begin) * head_rows; }

  TileRule rule_for(const KvTile& tile, const Visibility& visible) const {
    return {p.rule, visible, tile.keys(), kTileKeys, terms.slot_bias};
  }

  TileRows value_rows(Range heads, int first_lane, int lanes) {
    const TileRows rows = values.rows(heads, first_lane, lanes);
    return fallback != nullptr ? fallback->set_aside(rows, lanes) : rows;
  }

  KeyTerms terms;
  const AttentionProblem& p;
  const AttentionItem& item;
  const AttentionScratch& scratch;
  ItemRows all;
  int head_rows;
  KvTileReader keys;
  KvTileReader values;
  PrefetchPlanner planner;
  NonFiniteFallback* fallback = nullptr;  // set only when the item is run again
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
