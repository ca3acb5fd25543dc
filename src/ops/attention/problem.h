#pragma once

#include <string_view>

#include "ops/attention/addressing.h"
#include "ops/common/score_rule.h"

namespace attnkit::detail {

// One list of keys, and the queries that attend to it. That is a sequence, or one head of it if the heads
// have tables of their own. With indexed keys it is one head of one token, and its keys are the entries of
// the indices.
struct KvSequence {
  int64_t sequence = 0;
  Range tokens;                 // of the query
  int64_t sequence_tokens = 0;  // how many the whole sequence has
  Range kv_heads;
  int64_t length = 0;
  Range keys;  // holds every key that the rule's band leaves visible to any of the tokens
};

// With an int8 query both GEMMs run on integers, so the softmax weights are quantised too.
struct Int8Query {
  View scale;  // [token, head]
  // A scale that all the tokens share has to be finite. A token's own scale is data, and may be anything.
  bool scale_is_constant = false;
  View probability_scale;  // [head]; without it each tile of weights chooses its own

  constexpr explicit operator bool() const { return scale.given; }
};

// Where a call follows Ascend's kernels rather than the plain formula.
struct AscendQuirks {
  // The values' per-channel scale has a row for each query head, as models that are calibrated for int8
  // queries have.
  bool value_scale_per_query_head = false;
  // An int8 query's weights are rounded to fp16 before they are rounded to whole numbers.
  bool weights_round_through_fp16 = false;
};

template <class Visit, class... Numbers>
void visit_each(Visit& visit, Numbers... numbers) {
  (visit(static_cast<int64_t>(numbers)), ...);
}

// Paged, sparse or dense attention. They differ only in `layout` and `addressing`.
struct AttentionProblem {
  std::string_view name() const { return op; }

  std::string_view op;
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t group = 0;  // query heads to a KV head

  QueryLayout layout;
  KeyAddressing addressing;
  ScoreRule rule;  // its mask's rows are [sequence, layout.mask_row(token), head]
  Int8Query int8_query;
  AscendQuirks quirks;
  bool share_prefixes = false;  // whether KV sequences may read the pages that they start with together

  View query;  // [sequence, token, head, channel], as is `out`
  Cache keys;
  Cache values;
  View out;
  View lse;  // [sequence, token, head], as are the other two statistics
  View softmax_max;
  View softmax_sum;

  int64_t position(const KvSequence& kv, int64_t token) const {
    return layout.position(token, kv.tokens, kv.length);
  }

  // The number by which dropout knows a row.
  constexpr int64_t row_number(int64_t sequence, int64_t token, int64_t head) const {
    return layout.token_number(sequence, token) * query_heads + head;
  }

  // Whether the mask has a row for each token, which all the heads share.
  constexpr bool heads_share_mask_rows() const {
    return rule.mask.rows.strides[1] != 0 && rule.mask.rows.strides[2] == 0;
  }

  // A problem can describe more than the operators offer. A back end refuses what its kernels would ignore.
  void refuse_if(bool is_asked_for, std::string_view feature) const {
    if (is_asked_for)
      Checker(op).fail("the call has ", feature, ", but needs a kernel that this device lacks");
  }

  // The smallest range that holds the keys that are visible to any of these tokens.
  Range visible_keys(const KvSequence& kv, Range tokens) const;

  // Visits the KV sequences that have queries, in order. It reads the lengths, so they have to be on the
  // host.
  template <class Visit>
  void for_each_kv_sequence(Visit visit) const {
    const int64_t heads_each = addressing.per_head || addressing.indexed() ? 1 : kv_heads;
    Range tokens;
    for (int64_t sequence = 0; sequence < layout.sequences; ++sequence) {
      tokens = layout.tokens_after(tokens, sequence);
      for (int64_t head = 0; head < kv_heads && !tokens.empty(); head += heads_each) {
        const Range heads{head, head + heads_each};
        if (addressing.indexed()) {
          const int64_t count = addressing.index_count;
          for (int64_t token = tokens.begin; token < tokens.end; ++token) {
            visit(KvSequence{sequence, {token, token + 1}, tokens.size(), heads, count, {0, count}});
          }
        } else {
          KvSequence kv{sequence, tokens, tokens.size(), heads, addressing.length(sequence, head), {}};
          kv.keys = visible_keys(kv, tokens);
          visit(kv);
        }
      }
    }
  }

  template <class Visit>
  void for_each_plan_key(Memory memory, Visit visit) const {
    visit_each(visit, query.dtype, keys.format.encoding, values.format.encoding);
    visit_each(visit, query_heads, kv_heads, keys.channels, values.channels, share_prefixes);
    visit_each(visit, keys.format.scale_per_page(), values.format.scale_per_page());
    // How scales for each page are applied, and which keys lie in shared pages, depend on the pages' size.
    visit(keys.format.scale_per_page() || share_prefixes ? keys.slots : 0);
    // A block of rows keeps its own range of keys, which the KV sequence's range does not determine.
    visit_each(visit, rule.band.begin, rule.band.end, layout.positions ? layout.tokens : -1);
    visit_each(visit, layout.top_left, rule.dropout.threshold != 0);
    if (memory == Memory::kDevice) {
      return visit_each(visit, layout.sequences, layout.tokens, layout.lengths.given, layout.starts.given,
                        addressing.most_keys());
    }
    for (int64_t token = 0; layout.positions && token < layout.tokens; ++token)
      visit(layout.positions.integer(token));
    for_each_kv_sequence([&](const KvSequence& kv) {
      visit_each(visit, kv.sequence, kv.tokens.end, kv.kv_heads.end, kv.length, kv.keys.begin, kv.keys.end);
    });
  }
};

// The forward call, whose results are inputs here, and its gradients. Each has the axes of what it is the
// gradient of.
struct AttentionGradProblem : AttentionProblem {
  View grad_out, grad_lse;
  View grad_query, grad_key, grad_value, grad_sinks;
  MaskGradient grad_mask;

  template <class Visit>
  void for_each_plan_key(Memory memory, Visit visit) const {
    visit_each(visit, query.dtype, grad_sinks.given, layout.sequences, layout.tokens, addressing.capacity);
    visit_each(visit, kv_heads, group, keys.channels, values.channels, layout.packed());
    visit_each(visit, rule.dropout.threshold != 0);
    for (const int64_t size : grad_mask.sizes) visit(size);
    if (memory == Memory::kDevice || !layout.packed()) return;
    for (int64_t sequence = 0; sequence < layout.sequences; ++sequence) {
      visit_each(visit, layout.starts.integer(sequence), addressing.starts.integer(sequence));
    }
  }
};

}  // namespace attnkit::detail
