#include "ops/attention/paged_attention.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "ops/kv_cache/cache_check.h"

namespace attnkit::detail {
namespace {

constexpr std::string_view kName = "paged_attention";
constexpr DTypes kQueryTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8};

bool has_int8_query(const PagedAttention& op) { return op.query.dtype == DType::kInt8; }

// The public struct has no member for these. Its contract is that they follow from the query's dtype and the
// shape of `value_scale`.
AscendQuirks quirks_of(const PagedAttention& op) {
  if (!has_int8_query(op)) return {};
  const bool has_row_per_query_head =
      op.value_scale && op.value_scale->shape.rank() == 2 && op.value_scale->shape[0] == op.query.shape[1];
  return {.value_scale_per_query_head = has_row_per_query_head && !op.value_zero,
          .weights_round_through_fp16 = true};
}

// Spells "name[sequence" or "name[sequence, head", for the caller to close.
std::string open_index(std::string_view name, const AttentionProblem& p, int64_t sequence, int64_t head) {
  return std::string(name) + '[' + std::to_string(sequence) +
         (p.addressing.per_head ? ", " + std::to_string(head) : "");
}

void check_query_and_caches(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  p.query = checker.exact("query", op.query, kQueryTypes, {{"T"}, {"Hq"}, {"D"}}).unsqueezed();
  p.layout.tokens = op.query.shape[0];
  p.query_heads = op.query.shape[1];
  checker.check_count("query", "tokens", p.layout.tokens, 0, kMaxLength);
  checker.check_count("query", "heads", p.query_heads, 1, kMaxHeads);

  const auto check_one = [&](const CacheNames& names, const Tensor& cache) {
    if (cache.dtype != p.query.dtype && has_int8_query(op)) {
      checker.fail(names.cache, " has dtype ", cache.dtype, ", but needs the query's ", p.query.dtype);
    }
    if (cache.dtype != p.query.dtype && !holds_codes(cache.dtype) && !narrows(p.query.dtype, cache.dtype)) {
      checker.fail(names.cache, " has dtype ", cache.dtype, ", but needs int8 or the query's ", p.query.dtype,
                   p.query.dtype == DType::kFloat32 ? ", or a 16-bit float type" : "",
                   ", or to hold fp8 or 4-bit codes");
    }
    return check_cache(checker, names, cache);
  };
  p.keys = check_one(kKeyNames, op.key_cache);
  p.values = check_one(kValueNames, op.value_cache);
  check_same_pages(checker, p.keys, p.values);
  if (p.keys.channels != op.query.shape[2]) {
    checker.fail("key_cache has head size ", p.keys.channels, ", but needs the query's ", op.query.shape[2]);
  }
}

void check_tables(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  p.addressing = {.kind = KeyAddressing::Kind::kPaged, .page_size = p.keys.slots};
  p.addressing.per_head = op.block_tables.shape.rank() == 3;
  if (p.addressing.per_head) {
    // A cache with one head is a pool of pages that any head may own.
    const Axis heads{"Hkv", p.keys.heads == 1 ? Axis::kAny : p.keys.heads};
    p.addressing.block_tables =
        checker.exact("block_tables", op.block_tables, kIndexTypes, {{"B"}, heads, {"W"}});
    p.kv_heads = op.block_tables.shape[1];
    checker.check_count("block_tables", "heads", p.kv_heads, 1, kMaxHeads);
  } else {
    p.addressing.block_tables = checker.exact("block_tables", op.block_tables, kIndexTypes, {{"B"}, {"W"}});
    p.addressing.block_tables.strides = {p.addressing.block_tables.strides[0], 0,
                                         p.addressing.block_tables.strides[1]};
    p.kv_heads = p.keys.heads;
  }
  p.layout.sequences = op.block_tables.shape[0];
  checker.check_count("block_tables", "sequences", p.layout.sequences, 0, kMaxLength);
  const Axis sequences{"B", p.layout.sequences};
  p.addressing.context_lens =
      p.addressing.per_head
          ? checker.exact("context_lens", op.context_lens, kIndexTypes, {sequences, {"Hkv", p.kv_heads}})
          : checker.exact("context_lens", op.context_lens, kIndexTypes, {sequences});
  if (p.query_heads % p.kv_heads != 0) {
    checker.fail("query has ", p.query_heads, " heads, but needs a multiple of the ", p.kv_heads,
                 " KV heads (a cache is [P, S, Hkv, D])");
  }
  p.group = p.query_heads / p.kv_heads;
}

void check_query_rows(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  p.layout.lengths = checker.exact("query_lens", op.query_lens, kIndexTypes, {{"B", p.layout.sequences}});
  if (p.layout.lengths) {
    checker.check_packing("query_lens", p.layout.lengths, p.layout.sequences, "query", p.layout.tokens);
  } else if (p.layout.tokens != p.layout.sequences) {
    checker.fail("query has ", p.layout.tokens, " tokens, but without query_lens needs one for each of the ",
                 p.layout.sequences, " sequences");
  }
  p.layout.positions =
      checker.exact("query_positions", op.query_positions, kIndexTypes, {{"T", p.layout.tokens}});
  for (int64_t token = 0; checker.reads_values() && p.layout.positions && token < p.layout.tokens; ++token) {
    const int64_t position = p.layout.positions.integer(token);
    if (position < -kMaxLength || position > kMaxLength) {
      checker.fail("query_positions[", token, "] is ", position, ", but needs to be within ", kMaxLength,
                   " of 0");
    }
  }
}

void check_rule(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  p.rule = check_score_options(checker,
                               {op.scale, p.keys.channels, op.causal, op.window, op.softcap, op.lookahead});
  const Axis heads{"Hq", p.query_heads};
  p.rule.alibi_slopes = check_alibi_slopes(checker, op.alibi_slopes, {"B", p.layout.sequences}, heads);
  p.rule.sinks = checker.exact("sinks", op.sinks, kFloatTypes, {heads});
  p.rule.sequence_scale =
      checker.exact("sequence_scale", op.sequence_scale, kFloatTypes, {{"B", p.layout.sequences}});
  p.rule.slot_bias =
      checker.exact("slot_bias", op.slot_bias, kFloatTypes, {{"P", p.keys.pages}, {"S", p.keys.slots}});
}

void check_int8_query(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  if (!has_int8_query(op)) {
    if (!op.query_scale && !op.probability_scale) return;
    checker.fail(op.query_scale ? "query_scale" : "probability_scale",
                 " is given, but needs an int8 query, and query has dtype ", p.query.dtype);
  }
  if (!op.query_scale) checker.fail("query_scale is missing, but the int8 query needs it");
  const Axis heads{"Hq", p.query_heads};
  p.int8_query.scale =
      checker.broadcast("query_scale", *op.query_scale, kFloatTypes, {{"T", p.layout.tokens}, heads});
  p.int8_query.scale_is_constant = op.query_scale->shape.rank() < 2;
  for (int64_t head = 0; checker.reads_values() && p.int8_query.scale_is_constant && head < p.query_heads;
       ++head) {
    if (const float value = p.int8_query.scale.number(0, head); !std::isfinite(value)) {
      checker.fail("query_scale is ", value, " for head ", head, ", but needs to be finite");
    }
  }
  if (p.keys.format.scale_per_channel() && p.keys.scale.strides[1] != 0) {
    checker.fail("key_scale differs from channel to channel, but an integer product with the int8 query ",
                 "needs one scale a head, [Hkv, 1], or one a token");
  }
  p.int8_query.probability_scale =
      checker.exact("probability_scale", op.probability_scale, kFloatTypes, {heads});
  for (int64_t head = 0; checker.reads_values() && p.int8_query.probability_scale && head < p.query_heads;
       ++head) {
    const float value = p.int8_query.probability_scale.number(head);
    if (!std::isnormal(value) || value < 0 || value > 127) {
      checker.fail("probability_scale[", head, "] is ", value, ", but needs to be above 0 and at most 127");
    }
  }
}

void check_scales(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  const Axis kv_heads{"Hkv", p.kv_heads};
  check_quantization(checker, kKeyNames, p.keys, tensor_or_null(op.key_scale), tensor_or_null(op.key_zero),
                     kv_heads);
  p.quirks = quirks_of(op);
  check_quantization(checker, kValueNames, p.values, tensor_or_null(op.value_scale),
                     tensor_or_null(op.value_zero),
                     p.quirks.value_scale_per_query_head ? Axis{"Hq", p.query_heads} : kv_heads);
  check_int8_query(checker, op, p);
}

void check_lengths(const Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  const int64_t table_width = op.block_tables.shape[op.block_tables.shape.rank() - 1];
  const int64_t room = std::min(std::min(table_width, kMaxLength) * p.keys.slots, kMaxLength);
  p.addressing.capacity = std::min(room, op.max_context_len.value_or(room));
  if (p.addressing.capacity < 0) {
    checker.fail("max_context_len is ", p.addressing.capacity, ", but needs to be at least 0");
  }
  for (int64_t sequence = 0; checker.reads_values() && sequence < p.layout.sequences; ++sequence) {
    for (int64_t head = 0; head < (p.addressing.per_head ? p.kv_heads : 1); ++head) {
      const int64_t length = p.addressing.context_lens.integer(sequence, head);
      if (length < 0 || length > room) {
        checker.fail(open_index("context_lens", p, sequence, head), "] is ", length,
                     ", but needs to be from 0 to ", room, ": block_tables has room for ", table_width,
                     " pages of ", p.keys.slots, " slots");
      }
      if (length > p.addressing.capacity) {
        checker.fail(open_index("context_lens", p, sequence, head), "] is ", length,
                     ", but needs to be at most max_context_len, which is ", p.addressing.capacity);
      }
    }
  }
}

void check_mask(Checker& checker, const Tensor& mask, AttentionProblem& p, int64_t longest) {
  const View rows =
      checker.broadcast("mask", mask, kMaskTypes, {{"T", p.layout.tokens}, {"Hq", p.query_heads}, {"keys"}});
  const int64_t width = mask.shape.rank() == 0 ? 1 : mask.shape[mask.shape.rank() - 1];
  p.rule.mask = {rows.unsqueezed(), rows.strides[2], width != 1 ? width : kMaxLength};
  if (p.rule.mask.width < longest) {
    checker.fail("mask covers ", width, " keys, but needs to cover the longest KV sequence, of ", longest);
  }
}

}  // namespace

