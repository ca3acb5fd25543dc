#pragma once

// What an attention block does before and after its sweep over the keys: it finds its item and describes the
// rows, and it writes their results.

#include "cuda/sm80/attention/shapes.h"

namespace attnkit::cuda {
namespace item_steps {

// One warp finds it. An item without rows stands for a split that only another head's KV sequence has, or
// that only the plan's longer lengths had.
ATTNKIT_DEVICE AttentionItem find_item(const AttentionPlan& plan, int list, int chunks, BlockSizes sizes,
                                       int64_t index) {
  const detail::AttentionProblem& p = plan.p;
  const int64_t* starts = plan.unit_starts[list];
  const int rows = sizes.rows();
  AttentionItem item{};
  item.chunk = Chunk::of(p.values.channels, static_cast<int>(peel(index, chunks)), sizes.channels);
  const int64_t kv_head = peel(index, p.kv_heads);
  item.kv = plan.kv_sequence(entry_holding_by_warp(index, starts, p.layout.sequences), kv_head);
  index -= starts[item.kv.sequence];

  const int64_t tokens = item.kv.tokens.size();
  const int64_t tiles = plan.tiles_of(tokens, rows);
  const int64_t together = plan.rows_together(tokens);
  // The last tile goes first: under causality it has the most keys.
  int64_t tile = tiles - 1 - peel(index, tiles);
  const int64_t first = peel(tile, ceil_div(together, rows)) * rows;
  const KvSplits all = plan.splits_of(item.kv);
  item.first_row = tile * together + first;
  item.rows = index < all.splits ? static_cast<int>(smaller(together - first, rows)) : 0;
  item.splits = all.splits;
  item.split = static_cast<int>(index);
  item.split_keys = all.split(item.split);
  return item;
}

template <class T>
ATTNKIT_DEVICE void describe_row(const AttentionArguments<T>& a, const AttentionItem& item, int r) {
  const detail::AttentionProblem& p = a.plan.p;
  const KvSequence& h = item.kv;
  // Spare rows repeat the last, and are never written.
  int64_t token = item.first_row + smaller(r, item.rows - 1);
  const int64_t head = h.kv_head * p.group + peel(token, p.group);
  token += h.tokens.begin;
  const Range keys = a.plan.visible_keys(h, token).intersect(item.split_keys);
  a.memory.rows[r] = {{static_cast<unsigned>(keys.begin), static_cast<unsigned>(keys.end)},
                      static_cast<int>(token),
                      static_cast<int>(head)};
  a.memory.divisors[r] = 0;
  if (a.unit.is_dot) return;
  RowRule rule =
      rule_for_row(p.rule, h.sequence, p.layout.mask_row(token, h.tokens), head, a.plan.position(h, token));
  if (p.int8_query) {
    rule.scale *= number(p.int8_query.scale, token, head);
    static_assert(detail::kScalesArePerChannelTokenOrPage);
    if (p.keys.format.scale_per_channel()) rule.scale *= number(p.keys.scale, h.kv_head);
    a.levels[r] = p.int8_query.probability_scale ? number(p.int8_query.probability_scale, head) : 1;
  }
  a.row_rules[r] = rule;
}

// One warp finds the keys that any of the rows sees, and the tiles that all of them see whole.
template <class T>
ATTNKIT_DEVICE void plan_sweep(const AttentionArguments<T>& a, AttentionItem& item, bool as_fallback) {
  KeySpan any{~0U, 0};
  KeySpan all{0, ~0U};
  for (int r = lane_index(); r < item.rows; r += kWarp) {
    const KeySpan own = a.memory.rows[r].keys;
    if (own.begin < own.end) any = {smaller(any.begin, own.begin), larger(any.end, own.end)};
    all = {larger(all.begin, own.begin), smaller(all.end, own.end)};
  }
  any = {__reduce_min_sync(~0U, any.begin), __reduce_max_sync(~0U, any.end)};
  all = {__reduce_max_sync(~0U, all.begin), __reduce_min_sync(~0U, all.end)};
  if (lane_index() != 0) return;
  const unsigned keys = a.sizes.keys;
  const unsigned first = (all.begin - any.begin + keys - 1) / keys;
  const unsigned end = (all.end - any.begin) / keys;
  // An index of -1 may stand anywhere.
  const bool any_plain =
      a.unit.is_dot && !a.plan.p.addressing.indexed() && all.begin < all.end && first < end;
  item.keys = any;
  item.sweep = {.tiles = any.begin < any.end ? (any.end - any.begin + keys - 1) / keys : 0,
                .first_plain = first,
                .plain_count = any_plain ? end - first : 0,
                .edits_weights = as_fallback || a.plan.p.rule.dropout || a.plan.p.int8_query,
                .is_fallback = as_fallback};
}

template <class T>
ATTNKIT_DEVICE RowResult finish_row(const AttentionArguments<T>& a, const AttentionItem& item, int r) {
  const KvSequence& h = item.kv;
  const AttentionRow row = a.memory.rows[r];
  const SoftmaxState softmax = a.memory.row_states[r];
  const bool is_first_chunk = item.chunk.first == 0;
  RowResult result{nullptr, 1, 1};
  if (item.splits == 1) {
    result = a.plan.finish_row(h.sequence, row.token, row.head, softmax, is_first_chunk);
  } else {
    float* state = a.plan.state_of(h.sequence, row.head, row.token - h.tokens.begin, item.splits, item.split);
    if (is_first_chunk) a.plan.softmax_in(state) = softmax;
    result.data = reinterpret_cast<std::byte*>(state);
  }
  if (a.plan.p.int8_query) result.factor /= a.levels[r];
  return result;
}

ATTNKIT_DEVICE void scale_channels(const detail::Cache& values, int64_t head, int channel,
                                   Floats<kRun>& run) {
  const View& scales = values.scale;
  const Floats<kRun> factors =
      Line{scales.at(head), scales.dtype, scales.strides[1], values.channels}.run(channel).load();
#pragma unroll
  for (int i = 0; i < kRun; ++i) run.at[i] *= factors.at[i];
}

}  // namespace item_steps

// Puts the block's next item in shared memory. Returns false if there is none.
template <class T>
ATTNKIT_DEVICE bool take_item(const AttentionArguments<T>& arguments, bool is_first) {
  const AttentionArguments<T>& a = ptx::read_anew(arguments);
  const AttentionPlan& plan = a.plan;
  AttentionItem& item = a.memory.item[0];
  __syncthreads();
  if (thread_index() < kWarp) {
    const int64_t items = plan.unit_starts[a.list][plan.p.layout.sequences] * plan.p.kv_heads * a.chunks;
    AttentionItem found{};
    int64_t index = is_first ? blockIdx.x : item.next_index;
    for (; index < items && found.rows == 0; index += gridDim.x)
      found = item_steps::find_item(plan, a.list, a.chunks, a.sizes, index);
    found.next_index = index;
    __syncwarp();
    if (lane_index() == 0) item = found;
  }
  __syncthreads();
  return item.rows > 0;
}

// Puts in shared memory what the sweep needs to know of the item's rows.
template <class T>
ATTNKIT_DEVICE void describe_rows(const AttentionArguments<T>& arguments, bool as_fallback) {
  const AttentionArguments<T>& a = ptx::read_anew(arguments);
  const detail::AttentionProblem& p = a.plan.p;
  AttentionItem& item = a.memory.item[0];
  for (int r = thread_index(); r < a.sizes.rows(); r += block_threads()) item_steps::describe_row(a, item, r);
  a.key_channels.fill(p.keys, item.kv.kv_head, {0, p.keys.channels}, a.scales_keys);
  a.value_channels.fill(p.values, item.kv.kv_head, item.chunk, false);
  __syncthreads();
  if (thread_index() < kWarp) item_steps::plan_sweep(a, item, as_fallback);
  __syncthreads();
}

// Writes the rows' results, or their states, from the weighted sums and softmax states in shared memory.
template <class T>
ATTNKIT_DEVICE void write_rows(const AttentionArguments<T>& arguments) {
  const AttentionArguments<T>& a = ptx::read_anew(arguments);
  const detail::AttentionProblem& p = a.plan.p;
  const AttentionItem item = a.memory.item[0];
  __syncthreads();
  if (const int r = thread_index(); r < item.rows)
    a.memory.row_results[r] = item_steps::finish_row(a, item, r);
  __syncthreads();
  Line out = item.splits == 1 ? a.plan.output_line({})
                              : Line{nullptr, DType::kFloat32, sizeof(float), a.plan.output_floats()};
  const Tile<float> results = a.memory.results;
  const RowResult* row_results = a.memory.row_results.data();
  const bool scales_result = a.scales_result;
#pragma unroll 1
  for (int r = thread_index() / kRowThreads; r < item.rows; r += block_threads() / kRowThreads) {
    const RowResult result = row_results[r];
    out.data = result.data;
#pragma unroll 1
    for (int c = thread_index() % kRowThreads * kRun; c < item.chunk.width; c += kRowThreads * kRun) {
      Floats<kRun> run = Floats<kRun>::load<float>(results.at(r, c));
      result.normalize<T>(run);
      if (scales_result) {
        const int64_t head = p.quirks.value_scale_per_query_head ? a.memory.rows[r].head : item.kv.kv_head;
        item_steps::scale_channels(p.values, head, item.chunk.first + c, run);
      }
      out.run(item.chunk.first + c).store(run);
    }
  }
}

}  // namespace attnkit::cuda
