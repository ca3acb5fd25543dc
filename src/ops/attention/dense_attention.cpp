// Dense attention has batched queries and contiguous keys: its keys and values are caches with a page for
// each sequence.

#include "ops/attention/dense_attention.h"

namespace attnkit::detail {
namespace {

class DenseChecker : public Checker {
 public:
  // Checks the forward call into `problem`.
  DenseChecker(std::string_view name, const Attention& op, AttentionProblem& problem)
      : Checker(name), dtype_(op.query.dtype) {
    AttentionProblem& p = problem;
    p.op = name;
    check_inputs(op, p);
    p.rule = check_score_options(*this, {op.scale, d_.size, op.causal, op.window, op.softcap});
    if (op.mask) {
      const View mask = broadcast("mask", *op.mask, kMaskTypes, {b_, hq_, lq_, lk_});
      p.rule.mask = {mask.swapped(1, 2), mask.strides[3]};
    }
    p.rule.sinks = exact("sinks", op.sinks, kFloatTypes, {hq_});
    p.out = result("out", op.out, {b_, lq_, hq_, dv_});
    if (op.lse) p.lse = statistic("lse", *op.lse);
    if (op.softmax_max) p.softmax_max = statistic("softmax_max", *op.softmax_max);
    if (op.softmax_sum) p.softmax_sum = statistic("softmax_sum", *op.softmax_sum);
  }

  void check_gradients(const AttentionGrad& op, AttentionGradProblem& p) {
    if (!p.softmax_max || !p.softmax_sum) {
      fail(p.softmax_max ? "softmax_sum" : "softmax_max", " is missing, but the gradient needs it");
    }
    p.grad_out = exact("grad_out", op.grad_out, {dtype_}, {b_, lq_, hq_, dv_});
    if (op.grad_lse) p.grad_lse = statistic("grad_lse", *op.grad_lse);
    p.grad_query = result("grad_query", op.grad_query, {b_, lq_, hq_, d_});
    p.grad_key = result("grad_key", op.grad_key, {b_, lk_, hkv_, d_});
    p.grad_value = result("grad_value", op.grad_value, {b_, lk_, hkv_, dv_});
    if (op.grad_sinks) {
      if (!p.rule.sinks) fail("grad_sinks is given, but needs sinks");
      p.grad_sinks = exact("grad_sinks", *op.grad_sinks, kFloatTypes, {hq_});
      check_output(*op.grad_sinks);
    }
    for (const Tensor* gradient : {&op.grad_query, &op.grad_key, &op.grad_value}) check_output(*gradient);
  }

 private:
  void check_inputs(const Attention& op, AttentionProblem& p) {
    p.query = exact("query", op.query, kFloatTypes, {b_, lq_, hq_, d_});
    b_ = axis_of("query", op.query, 0, "B", 0, kMaxLength);
    lq_ = axis_of("query", op.query, 1, "Lq", 0, kMaxLength);
    hq_ = axis_of("query", op.query, 2, "Hq", 1, kMaxHeads);
    d_ = axis_of("query", op.query, 3, "D", 1, kMaxHeadSize);
    const View key = exact("key", op.key, {dtype_}, {b_, lk_, hkv_, d_});
    lk_ = axis_of("key", op.key, 1, "Lk", 0, kMaxLength);
    hkv_ = axis_of("key", op.key, 2, "Hkv", 1, kMaxHeads);
    const View value = exact("value", op.value, {dtype_}, {b_, lk_, hkv_, dv_});
    dv_ = axis_of("value", op.value, 3, "Dv", 1, kMaxHeadSize);
    if (hq_.size % hkv_.size != 0) {
      fail("query has ", hq_.size, " heads, but needs a multiple of the ", hkv_.size,
           " KV heads (the tensors are [B, L, H, D])");
    }
    p.query_heads = hq_.size;
    p.kv_heads = hkv_.size;
    p.group = hq_.size / hkv_.size;
    p.layout = {.kind = QueryLayout::Kind::kBatched, .sequences = b_.size, .tokens = lq_.size};
    p.addressing = {.kind = KeyAddressing::Kind::kContiguous, .page_size = lk_.size, .capacity = lk_.size};
    p.keys = as_cache(key, static_cast<int>(d_.size));
    p.values = as_cache(value, static_cast<int>(dv_.size));
  }

  Cache as_cache(const View& rows, int channels) const {
    const PagedView pages{rows, b_.size, lk_.size, hkv_.size, channels, channels, 0, rows.strides[3]};
    return {pages, {encoding_of(dtype_).value()}, {}, {}};
  }

  // A result has the query's dtype, or fp32.
  View result(std::string_view name, const Tensor& tensor, std::initializer_list<Axis> axes) {
    return exact(name, tensor, {tensor.dtype == DType::kFloat32 ? tensor.dtype : dtype_}, axes);
  }
  View statistic(std::string_view name, const Tensor& tensor) {
    return exact(name, tensor, {DType::kFloat32}, {b_, lq_, hq_});
  }

  DType dtype_;
  Axis b_{"B"}, lq_{"Lq"}, lk_{"Lk"}, hq_{"Hq"}, hkv_{"Hkv"}, d_{"D"}, dv_{"Dv"};
};

}  // namespace

AttentionProblem make_problem(const Attention& op, Memory /*memory*/) {
  AttentionProblem p;
  const DenseChecker checker("attention", op, p);
  checker.check_output(op.out);
  for (const auto* statistic : {&op.lse, &op.softmax_max, &op.softmax_sum}) {
    if (*statistic) checker.check_output(**statistic);
  }
  // A call without queries then takes no time, however large its batch.
  if (p.layout.tokens == 0) p.layout.sequences = 0;
  return p;
}

AttentionGradProblem make_problem(const AttentionGrad& op, Memory /*memory*/) {
  AttentionGradProblem p;
  DenseChecker("attention_grad", op.forward, p).check_gradients(op, p);
  return p;
}

}  // namespace attnkit::detail
