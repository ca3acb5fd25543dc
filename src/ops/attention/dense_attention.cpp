// Dense attention's keys and values are caches with a page for each sequence, or if the sequences are packed,
// with one page for all.

#include "ops/attention/dense_attention.h"

#include <algorithm>

namespace attnkit::detail {
namespace {

class DenseChecker : public Checker {
 public:
  // Checks the forward call into `problem`.
  DenseChecker(std::string_view name, Memory memory, const Attention& op, AttentionProblem& problem)
      : Checker(name, memory), dtype_(op.query.dtype), packed_(op.cu_seqlens_q || op.cu_seqlens_k) {
    AttentionProblem& p = problem;
    p.op = name;
    check_inputs(op, p);
    p.rule = check_score_options(*this, {op.scale, d_.size, op.causal, op.window, op.softcap, op.lookahead});
    if (op.mask) p.rule.mask = check_mask(*op.mask);
    p.rule.alibi_slopes = check_alibi_slopes(*this, op.alibi_slopes, b_, hq_);
    p.rule.sinks = exact("sinks", op.sinks, kFloatTypes, {hq_});
    p.rule.dropout = check_dropout(*this, op.dropout, op.seed);
    p.out = result("out", op.out, lq_, hq_, dv_);
    if (op.lse) p.lse = statistic("lse", *op.lse);
    if (op.softmax_max) p.softmax_max = statistic("softmax_max", *op.softmax_max);
    if (op.softmax_sum) p.softmax_sum = statistic("softmax_sum", *op.softmax_sum);
  }

  void check_gradients(const AttentionGrad& op, AttentionGradProblem& p) {
    if (!p.softmax_max || !p.softmax_sum) {
      fail(p.softmax_max ? "softmax_sum" : "softmax_max", " is missing, but the gradient needs it");
    }
    p.grad_out = by_token("grad_out", op.grad_out, {dtype_}, lq_, hq_, dv_);
    if (op.grad_lse) p.grad_lse = statistic("grad_lse", *op.grad_lse);
    p.grad_query = result("grad_query", op.grad_query, lq_, hq_, d_);
    p.grad_key = result("grad_key", op.grad_key, lk_, hkv_, d_);
    p.grad_value = result("grad_value", op.grad_value, lk_, hkv_, dv_);
    if (op.grad_sinks) {
      if (!p.rule.sinks) fail("grad_sinks is given, but needs sinks");
      p.grad_sinks = exact("grad_sinks", *op.grad_sinks, kFloatTypes, {hq_});
    }
    if (op.grad_mask) p.grad_mask = check_mask_gradient(*this, *op.grad_mask, op.forward.mask, {0, 1, 2, 4});
    for (const auto* gradient : {&op.grad_sinks, &op.grad_mask}) {
      if (*gradient) check_output(**gradient);
    }
    for (const Tensor* gradient : {&op.grad_query, &op.grad_key, &op.grad_value}) check_output(*gradient);
  }

 private:
  void check_inputs(const Attention& op, AttentionProblem& p) {
    const int token_axis = packed_ ? 0 : 1;
    if (packed_) {
      lq_ = {"Tq"};
      lk_ = {"Tk"};
    }
    p.query = by_token("query", op.query, kFloatTypes, lq_, hq_, d_);
    if (!packed_) b_ = axis_of("query", op.query, 0, "B", 0, kMaxLength);
    lq_ = axis_of("query", op.query, token_axis, lq_.name, 0, kMaxLength);
    hq_ = axis_of("query", op.query, token_axis + 1, "Hq", 1, kMaxHeads);
    d_ = axis_of("query", op.query, token_axis + 2, "D", 1, kMaxHeadSize);
    const View key = by_token("key", op.key, {dtype_}, lk_, hkv_, d_);
    lk_ = axis_of("key", op.key, token_axis, lk_.name, 0, kMaxLength);
    hkv_ = axis_of("key", op.key, token_axis + 1, "Hkv", 1, kMaxHeads);
    const View value = by_token("value", op.value, {dtype_}, lk_, hkv_, dv_);
    dv_ = axis_of("value", op.value, token_axis + 2, "Dv", 1, kMaxHeadSize);
    if (hq_.size % hkv_.size != 0) {
      fail("query has ", hq_.size, " heads, but needs a multiple of the ", hkv_.size,
           " KV heads (the tensors are ", packed_ ? "[T, H, D])" : "[B, L, H, D])");
    }
    p.query_heads = hq_.size;
    p.kv_heads = hkv_.size;
    p.group = hq_.size / hkv_.size;
    p.layout = {.kind = QueryLayout::Kind::kBatched, .tokens = lq_.size, .top_left = op.top_left};
    p.addressing = {.kind = KeyAddressing::Kind::kContiguous, .page_size = lk_.size, .capacity = lk_.size};
    if (packed_) check_packed(op, p);
    p.layout.sequences = b_.size;
    p.keys = as_cache(key, static_cast<int>(d_.size));
    p.values = as_cache(value, static_cast<int>(dv_.size));
  }

