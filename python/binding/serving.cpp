// Each takes its outputs as arguments, in the order of its schema in serving_operators.py.

#include "module.h"
#include "ops/kv_cache/cache_check.h"

namespace attnkit::python {
namespace {

// The arguments that both kinds of attention start with.
template <class Op>
void read_history_and_outputs(Arguments& a, Op& op) {
  op.query = a.input("query");
  op.key_cache = a.input("key_cache");
  op.value_cache = a.input("value_cache");
  op.block_tables = a.input("block_tables");
  op.context_lens = a.input("context_lens");
  op.out = a.output("out");
  op.lse = a.optional_output("lse");
  op.query_lens = a.optional_input("query_lens");
  op.scale = a.optional_number<double>();
}

template <class Op>
void read_scales(Arguments& a, Op& op) {
  op.key_scale = a.optional_input("key_scale");
  op.key_zero = a.optional_input("key_zero");
  op.value_scale = a.optional_input("value_scale");
  op.value_zero = a.optional_input("value_zero");
}

void call_paged_attention(const nb::args& objects) {
  Arguments a("paged_attention", objects);
  PagedAttention op;
  read_history_and_outputs(a, op);
  op.causal = a.flag(true);
  op.window = a.optional_number<int64_t>();
  op.softcap = a.optional_number<double>();
  op.query_positions = a.optional_input("query_positions");
  op.mask = a.optional_input("mask");
  op.alibi_slopes = a.optional_input("alibi_slopes");
  op.sinks = a.optional_input("sinks");
  op.sequence_scale = a.optional_input("sequence_scale");
  op.slot_bias = a.optional_input("slot_bias");
  read_scales(a, op);
  op.query_scale = a.optional_input("query_scale");
  op.probability_scale = a.optional_input("probability_scale");
  launch(paged_attention, op, a);
}

void call_sparse_attention(const nb::args& objects) {
  Arguments a("sparse_attention", objects);
  SparseAttention op;
  read_history_and_outputs(a, op);
  op.indices = a.input("indices");
  read_scales(a, op);
  launch(sparse_attention, op, a);
}

void call_lightning_indexer(const nb::args& objects) {
  Arguments a("lightning_indexer", objects);
  LightningIndexer op;
  op.query = a.input("query");
  op.key_cache = a.input("key_cache");
  op.weights = a.input("weights");
  op.block_tables = a.input("block_tables");
  op.context_lens = a.input("context_lens");
  op.query_lens = a.optional_input("query_lens");
  op.top_k = a.optional_number<int64_t>().value_or(0);
  op.causal = a.flag(true);
  op.key_scale = a.optional_input("key_scale");
  op.indices = a.output("indices");
  op.scores = a.optional_output("scores");
  launch(lightning_indexer, op, a);
}

std::optional<CacheTarget> read_target(Arguments& a, const detail::CacheNames& names) {
  const std::optional<MutableTensor> pages = a.optional_output(names.cache);
  const CacheTarget target{.pages = pages.value_or(MutableTensor{}),
                           .channel_scale = a.optional_input(names.scale),
                           .zero = a.optional_input(names.zero),
                           .token_scale = a.optional_output(names.scale)};
  if (pages) return target;
  if (target.channel_scale || target.zero || target.token_scale) {
    a.checker().fail(target.zero ? names.zero : names.scale, " is given, but needs a ", names.cache);
  }
  return std::nullopt;
}

// The arguments that every writing operator starts with.
template <class Op>
void read_rows_and_caches(Arguments& a, Op& op) {
  op.key = a.input("key");
  op.value = a.optional_input("value");
  const std::optional<CacheTarget> key_cache = read_target(a, detail::kKeyNames);
  if (!key_cache) throw nb::type_error();
  op.key_cache = *key_cache;
  op.value_cache = read_target(a, detail::kValueNames);
}

void call_write_kv_cache(const nb::args& objects) {
  Arguments a("write_kv_cache", objects);
  WriteKvCache op;
  read_rows_and_caches(a, op);
  op.slots = a.input("slots");
  launch(write_kv_cache, op, a);
}

void call_rope_quant_kvcache(const nb::args& objects) {
  Arguments a("rope_quant_kvcache", objects);
  RopeQuantKvCache op;
  op.query = a.input("query");
  read_rows_and_caches(a, op.write);
  op.write.slots = a.input("slots");
  op.cos = a.input("cos");
  op.sin = a.input("sin");
  op.interleaved = a.flag(false);
  op.query_out = a.output("query_out");
  op.key_out = a.output("key_out");
  launch(rope_quant_kvcache, op, a);
}

void call_compress_kv_cache(const nb::args& objects) {
  Arguments a("compress_kv_cache", objects);
  CompressKvCache op;
  read_rows_and_caches(a, op);
  op.first_slots = a.input("first_slots");
  op.sequence_lens = a.input("sequence_lens");
  op.windows = a.input("windows");
  op.merge_starts = a.optional_input("merge_starts");
  op.context_lens = a.output("context_lens");
  launch(compress_kv_cache, op, a);
}

}  // namespace

void add_serving_operators(nb::module_& m) {
  m.def("paged_attention", call_paged_attention);
  m.def("sparse_attention", call_sparse_attention);
  m.def("lightning_indexer", call_lightning_indexer);
  m.def("write_kv_cache", call_write_kv_cache);
  m.def("rope_quant_kvcache", call_rope_quant_kvcache);
  m.def("compress_kv_cache", call_compress_kv_cache);
}

}  // namespace attnkit::python
