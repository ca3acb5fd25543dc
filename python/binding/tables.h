#pragma once

// Each operator's table of arguments. The binding reads a call by it, and the package makes PyTorch's schemas
// and the public functions' bodies from it. A row names a member of the operator's struct. The member's type
// gives the argument's kind and says whether it is written, and its initialiser gives the default.

#include "attnkit/attnkit.h"
#include "rows.h"

namespace attnkit::python {

#define ROW(member) (Row{{#member}, op.member})
// A scale or a zero point, for which Python may give a plain number.
#define SCALE(member) (Row{{.name = #member, .takes_number = true}, op.member})
// A CacheTarget. Python has one argument for its two scales and one for its two zero points, and tells them
// apart by their rank.
#define CACHE(part)                                                      \
  (CacheRows{{#part "_cache"},                                           \
             {.name = #part "_scale", .takes_number = true},             \
             {.name = #part "_zero", .takes_number = true},              \
             {.name = #part "_token_scale", .given_as = #part "_scale"}, \
             {.name = #part "_token_zero", .given_as = #part "_zero"},   \
             op.part##_cache})

inline auto table_of(PagedAttention& op) {
  return Table(op, ROW(query), ROW(key_cache), ROW(value_cache), ROW(block_tables), ROW(context_lens),
               ROW(query_lens), ROW(query_positions), ROW(scale), ROW(causal), ROW(window), ROW(softcap),
               ROW(mask), ROW(alibi_slopes), ROW(sinks), ROW(sequence_scale), ROW(slot_bias),
               SCALE(key_scale), SCALE(key_zero), SCALE(value_scale), SCALE(value_zero), SCALE(query_scale),
               SCALE(probability_scale), ROW(out), ROW(lse), ROW(lookahead), ROW(max_context_len),
               ROW(share_prefixes));
}

inline auto table_of(SparseAttention& op) {
  return Table(op, ROW(query), ROW(key_cache), ROW(value_cache), ROW(indices), ROW(block_tables),
               ROW(context_lens), ROW(query_lens), ROW(scale), SCALE(key_scale), SCALE(key_zero),
               SCALE(value_scale), SCALE(value_zero), ROW(out), ROW(lse));
}

inline auto table_of(LightningIndexer& op) {
  return Table(op, ROW(query), ROW(key_cache), ROW(weights), ROW(block_tables), ROW(context_lens),
               ROW(query_lens), ROW(top_k), ROW(causal), SCALE(key_scale), ROW(indices), ROW(scores),
               ROW(max_context_len));
}

inline auto table_of(WriteKvCache& op) {
  return Table(op, ROW(key), ROW(value), CACHE(key), CACHE(value), ROW(slots), ROW(key_residuals),
               ROW(residual_pages));
}

inline auto table_of(RopeQuantKvCache& op) {
  return Table(op, ROW(query), table_of(op.write), ROW(cos), ROW(sin), ROW(interleaved), ROW(query_out),
               ROW(key_out));
}

inline auto table_of(CompressKvCache& op) {
  return Table(op, ROW(key), ROW(value), CACHE(key), CACHE(value), ROW(first_slots), ROW(sequence_lens),
               ROW(windows), ROW(merge_starts), ROW(context_lens));
}

inline auto table_of(Attention& op) {
  return Table(op, ROW(query), ROW(key), ROW(value), ROW(scale), ROW(causal), ROW(window), ROW(softcap),
               ROW(mask), ROW(sinks), ROW(out), ROW(lse), ROW(softmax_max), ROW(softmax_sum),
               ROW(cu_seqlens_q), ROW(cu_seqlens_k), ROW(top_left), ROW(lookahead), ROW(alibi_slopes),
               ROW(dropout), ROW(seed));
}

inline auto table_of(AttentionGrad& op) {
  return Table(op, ReadOnly{table_of(op.forward)}, ROW(grad_out), ROW(grad_lse), ROW(grad_query),
               ROW(grad_key), ROW(grad_value), ROW(grad_sinks), ROW(grad_mask));
}

inline auto table_of(FloydAttention& op) {
  return Table(op, ROW(query), ROW(key1), ROW(value1), ROW(key2), ROW(value2), ROW(mask), ROW(scale),
               ROW(softcap), ROW(excluded_score), ROW(dropout), ROW(seed), ROW(out), ROW(softmax_max),
               ROW(softmax_sum));
}

inline auto table_of(FloydAttentionGrad& op) {
  return Table(op, ReadOnly{table_of(op.forward)}, ROW(grad_out), ROW(grad_query), ROW(grad_key1),
               ROW(grad_value1), ROW(grad_key2), ROW(grad_value2), ROW(grad_mask));
}

inline auto table_of(MergeAttention& op) {
  return Table(op, ROW(out_a), ROW(lse_a), ROW(out_b), ROW(lse_b), ROW(out), ROW(lse));
}

inline auto table_of(RingAttentionUpdate& op) {
  return Table(op, ROW(prev_out), ROW(prev_max), ROW(prev_sum), ROW(cur_out), ROW(cur_max), ROW(cur_sum),
               ROW(layout), ROW(sequence_starts), ROW(out), ROW(softmax_max), ROW(softmax_sum));
}

#undef ROW
#undef SCALE
#undef CACHE

// The name by which Python chooses a layout. It is empty for a number past the last one.
constexpr std::string_view python_name_of(RingLayout layout) {
  switch (layout) {
    case RingLayout::kSbh: return "SBH";
    case RingLayout::kTndTokenMajor: return "TND-token-major";
    case RingLayout::kTndHeadMajor: return "TND-head-major";
  }
  return {};
}

}  // namespace attnkit::python
