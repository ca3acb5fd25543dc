// attnkit._core. Each operator takes its outputs as arguments, in the order of its schema in _operators.py.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <omp.h>

#include <algorithm>
#include <iterator>

#include "arguments.h"
#include "attnkit/attnkit.h"
#include "cpu/executor.h"
#include "cpu/machine_limits.h"
#include "ops/cache_check.h"

namespace attnkit::python {
namespace {

std::optional<Isa> forced_isa;  // guarded by the GIL

Platform platform_with(int threads) {
  Platform platform = Platform::host(threads);
  platform.isa = forced_isa.value_or(platform.isa);
  return platform;
}

template <class Op>
void launch(void (*function)(const Op&, const Platform&), const Op& op, const Arguments& arguments) {
  const Platform platform = platform_with(arguments.threads());
  const nb::gil_scoped_release released;
  function(op, platform);
}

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

std::vector<std::string_view> supported_isa_names() {
  std::vector<std::string_view> names;
  std::ranges::transform(supported_isas(), std::back_inserter(names), [](Isa isa) { return name_of(isa); });
  return names;
}

void force_isa(std::optional<std::string_view> name) {
  forced_isa.reset();
  for (const Isa isa : supported_isas()) {
    if (name == name_of(isa)) forced_isa = isa;
  }
  if (name && !forced_isa) throw nb::value_error("this CPU does not have that instruction set");
}

double bytes_per_second(const nb::args& objects) {
  Arguments a("bytes_per_second", objects);
  const Tensor bytes = a.input("bytes");
  return cpu::measure_bytes_per_second(
      {static_cast<const std::byte*>(bytes.data), static_cast<size_t>(bytes.shape[0])},
      platform_with(a.threads()));
}

double operations_per_second(const nb::args& objects) {
  Arguments a("operations_per_second", objects);
  return cpu::measure_operations_per_second(a.input("operand").dtype, platform_with(a.threads()));
}

}  // namespace

NB_MODULE(_core, m) {
  m.def("paged_attention", call_paged_attention);
  m.def("sparse_attention", call_sparse_attention);
  m.def("lightning_indexer", call_lightning_indexer);
  m.def("write_kv_cache", call_write_kv_cache);
  m.def("rope_quant_kvcache", call_rope_quant_kvcache);
  m.def("compress_kv_cache", call_compress_kv_cache);

  m.def("version", version);
  m.def("isa", [] { return name_of(platform_with(1).isa); });
  m.def("supported_isas", supported_isa_names);
  m.def("force_isa", force_isa, nb::arg("name").none());
  m.def("threads", [](int requested) { return cpu::usable_threads(platform_with(requested).threads); });
  m.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });
  m.def("bytes_per_second", bytes_per_second);
  m.def("operations_per_second", operations_per_second);
}

}  // namespace attnkit::python
