// Calls on the CPU that bypass PyTorch's dispatcher, such as a transformers model's decode step. Between a
// layer's matrix products all other code has left the CPU's caches, so each line of Python and each view of a
// tensor takes microseconds. These calls take the model's tensors as they are, and read the cache's only
// once.

#include <nanobind/stl/array.h>

#include <algorithm>

#include "arguments.h"
#include "attnkit/attnkit.h"
#include "module.h"

namespace attnkit::python {
namespace {

// Tensors that have been read, and are kept alive. They must not be resized.
template <size_t Count>
struct Held {
  explicit Held(nb::tuple tensors) : objects(std::move(tensors)) {
    ArgumentReader reader("decode", objects);
    for (MutableTensor& view : views) reader({"a tensor"}, view);
    if (reader.gpu()) throw nb::value_error("decode: the tensors are on a GPU, but need to be on the CPU");
    threads = reader.threads();
  }

  const MutableTensor& operator[](size_t index) const { return views[index]; }

  nb::tuple objects;
  std::array<MutableTensor, Count> views;
  int threads;
};

using StepTables = Held<3>;  // the slots, the block tables and the context lengths

constexpr std::array kHeldArrays{"key_cache",  "value_cache",   "key_scale",     "value_scale",
                                 "value_zero", "key_residuals", "residual_pages"};

// A layer's caches, and any scales that its writes choose. They are kept alive, and must not be resized.
struct LayerPages {
  explicit LayerPages(nb::tuple tensors) : objects(std::move(tensors)) {
    ArgumentReader reader("decode", objects);
    const auto* name = kHeldArrays.begin();
    reader({*name++}, keys.pages);
    reader({*name++}, values.pages);
    for (auto* member :
         {&keys.token_scale, &values.token_scale, &values.token_zero, &key_residuals, &residual_pages}) {
      if (reader.remaining() > 0) reader({*name++}, *member);
    }
    if (reader.gpu()) throw nb::value_error("decode: the tensors are on a GPU, but need to be on the CPU");
  }

