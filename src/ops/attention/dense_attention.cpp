// Dense attention's forward is paged attention with one page for each sequence.

#include "ops/attention/dense_attention.h"

#include <algorithm>

namespace attnkit {
namespace detail {
namespace {

class DenseChecker : public Checker {
 public:
  DenseChecker(std::string_view name, const Attention& op) : Checker(name), dtype_(op.query.dtype) {
    check_inputs(op);
    p.rule = {.scale = check_scale(*this, op.scale, p.channels), .softcap = check_softcap(*this, op.softcap)};
    window = check_window(*this, op.window);
    const int64_t diagonal = p.keys - p.queries;
    p.band = {window > 0 ? diagonal - window + 1 : -p.queries, op.causal ? diagonal + 1 : p.keys};
    if (op.mask) p.mask = broadcast("mask", *op.mask, kMaskTypes, {b_, hq_, lq_, lk_});
    p.sinks = exact("sinks", op.sinks, kFloatTypes, {hq_});
    p.out = result("out", op.out, {b_, lq_, hq_, dv_});
    if (op.lse) lse = statistic("lse", *op.lse);
    if (op.softmax_max) p.softmax_max = statistic("softmax_max", *op.softmax_max);
    if (op.softmax_sum) p.softmax_sum = statistic("softmax_sum", *op.softmax_sum);
  }

  void check_gradients(const AttentionGrad& op) {
    if (!p.softmax_max || !p.softmax_sum) {
      fail(p.softmax_max ? "softmax_sum" : "softmax_max", " is missing, but the gradient needs it");
    }
    p.grad_out = operand("grad_out", op.grad_out, {b_, lq_, hq_, dv_});
    if (op.grad_lse) p.grad_lse = statistic("grad_lse", *op.grad_lse);
    p.grad_query = result("grad_query", op.grad_query, {b_, lq_, hq_, d_});
    p.grad_key = result("grad_key", op.grad_key, {b_, lk_, hkv_, d_});
    p.grad_value = result("grad_value", op.grad_value, {b_, lk_, hkv_, dv_});
    if (op.grad_sinks) {
      if (!p.sinks) fail("grad_sinks is given, but needs sinks");
      p.grad_sinks = exact("grad_sinks", *op.grad_sinks, kFloatTypes, {hq_});
      check_output(*op.grad_sinks);
    }
    for (const Tensor* gradient : {&op.grad_query, &op.grad_key, &op.grad_value}) check_output(*gradient);
  }

  AttentionGradProblem p;
  int64_t window = 0;
  View lse;

 private:
  void check_inputs(const Attention& op) {
    p.query = exact("query", op.query, kFloatTypes, {b_, lq_, hq_, d_}).swapped(1, 2);
    b_ = axis_of("query", op.query, 0, "B", 0, kMaxLength);
    lq_ = axis_of("query", op.query, 1, "Lq", 0, kMaxLength);
    hq_ = axis_of("query", op.query, 2, "Hq", 1, kMaxHeads);
    d_ = axis_of("query", op.query, 3, "D", 1, kMaxHeadSize);
    p.key = operand("key", op.key, {b_, lk_, hkv_, d_});
    lk_ = axis_of("key", op.key, 1, "Lk", 0, kMaxLength);
    hkv_ = axis_of("key", op.key, 2, "Hkv", 1, kMaxHeads);
    p.value = operand("value", op.value, {b_, lk_, hkv_, dv_});
    dv_ = axis_of("value", op.value, 3, "Dv", 1, kMaxHeadSize);
    if (hq_.size % hkv_.size != 0) {
      fail("query has ", hq_.size, " heads, but needs a multiple of the ", hkv_.size,
           " KV heads (the tensors are [B, L, H, D])");
    }
    p.batch = b_.size;
    p.kv_heads = hkv_.size;
    p.group = hq_.size / hkv_.size;
    p.queries = lq_.size;
    p.keys = lk_.size;
    p.channels = static_cast<int>(d_.size);
    p.value_channels = static_cast<int>(dv_.size);
  }

