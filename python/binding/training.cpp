// Each takes its outputs as arguments, in the order of its schema in training_operators.py.

#include "module.h"

namespace attnkit::python {
namespace {

enum class Pass : uint8_t { kForward, kBackward };

// A backward pass only reads them.
template <class Op>
void read_results(Arguments& a, Op& op, Pass pass) {
  const bool written = pass == Pass::kForward;
  op.out = a.output("out", written);
  op.softmax_max = a.optional_output("softmax_max", written);
  op.softmax_sum = a.optional_output("softmax_sum", written);
}

FloydAttention read_floyd(Arguments& a, Pass pass) {
  FloydAttention op;
  op.query = a.input("query");
  op.key1 = a.input("key1");
  op.value1 = a.input("value1");
  op.key2 = a.input("key2");
  op.value2 = a.input("value2");
  op.mask = a.optional_input("mask");
  op.scale = a.optional_number<double>();
  op.softcap = a.optional_number<double>();
  op.excluded_score = a.optional_number<double>();
  op.dropout = a.optional_number<double>().value_or(0);
  op.seed = a.optional_input("seed");
  read_results(a, op, pass);
  return op;
}

void call_floyd_attention(const nb::args& objects) {
  Arguments a("floyd_attention", objects);
  launch(floyd_attention, read_floyd(a, Pass::kForward), a);
}

void call_floyd_attention_grad(const nb::args& objects) {
  Arguments a("floyd_attention_grad", objects);
  FloydAttentionGrad op{read_floyd(a, Pass::kBackward)};
  op.grad_out = a.input("grad_out");
  op.grad_query = a.output("grad_query");
  op.grad_key1 = a.output("grad_key1");
  op.grad_value1 = a.output("grad_value1");
  op.grad_key2 = a.output("grad_key2");
  op.grad_value2 = a.output("grad_value2");
  launch(floyd_attention_grad, op, a);
}

Attention read_attention(Arguments& a, Pass pass) {
  Attention op;
  op.query = a.input("query");
  op.key = a.input("key");
  op.value = a.input("value");
  op.sinks = a.optional_input("sinks");
  op.mask = a.optional_input("mask");
  op.causal = a.flag(false);
  op.scale = a.optional_number<double>();
  op.window = a.optional_number<int64_t>();
  op.softcap = a.optional_number<double>();
  read_results(a, op, pass);
  return op;
}

void call_attention(const nb::args& objects) {
  Arguments a("attention", objects);
  Attention op = read_attention(a, Pass::kForward);
  op.lse = a.optional_output("lse");
  launch(attention, op, a);
}

void call_attention_grad(const nb::args& objects) {
  Arguments a("attention_grad", objects);
  AttentionGrad op{read_attention(a, Pass::kBackward)};
  op.grad_out = a.input("grad_out");
  op.grad_lse = a.optional_input("grad_lse");
  op.grad_query = a.output("grad_query");
  op.grad_key = a.output("grad_key");
  op.grad_value = a.output("grad_value");
  op.grad_sinks = a.optional_output("grad_sinks");
  launch(attention_grad, op, a);
}

void call_merge_attention(const nb::args& objects) {
  Arguments a("merge_attention", objects);
  MergeAttention op;
  op.out_a = a.input("out_a");
  op.lse_a = a.input("lse_a");
  op.out_b = a.input("out_b");
  op.lse_b = a.input("lse_b");
  op.out = a.output("out");
  op.lse = a.output("lse");
  launch(merge_attention, op, a);
}

void call_ring_attention_update(const nb::args& objects) {
  Arguments a("ring_attention_update", objects);
  RingAttentionUpdate op;
  op.prev_out = a.input("prev_out");
  op.prev_max = a.input("prev_max");
  op.prev_sum = a.input("prev_sum");
  op.cur_out = a.input("cur_out");
  op.cur_max = a.input("cur_max");
  op.cur_sum = a.input("cur_sum");
  const bool packed = a.flag(false);
  op.sequence_starts = a.optional_input("sequence_starts");
  if (packed) op.layout = op.sequence_starts ? RingLayout::kTndHeadMajor : RingLayout::kTndTokenMajor;
  op.out = a.output("out");
  op.softmax_max = a.output("softmax_max");
  op.softmax_sum = a.output("softmax_sum");
  launch(ring_attention_update, op, a);
}

}  // namespace

void add_training_operators(nb::module_& m) {
  m.def("floyd_attention", call_floyd_attention);
  m.def("floyd_attention_grad", call_floyd_attention_grad);
  m.def("attention", call_attention);
  m.def("attention_grad", call_attention_grad);
  m.def("merge_attention", call_merge_attention);
  m.def("ring_attention_update", call_ring_attention_update);
}

}  // namespace attnkit::python