  void check_packed(const Attention& op, AttentionProblem& p) {
    if (!op.cu_seqlens_q) fail("cu_seqlens_q is missing, but cu_seqlens_k needs it");
    if (!op.cu_seqlens_k) fail("cu_seqlens_k is missing, but cu_seqlens_q needs it");
    p.layout.kind = QueryLayout::Kind::kPacked;
    p.layout.starts = exact("cu_seqlens_q", *op.cu_seqlens_q, kIndexTypes, {{"B + 1"}});
    const Axis entries = axis_of("cu_seqlens_q", *op.cu_seqlens_q, 0, "B + 1", 1, kMaxLength);
    b_.size = entries.size - 1;
    p.addressing.kind = KeyAddressing::Kind::kPacked;
    p.addressing.starts = exact("cu_seqlens_k", *op.cu_seqlens_k, kIndexTypes, {entries});
    if (b_.size == 0 && lq_.size + lk_.size > 0)
      fail("cu_seqlens_q lists no sequence, but the tokens need one");
    longest_query_ = check_starts("cu_seqlens_q", p.layout.starts, "query", lq_.size);
    longest_key_ = check_starts("cu_seqlens_k", p.addressing.starts, "key", lk_.size);
  }

  // Returns the longest sequence's length, or 0 if the values cannot be read.
  int64_t check_starts(std::string_view name, const View& starts, std::string_view packed_name,
                       int64_t tokens) const {
    if (!reads_values()) return 0;
    if (starts.integer(0) != 0) fail(name, "[0] is ", starts.integer(0), ", but needs to be 0");
    int64_t longest = 0;
    for (int64_t index = 1; index <= b_.size; ++index) {
      const int64_t previous = starts.integer(index - 1);
      const int64_t start = starts.integer(index);
      if (start < previous) {
        fail(name, "[", index, "] is ", start, ", but needs to be at least the ", previous,
             " before it: it holds cumulative lengths");
      }
      longest = std::max(longest, start - previous);
    }
    if (starts.integer(b_.size) != tokens) {
      fail(name, " ends at ", starts.integer(b_.size), ", but needs to end at the ", tokens, " tokens of ",
           packed_name);
    }
    return longest;
  }

  Mask check_mask(const Tensor& tensor) {
    if (!packed_) {
      const View mask = broadcast("mask", tensor, kMaskTypes, {b_, hq_, lq_, lk_});
      return {mask.swapped(1, 2), mask.strides[3]};
    }
    const View mask = broadcast("mask", tensor, kMaskTypes, {b_, hq_, {"Lq"}, {"Lk"}});
    const auto covered = [&](int from_end, std::string_view what, int64_t longest) {
      const int axis = tensor.shape.rank() - from_end;
      const int64_t size = axis < 0 || tensor.shape[axis] == 1 ? kMaxLength : tensor.shape[axis];
      if (size < longest) {
        fail("mask covers ", size, " ", what, ", but needs to cover the longest sequence's ", longest);
      }
      return size;
    };
    return {mask.swapped(1, 2), mask.strides[3], covered(1, "keys", longest_key_),
            covered(2, "queries", longest_query_)};
  }

  Cache as_cache(const View& rows, int channels) const {
    const PagedView pages{rows, packed_ ? 1 : b_.size, lk_.size, hkv_.size, channels, channels,
                          0,    rows.strides[3]};
    return {pages, {encoding_of(dtype_).value()}, {}, {}};
  }

  // Admits a tensor with these axes, after one for the sequences unless they are packed.
  template <class... Axes>
  View by_token(std::string_view name, const Tensor& tensor, DTypes dtypes, Axes... axes) {
    return packed_ ? exact(name, tensor, dtypes, {axes...}).unsqueezed()
                   : exact(name, tensor, dtypes, {b_, axes...});
  }
  // A result has the query's dtype, or fp32.
  View result(std::string_view name, const Tensor& tensor, Axis tokens, Axis heads, Axis channels) {
    return by_token(name, tensor, {tensor.dtype == DType::kFloat32 ? tensor.dtype : dtype_}, tokens, heads,
                    channels);
  }
  View statistic(std::string_view name, const Tensor& tensor) {
    return by_token(name, tensor, {DType::kFloat32}, lq_, hq_);
  }

  DType dtype_;
  bool packed_;
  int64_t longest_query_ = 0;
  int64_t longest_key_ = 0;
  Axis b_{"B"}, lq_{"Lq"}, lk_{"Lk"}, hq_{"Hq"}, hkv_{"Hkv"}, d_{"D"}, dv_{"Dv"};
};

}  // namespace

AttentionProblem make_problem(const Attention& op, Memory memory) {
  AttentionProblem p;
  const DenseChecker checker("attention", memory, op, p);
  checker.check_output(op.out);
  for (const auto* statistic : {&op.lse, &op.softmax_max, &op.softmax_sum}) {
    if (*statistic) checker.check_output(**statistic);
  }
  // A call without queries then takes no time, however large its batch.
  if (p.layout.tokens == 0) p.layout.sequences = 0;
  return p;
}

AttentionGradProblem make_problem(const AttentionGrad& op, Memory memory) {
  AttentionGradProblem p;
  DenseChecker("attention_grad", memory, op.forward, p).check_gradients(op, p);
  return p;
}

}  // namespace attnkit::detail
