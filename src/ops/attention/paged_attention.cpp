#include "ops/attention/paged_attention.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "ops/common/score_rule.h"
#include "ops/kv_cache/cache_check.h"

namespace attnkit {
namespace detail {
namespace {

constexpr std::string_view kName = "paged_attention";

// Spells "name[sequence" or "name[sequence, head", for the caller to close.
std::string open_index(std::string_view name, const AttentionProblem& p, int64_t sequence, int64_t head) {
  return std::string(name) + '[' + std::to_string(sequence) +
         (p.history_per_head ? ", " + std::to_string(head) : "");
}

void check_query_and_caches(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  p.query = checker.exact("query", op.query, kDataTypes, {{"T"}, {"Hq"}, {"D"}});
  p.tokens = op.query.shape[0];
  p.query_heads = op.query.shape[1];
  checker.check_count("query", "tokens", p.tokens, 0, kMaxLength);
  checker.check_count("query", "heads", p.query_heads, 1, kMaxHeads);

  const auto check_one = [&](const CacheNames& names, const Tensor& cache) {
    if (cache.dtype != p.query.dtype && cache.dtype != DType::kInt8) {
      checker.fail(names.cache, " has dtype ", cache.dtype, ", but needs ",
                   p.query.dtype == DType::kInt8 ? "" : "int8 or ", "the query's ", p.query.dtype);
    }
    return check_cache(checker, names, cache, kDataTypes);
  };
  p.keys = check_one(kKeyNames, op.key_cache);
  p.values = check_one(kValueNames, op.value_cache);
  check_same_pages(checker, p.keys, p.values);
  if (p.keys.channels != op.query.shape[2]) {
    checker.fail("key_cache has head size ", p.keys.channels, ", but needs the query's ", op.query.shape[2]);
  }
}

void check_tables(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  p.history_per_head = op.block_tables.shape.rank() == 3;
  if (p.history_per_head) {
    // A cache with one head is a pool of pages that any head may own.
    const Axis heads{"Hkv", p.keys.heads == 1 ? Axis::kAny : p.keys.heads};
    p.block_tables = checker.exact("block_tables", op.block_tables, kIndexTypes, {{"B"}, heads, {"W"}});
    p.kv_heads = op.block_tables.shape[1];
    checker.check_count("block_tables", "heads", p.kv_heads, 1, kMaxHeads);
  } else {
    p.block_tables = checker.exact("block_tables", op.block_tables, kIndexTypes, {{"B"}, {"W"}});
    p.block_tables.strides = {p.block_tables.strides[0], 0, p.block_tables.strides[1]};
    p.kv_heads = p.keys.heads;
  }
  p.sequences = op.block_tables.shape[0];
  checker.check_count("block_tables", "sequences", p.sequences, 0, kMaxLength);
  const Axis sequences{"B", p.sequences};
  p.context_lens =
      p.history_per_head
          ? checker.exact("context_lens", op.context_lens, kIndexTypes, {sequences, {"Hkv", p.kv_heads}})
          : checker.exact("context_lens", op.context_lens, kIndexTypes, {sequences});
  if (p.query_heads % p.kv_heads != 0) {
    checker.fail("query has ", p.query_heads, " heads, but needs a multiple of the ", p.kv_heads,
                 " KV heads (a cache is [P, S, Hkv, D])");
  }
  p.group = p.query_heads / p.kv_heads;
}

void check_query_rows(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  p.query_lens = checker.exact("query_lens", op.query_lens, kIndexTypes, {{"B", p.sequences}});
  if (p.query_lens) {
    checker.check_packing("query_lens", p.query_lens, p.sequences, "query", p.tokens);
  } else if (p.tokens != p.sequences) {
    checker.fail("query has ", p.tokens, " tokens, but without query_lens needs one for each of the ",
                 p.sequences, " sequences");
  }
  p.query_positions = checker.exact("query_positions", op.query_positions, kIndexTypes, {{"T", p.tokens}});
  for (int64_t token = 0; checker.reads_values() && p.query_positions && token < p.tokens; ++token) {
    const int64_t position = p.query_positions.integer(token);
    if (position < -kMaxLength || position > kMaxLength) {
      checker.fail("query_positions[", token, "] is ", position, ", but needs to be within ", kMaxLength,
                   " of 0");
    }
  }
}

void check_score_options(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  p.causal = op.causal;
  p.scale = check_scale(checker, op.scale, p.keys.channels);
  p.window = check_window(checker, op.window);
  p.softcap = check_softcap(checker, op.softcap);
  const Axis heads{"Hq", p.query_heads};
  p.alibi_slopes = checker.exact("alibi_slopes", op.alibi_slopes, kFloatTypes, {heads});
  p.sinks = checker.exact("sinks", op.sinks, kFloatTypes, {heads});
  p.sequence_scale = checker.exact("sequence_scale", op.sequence_scale, kFloatTypes, {{"B", p.sequences}});
  p.slot_bias =
      checker.exact("slot_bias", op.slot_bias, kFloatTypes, {{"P", p.keys.pages}, {"S", p.keys.slots}});
}

void check_integer_query(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  if (p.query.dtype != DType::kInt8) {
    if (!op.query_scale && !op.probability_scale) return;
    checker.fail(op.query_scale ? "query_scale" : "probability_scale",
                 " is given, but needs an int8 query, and query has dtype ", p.query.dtype);
  }
  if (!op.query_scale) checker.fail("query_scale is missing, but the int8 query needs it");
  const Axis heads{"Hq", p.query_heads};
  p.query_scale = checker.broadcast("query_scale", *op.query_scale, kFloatTypes, {{"T", p.tokens}, heads});
  p.query_scale_is_constant = op.query_scale->shape.rank() < 2;
  for (int64_t head = 0; checker.reads_values() && p.query_scale_is_constant && head < p.query_heads;
       ++head) {
    if (const float value = p.query_scale.number(0, head); !std::isfinite(value)) {
      checker.fail("query_scale is ", value, " for head ", head, ", but needs to be finite");
    }
  }
  if (p.keys.scale.per_channel() && p.keys.scale.values.strides[1] != 0) {
    checker.fail("key_scale differs from channel to channel, but an integer product with the int8 query ",
                 "needs one scale a head, [Hkv, 1], or one a token");
  }
  p.probability_scale = checker.exact("probability_scale", op.probability_scale, kFloatTypes, {heads});
  for (int64_t head = 0; checker.reads_values() && p.probability_scale && head < p.query_heads; ++head) {
    const float value = p.probability_scale.number(head);
    if (!std::isnormal(value) || value < 0 || value > 127) {
      checker.fail("probability_scale[", head, "] is ", value, ", but needs to be above 0 and at most 127");
    }
  }
}

void check_scales(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  const Axis kv_heads{"Hkv", p.kv_heads};
  check_quantization(checker, kKeyNames, p.keys, tensor_or_null(op.key_scale), tensor_or_null(op.key_zero),
                     kv_heads);
  // Models calibrated for the all-int8 mode have an output scale for each query head.
  p.value_scale_per_query_head = p.query.dtype == DType::kInt8 && op.value_scale && !op.value_zero &&
                                 op.value_scale->shape.rank() == 2 &&
                                 op.value_scale->shape[0] == p.query_heads;
  check_quantization(checker, kValueNames, p.values, tensor_or_null(op.value_scale),
                     tensor_or_null(op.value_zero),
                     p.value_scale_per_query_head ? Axis{"Hq", p.query_heads} : kv_heads);
  check_integer_query(checker, op, p);
}

void check_lengths(const Checker& checker, AttentionProblem& p, int64_t table_width) {
  p.capacity = std::min(std::min(table_width, kMaxLength) * p.keys.slots, kMaxLength);
  for (int64_t sequence = 0; checker.reads_values() && sequence < p.sequences; ++sequence) {
    for (int64_t head = 0; head < (p.history_per_head ? p.kv_heads : 1); ++head) {
      const int64_t length = p.context_lens.integer(sequence, head);
      if (length < 0 || length > p.capacity) {
        checker.fail(open_index("context_lens", p, sequence, head), "] is ", length,
                     ", but needs to be from 0 to ", p.capacity, ": block_tables has room for ", table_width,
                     " pages of ", p.keys.slots, " slots");
      }
    }
  }
}

void check_mask(Checker& checker, const Tensor& mask, AttentionProblem& p, int64_t longest) {
  p.mask = checker.broadcast("mask", mask, kMaskTypes, {{"T", p.tokens}, {"Hq", p.query_heads}, {"keys"}});
  const int64_t width = mask.shape.rank() == 0 ? 1 : mask.shape[mask.shape.rank() - 1];
  if (width != 1) p.mask_width = width;
  if (p.mask_width < longest) {
    checker.fail("mask covers ", width, " keys, but needs to cover the longest history, of ", longest);
  }
}

}  // namespace

AttentionProblem check_all_but_histories(Checker& checker, const PagedAttention& op) {
  AttentionProblem p;
  p.op = checker.op();
  check_query_and_caches(checker, op, p);
  check_tables(checker, op, p);
  check_query_rows(checker, op, p);
  check_score_options(checker, op, p);
  check_scales(checker, op, p);
  check_lengths(checker, p, op.block_tables.shape[op.block_tables.shape.rank() - 1]);
  return p;
}

void check_block_ids(const Checker& checker, const AttentionProblem& p, const History& history, Range keys) {
  for (int64_t key = keys.begin; key < keys.end;) {
    const auto [page, slot] = p.place_of(history.sequence, history.kv_heads.begin, key);
    if (page < 0 || page >= p.keys.pages) {
      checker.fail(open_index("block_tables", p, history.sequence, history.kv_heads.begin), ", ",
                   key / p.keys.slots, "] is ", page, ", but needs to be one of the cache's ", p.keys.pages,
                   " pages");
    }
    key += p.keys.slots - slot;
  }
}

AttentionProblem check_inputs(Checker& checker, const PagedAttention& op) {
  AttentionProblem p = check_all_but_histories(checker, op);
  int64_t longest = 0;
  if (checker.reads_values()) {
    p.for_each_history([&](const History& history) {
      check_block_ids(checker, p, history, history.keys);
      longest = std::max(longest, history.length);
    });
  }
  if (op.mask) check_mask(checker, *op.mask, p, longest);
  return p;
}

Range AttentionProblem::visible_keys(const History& history, Range rows) const {
  Range keys;
  for (int64_t token = rows.begin; token < rows.end; ++token) {
    keys = keys.hull(visible_keys(history.length, position(history, token)));
  }
  return keys;
}

void check_outputs(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  const Axis tokens{"T", p.tokens};
  const Axis heads{"Hq", p.query_heads};
  const DTypes query_type = {p.query.dtype};
  p.out = checker.exact("out", op.out, p.query.dtype == DType::kInt8 ? kFloatTypes : query_type,
                        {tokens, heads, {"Dv", p.values.channels}});
  if (op.lse) {
    p.lse = checker.exact("lse", *op.lse, {DType::kFloat32}, {tokens, heads});
    checker.check_output(*op.lse);
  }
  checker.check_output(op.out);
}

AttentionProblem make_problem(const PagedAttention& op, Memory memory) {
  Checker checker(kName, memory);
  AttentionProblem p = check_inputs(checker, op);
  check_outputs(checker, op, p);
  return p;
}

}  // namespace detail

void check(const PagedAttention& op) { detail::make_problem(op); }

}  // namespace attnkit