  nb::tuple objects;
  CacheTarget keys;
  CacheTarget values;
  std::optional<MutableTensor> key_residuals;
  std::optional<MutableTensor> residual_pages;
};

// The view with only these axes, in this order. Those that are left out have to have size 1.
MutableTensor with_axes(const MutableTensor& tensor, int rank, std::initializer_list<int64_t> axes) {
  MutableTensor view = tensor;
  view.shape = view.strides = axes;
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    if (tensor.shape.rank() != rank ||
        (tensor.shape[axis] != 1 && std::ranges::find(axes, axis) == axes.end())) {
      throw nb::value_error("decode: a tensor has the wrong axes for one token of each sequence");
    }
  }
  for (int index = 0; index < view.shape.rank(); ++index) {
    const auto axis = static_cast<int>(axes.begin()[index]);
    view.shape[index] = tensor.shape[axis];
    view.strides[index] = tensor.strides[axis];
  }
  return view;
}

// These give [B, H, D], from [B, H, 1, D] and from [B, 1, H, D].
MutableTensor of_heads_first(const MutableTensor& tensor) { return with_axes(tensor, 4, {0, 1, 3}); }
MutableTensor of_tokens_first(const MutableTensor& tensor) { return with_axes(tensor, 4, {0, 2, 3}); }

template <class Op>
void run_without_gil(void (*function)(const Op&, const Platform&), const Op& op, int threads) {
  const Platform platform = platform_with(threads);
  const nb::gil_scoped_release released;
  function(op, platform);
}

WriteKvCache write_of(const LayerPages& layer, const StepTables& step, const MutableTensor& keys,
                      const MutableTensor& values) {
  return {.key = of_heads_first(keys),
          .value = of_heads_first(values),
          .key_cache = layer.keys,
          .value_cache = layer.values,
          .slots = step[0],
          .key_residuals = layer.key_residuals,
          .residual_pages = layer.residual_pages};
}

void write(const LayerPages& layer, const StepTables& step, const nb::args& keys_and_values) {
  const Held<2> given(keys_and_values);
  run_without_gil(write_kv_cache, write_of(layer, step, given[0], given[1]), given.threads);
}

// The tensors are the query, the key and the value [B, H, 1, D], the cosines and the sines [B or 1, 1, D],
// and the rotated query and key, which it writes.
void rotate_and_write(const LayerPages& layer, const StepTables& step, const nb::args& tensors) {
  const Held<7> given(tensors);
  const auto of_each_row = [&](const MutableTensor& angles) {
    MutableTensor rows = with_axes(angles, 3, {0, 2});
    if (rows.shape[0] == 1) {
      rows.shape[0] = step[0].shape[0];
      rows.strides[0] = 0;
    }
    return rows;
  };
  const RopeQuantKvCache op{.query = of_heads_first(given[0]),
                            .write = write_of(layer, step, given[1], given[2]),
                            .cos = of_each_row(given[3]),
                            .sin = of_each_row(given[4]),
                            .query_out = of_heads_first(given[5]),
                            .key_out = of_heads_first(given[6])};
  run_without_gil(rope_quant_kvcache, op, given.threads);
}

// The arguments are the query [B, H, 1, D], the output [B, 1, H, Dv], and then paged attention's scale,
// softcap, sinks, window and query positions. The query is the last token, so causality hides nothing.
void attend(const LayerPages& layer, const StepTables& step, const nb::args& arguments) {
  ArgumentReader reader("paged_attention", arguments);
  MutableTensor query;
  PagedAttention op{.key_cache = layer.keys.pages,
                    .value_cache = layer.values.pages,
                    .block_tables = step[1],
                    .context_lens = step[2],
                    .causal = false,
                    .key_scale = layer.keys.token_scale,
                    .value_scale = layer.values.token_scale,
                    .value_zero = layer.values.token_zero};
  reader({"query"}, query);
  reader({"out"}, op.out);
  reader({"scale"}, op.scale);
  reader({"softcap"}, op.softcap);
  reader({"sinks"}, op.sinks);
  reader({"window"}, op.window);
  reader({"query_positions"}, op.query_positions);
  if (reader.gpu()) throw nb::value_error("decode: the query is on a GPU, but needs to be on the CPU");
  op.query = of_heads_first(query);
  op.out = of_tokens_first(op.out);
  run_without_gil(paged_attention, op, reader.threads());
}

// The arguments are the query, the key and the value [B, H, L, D], the output [B, L, H, Dv], and then dense
// attention's mask, scale, causality, window and lookahead.
void attend_densely(const nb::args& arguments) {
  ArgumentReader reader("attention", arguments);
  Attention op;
  for (const auto& [name, operand] :
       {std::pair{"query", &op.query}, {"key", &op.key}, {"value", &op.value}}) {
    MutableTensor heads_first;
    reader({name}, heads_first);
    *operand = with_axes(heads_first, 4, {0, 2, 1, 3});
  }
  reader({"out"}, op.out);
  reader({"mask"}, op.mask);
  reader({"scale"}, op.scale);
  reader({"causal"}, op.causal);
  reader({"window"}, op.window);
  reader({"lookahead"}, op.lookahead);
  if (reader.gpu()) throw nb::value_error("decode: the query is on a GPU, but needs to be on the CPU");
  run_without_gil(attention, op, reader.threads());
}

// Python holds them in capsules. Objects of a bound class would be reported as leaks by a cache that outlives
// the module.
template <class Tensors>
constexpr const char* kCapsuleName =
    std::is_same_v<Tensors, LayerPages> ? "attnkit.LayerPages" : "attnkit.StepTables";

template <class Tensors>
nb::capsule hold(const nb::args& tensors) {
  return {new Tensors(tensors), kCapsuleName<Tensors>,
          [](void* held) noexcept { delete static_cast<Tensors*>(held); }};
}

template <class Tensors>
const Tensors& held_in(const nb::capsule& capsule) {
  const void* held = PyCapsule_GetPointer(capsule.ptr(), kCapsuleName<Tensors>);
  if (held == nullptr) throw nb::python_error();
  return *static_cast<const Tensors*>(held);
}

template <auto Function>
void call_with_held(const nb::capsule& layer, const nb::capsule& step, const nb::args& others) {
  Function(held_in<LayerPages>(layer), held_in<StepTables>(step), others);
}

}  // namespace

void add_direct_calls(nb::module_& m) {
  m.attr("HELD_ARRAYS") = kHeldArrays;
  m.def("hold_pages", hold<LayerPages>);
  m.def("hold_tables", hold<StepTables>);
  m.def("decode_write", call_with_held<write>);
  m.def("decode_rotate_and_write", call_with_held<rotate_and_write>);
  m.def("decode_attend", call_with_held<attend>);
  m.def("attend_heads_first", attend_densely);
}

}  // namespace attnkit::python