AttentionProblem check_all_but_pages(Checker& checker, const PagedAttention& op) {
  AttentionProblem p;
  p.op = checker.op();
  check_query_and_caches(checker, op, p);
  check_tables(checker, op, p);
  check_query_rows(checker, op, p);
  check_rule(checker, op, p);
  check_scales(checker, op, p);
  check_lengths(checker, op, p);
  p.share_prefixes = op.share_prefixes;
  return p;
}

void check_block_ids(const Checker& checker, const AttentionProblem& p, const KvSequence& kv, Range keys) {
  for (int64_t key = keys.begin; key < keys.end;) {
    const auto [page, slot] = p.addressing.place_of(kv.sequence, kv.kv_heads.begin, key);
    if (page < 0 || page >= p.keys.pages) {
      checker.fail(open_index("block_tables", p, kv.sequence, kv.kv_heads.begin), ", ", key / p.keys.slots,
                   "] is ", page, ", but needs to be one of the cache's ", p.keys.pages, " pages");
    }
    key += p.keys.slots - slot;
  }
}

AttentionProblem check_inputs(Checker& checker, const PagedAttention& op) {
  AttentionProblem p = check_all_but_pages(checker, op);
  int64_t longest = 0;
  if (checker.reads_values()) {
    p.for_each_kv_sequence([&](const KvSequence& kv) {
      check_block_ids(checker, p, kv, kv.keys);
      longest = std::max(longest, kv.length);
    });
  }
  if (op.mask) check_mask(checker, *op.mask, p, longest);
  return p;
}

void check_outputs(Checker& checker, const PagedAttention& op, AttentionProblem& p) {
  const Axis tokens{"T", p.layout.tokens};
  const Axis heads{"Hq", p.query_heads};
  const DTypes query_type = {p.query.dtype};
  p.out = checker
              .exact("out", op.out, p.int8_query ? kFloatTypes : query_type,
                     {tokens, heads, {"Dv", p.values.channels}})
              .unsqueezed();
  if (op.lse) {
    p.lse = checker.exact("lse", *op.lse, {DType::kFloat32}, {tokens, heads}).unsqueezed();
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

}  // namespace attnkit::detail
