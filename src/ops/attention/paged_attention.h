#pragma once

#include <string_view>

#include "attnkit/paged_attention.h"
#include "attnkit/sparse_attention.h"
#include "core/arithmetic.h"
#include "ops/common/checker.h"
#include "ops/common/views.h"

namespace attnkit::detail {

// One list of keys and the queries that attend to it: a sequence, one head of a sequence, or in sparse
// attention one head of one token, whose keys are the entries of its indices.
struct History {
  int64_t sequence = 0;
  Range tokens;  // rows of the query
  int64_t sequence_tokens = 0;
  Range kv_heads;
  int64_t length = 0;
  Range keys;  // holds every key that causality and the window leave visible to any token
};

// A checked call.
struct AttentionProblem {
  std::string_view name() const { return op; }

  std::string_view op;
  int64_t tokens = 0;
  int64_t sequences = 0;
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t group = 0;  // query heads to a KV head
  bool history_per_head = false;

  // Dense attention has no tables: a sequence is one page, and each has `tokens` queries. Its tokens count
  // from 0, and the sequence is the fourth axis of each view that has tokens.
  constexpr bool dense() const { return !block_tables; }

  View query;  // [token, head, channel]
  Cache keys;
  Cache values;
  bool value_scale_per_query_head = false;
  View block_tables;     // [sequence, KV head, entry]
  View context_lens;     // [sequence, KV head]
  int64_t capacity = 0;  // the longest history that the tables have room for
  View query_lens;
  View query_positions;
  View indices;  // [token, KV head, entry], for sparse attention
  int64_t index_count = 0;

  float scale = 1;
  bool causal = true;
  int64_t window = 0;               // 0 for none
  float softcap = 0;                // 0 for none
  View mask;                        // [token, head, key]
  int64_t mask_width = kMaxLength;  // the longest history that it covers
  View alibi_slopes;
  View sinks;
  View sequence_scale;
  View slot_bias;
  View query_scale;
  // A token's own scale is data, and like the rest of the token may be anything. Others have to be finite.
  bool query_scale_is_constant = false;
  View probability_scale;

  View out;
  View lse;
  View softmax_max;
  View softmax_sum;

  ATTNKIT_HOST_DEVICE PagedView::Place place_of(int64_t sequence, int64_t head, int64_t position) const {
    if (dense()) return {sequence, position};
    const uint32_t entry = static_cast<uint32_t>(position) / static_cast<uint32_t>(keys.slots);
    return {block_tables.integer(sequence, head, entry), position - entry * keys.slots};
  }

  int64_t position(const History& history, int64_t token) const {
    return query_positions ? query_positions.integer(token) : history.length - (history.tokens.end - token);
  }

  constexpr Range visible_keys(int64_t length, int64_t position) const {
    const Range allowed{window > 0 ? position - window + 1 : 0, causal ? position + 1 : length};
    return allowed.intersect({0, length});
  }

  // Holds the visible keys of all these tokens.
  Range visible_keys(const History& history, Range tokens) const;

  // Visits the histories that have queries, in order.
  template <class Visit>
  void for_each_history(Visit visit) const {
    const int64_t heads_each = history_per_head || indices ? 1 : kv_heads;
    Range rows;
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      rows = dense() ? Range{0, tokens}
                     : Range{rows.end, rows.end + (query_lens ? query_lens.integer(sequence) : 1)};
      for (int64_t head = 0; head < kv_heads && !rows.empty(); head += heads_each) {
        const Range heads{head, head + heads_each};
        if (indices) {
          for (int64_t token = rows.begin; token < rows.end; ++token) {
            visit(History{sequence, {token, token + 1}, rows.size(), heads, index_count, {0, index_count}});
          }
        } else {
          const int64_t length = dense() ? keys.slots : context_lens.integer(sequence, head);
          History history{sequence, rows, rows.size(), heads, length, {}};
          history.keys = visible_keys(history, rows);
          visit(history);
        }
      }
    }
  }

  // Visits every number that a schedule may depend on.
  template <class Visit>
  void for_each_plan_key(Memory memory, Visit visit) const {
    for (const DType dtype : {query.dtype, keys.rows.dtype, values.rows.dtype}) {
      visit(static_cast<int64_t>(dtype));
    }
    for (const int64_t size : {query_heads, kv_heads, int64_t{keys.channels}, int64_t{values.channels}}) {
      visit(size);
    }
    // A block of rows keeps its own range of keys, which the history's range does not determine.
    visit(causal ? 1 : 0);
    visit(window);
    visit(query_positions ? tokens : -1);
    if (memory == Memory::kDevice) {
      for (const int64_t size : {sequences, tokens, capacity, index_count, int64_t{query_lens.given}})
        visit(size);
      return;
    }
    for (int64_t token = 0; query_positions && token < tokens; ++token) visit(query_positions.integer(token));
    for_each_history([&](const History& h) {
      for (const int64_t fact :
           {h.sequence, h.tokens.end, h.kv_heads.end, h.length, h.keys.begin, h.keys.end}) {
        visit(fact);
      }
    });
  }
};

AttentionProblem make_problem(const PagedAttention& op, Memory memory = Memory::kHost);
AttentionProblem make_problem(const SparseAttention& op, Memory memory = Memory::kHost);

// The steps of the first, for the operators that walk a history as it does.
AttentionProblem check_all_but_histories(Checker& checker, const PagedAttention& op);
AttentionProblem check_inputs(Checker& checker, const PagedAttention& op);
// Only the pages of these keys: the rest of a table may hold anything.
void check_block_ids(const Checker& checker, const AttentionProblem& problem, const History& history,
                     Range keys);
void check_outputs(Checker& checker, const PagedAttention& op, AttentionProblem& problem);

}  // namespace attnkit::detail