  View operand(std::string_view name, const Tensor& tensor, std::initializer_list<Axis> axes) {
    return exact(name, tensor, {dtype_}, axes).swapped(1, 2);
  }
  View result(std::string_view name, const Tensor& tensor, std::initializer_list<Axis> axes) {
    return exact(name, tensor, {tensor.dtype == DType::kFloat32 ? tensor.dtype : dtype_}, axes).swapped(1, 2);
  }
  View statistic(std::string_view name, const Tensor& tensor) {
    return exact(name, tensor, {DType::kFloat32}, {b_, lq_, hq_}).swapped(1, 2);
  }

  DType dtype_;
  Axis b_{"B"}, lq_{"Lq"}, lk_{"Lk"}, hq_{"Hq"}, hkv_{"Hkv"}, d_{"D"}, dv_{"Dv"};
};

Cache as_pages(const AttentionGradProblem& p, const View& view, int channels) {
  return {{view.swapped(1, 2), p.batch, p.keys, p.kv_heads, channels, channels, 0, view.strides[3]}, {}, {}};
}

}  // namespace

AttentionProblem make_problem(const Attention& op, Memory /*memory*/) {
  const DenseChecker checker("attention", op);
  checker.check_output(op.out);
  for (const auto* statistic : {&op.lse, &op.softmax_max, &op.softmax_sum}) {
    if (*statistic) checker.check_output(**statistic);
  }
  const AttentionGradProblem& dense = checker.p;
  const auto by_token = [](const View& view) { return view.swapped(0, 2).swapped(2, 3); };
  AttentionProblem p;
  p.op = checker.op();
  p.tokens = dense.queries;
  p.sequences = dense.queries > 0 ? dense.batch : 0;
  p.query_heads = dense.kv_heads * dense.group;
  p.kv_heads = dense.kv_heads;
  p.group = dense.group;
  p.query = by_token(dense.query);
  p.keys = as_pages(dense, dense.key, dense.channels);
  p.values = as_pages(dense, dense.value, dense.value_channels);
  p.scale = dense.rule.scale;
  p.causal = op.causal;
  p.window = checker.window;
  p.softcap = dense.rule.softcap;
  p.mask = by_token(dense.mask);
  p.sinks = dense.sinks;
  p.out = by_token(dense.out);
  p.lse = by_token(checker.lse);
  p.softmax_max = by_token(dense.softmax_max);
  p.softmax_sum = by_token(dense.softmax_sum);
  return p;
}

AttentionGradProblem make_problem(const AttentionGrad& op, Memory /*memory*/) {
  DenseChecker checker(AttentionGradProblem::name(), op.forward);
  checker.check_gradients(op);
  return checker.p;
}

// The tiles decide the order of each sum, so they depend on the lengths alone.
std::shared_ptr<GradientSchedule> make_schedule(const AttentionGradProblem& p, const Platform& platform) {
  const auto tiles_of = [](int64_t length) {
    constexpr int64_t kShortest = 256;
    constexpr int64_t kMostTiles = 32;
    const int64_t tiles = std::clamp<int64_t>(length / kShortest, 1, kMostTiles);
    return Tiling{length, round_up(ceil_div(std::max<int64_t>(length, 1), tiles), kTileKeys)};
  };
  auto schedule = std::make_shared<GradientSchedule>(AttentionGradProblem::name(), platform);
  const int64_t heads = p.queries + p.keys > 0 ? p.batch * p.kv_heads : 0;
  schedule->choose_threads(static_cast<double>(heads * p.group) * (3 * p.channels + 2 * p.value_channels) *
                           static_cast<double>((p.queries + 1) * (p.keys + 1)));
  schedule->n = tiles_of(p.queries);
  schedule->keys = tiles_of(p.keys);
  schedule->add_rounds(heads, schedule->keys.count());
  if (p.grad_sinks) schedule->phases.push_back({"sinks", p.kv_heads * p.group});
  return schedule;
}

}  // namespace detail

void check(const Attention& op) { detail::make_problem(op); }
void check(const AttentionGrad& op) { detail::make_problem(op); }

}  // namespace attnkit
