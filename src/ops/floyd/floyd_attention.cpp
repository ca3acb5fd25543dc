#include "ops/floyd/floyd_attention.h"

#include <cfloat>
#include <cmath>

namespace attnkit::detail {
namespace {

constexpr int64_t kMaxNodes = 1 << 20;

struct OperandNames {
  std::string_view query, key1, value1, key2, value2;
};

class FloydChecker : public Checker {
 public:
  FloydChecker(std::string_view op, Memory memory, FloydProblem& problem)
      : Checker(op, memory), p_(problem) {}

  void check_forward(const FloydAttention& op) {
    check_sizes(op);
    p_.inputs = check_operands({"query", "key1", "value1", "key2", "value2"}, op.query, op.key1, op.value1,
                               op.key2, op.value2);
    const View mask = op.mask ? broadcast("mask", *op.mask, kMaskTypes, {b_, h_, n_, m_, k_}) : View{};
    p_.rule = check_score_options(
        *this, {.scale = op.scale, .default_scale_channels = 2 * d_.size, .softcap = op.softcap});
    p_.rule.mask = {mask, mask.strides[4]};
    if (op.excluded_score) check_exclusion(*op.excluded_score);
    p_.rule.dropout = check_dropout(*this, op.dropout, op.seed);
    p_.out =
        exact("out", op.out, {op.out.dtype == DType::kFloat32 ? op.out.dtype : dtype_}, {b_, h_, n_, m_, d_});
    if (op.softmax_max) p_.softmax_max = statistic("softmax_max", *op.softmax_max);
    if (op.softmax_sum) p_.softmax_sum = statistic("softmax_sum", *op.softmax_sum);
  }

  View like_query(std::string_view name, const Tensor& tensor) {
    return exact(name, tensor, {dtype_}, {b_, h_, n_, m_, d_});
  }

  FloydOperands check_operands(const OperandNames& names, const Tensor& query, const Tensor& key1,
                               const Tensor& value1, const Tensor& key2, const Tensor& value2) {
    const std::initializer_list<Axis> first = {b_, h_, n_, k_, d_};
    const std::initializer_list<Axis> second = {b_, h_, k_, m_, d_};
    return {like_query(names.query, query), exact(names.key1, key1, {dtype_}, first),
            exact(names.value1, value1, {dtype_}, first),
            exact(names.key2, key2, {dtype_}, second).swapped(2, 3),
            exact(names.value2, value2, {dtype_}, second).swapped(2, 3)};
  }

 private:
  void check_sizes(const FloydAttention& op) {
    admit("query", op.query, kFloatTypes);
    check_shape("query", op.query, {b_, h_, n_, m_, d_});
    dtype_ = op.query.dtype;
    b_ = axis_of("query", op.query, 0, "B", 0, kMaxLength);
    h_ = axis_of("query", op.query, 1, "H", 0, kMaxHeads);
    n_ = axis_of("query", op.query, 2, "N", 0, kMaxNodes);
    m_ = axis_of("query", op.query, 3, "M", 0, kMaxNodes);
    d_ = axis_of("query", op.query, 4, "D", 1, kMaxHeadSize);
    check_shape("key1", op.key1, {b_, h_, n_, k_, d_});
    k_ = axis_of("key1", op.key1, 3, "K", 0, kMaxNodes);
    p_ = {.batch = b_.size,
          .heads = h_.size,
          .n = n_.size,
          .m = m_.size,
          .pivots = k_.size,
          .channels = static_cast<int>(d_.size)};
  }

  View statistic(std::string_view name, const Tensor& tensor) {
    return exact(name, tensor, {DType::kFloat32}, {b_, h_, n_, m_});
  }

  void check_exclusion(double score) {
    if (!p_.rule.mask || p_.rule.mask.is_additive())
      fail("excluded_score is given, but needs a boolean mask");
    if (!(score <= FLT_MAX))
      fail("excluded_score is ", score, ", but needs to be finite in float32, or -inf");
    p_.rule.mask.excludes = true;
    p_.rule.mask.excluded_score = score < -FLT_MAX ? -INFINITY : static_cast<float>(score);
  }

  FloydProblem& p_;
  DType dtype_ = DType::kFloat32;
  Axis b_{"B"}, h_{"H"}, n_{"N"}, m_{"M"}, k_{"K"}, d_{"D"};
};

}  // namespace

FloydProblem make_problem(const FloydAttention& op, Memory memory) {
  FloydProblem p;
  FloydChecker checker(FloydProblem::name(), memory, p);
  checker.check_forward(op);
  checker.check_output(op.out);
  if (op.softmax_max) checker.check_output(*op.softmax_max);
  if (op.softmax_sum) checker.check_output(*op.softmax_sum);
  return p;
}

FloydGradProblem make_problem(const FloydAttentionGrad& op, Memory memory) {
  FloydGradProblem p;
  FloydChecker checker(FloydGradProblem::name(), memory, p);
  checker.check_forward(op.forward);
  if (!p.softmax_max || !p.softmax_sum) {
    checker.fail(p.softmax_max ? "softmax_sum" : "softmax_max", " is missing, but the gradient needs it");
  }
  p.grad_out = checker.like_query("grad_out", op.grad_out);
  p.gradients =
      checker.check_operands({"grad_query", "grad_key1", "grad_value1", "grad_key2", "grad_value2"},
                             op.grad_query, op.grad_key1, op.grad_value1, op.grad_key2, op.grad_value2);
  if (op.grad_mask) {
    p.grad_mask = check_mask_gradient(checker, *op.grad_mask, op.forward.mask, {0, 1, 2, 3, 4});
    checker.check_output(*op.grad_mask);
  }
  for (const Tensor* gradient :
       {&op.grad_query, &op.grad_key1, &op.grad_value1, &op.grad_key2, &op.grad_value2}) {
    checker.check_output(*gradient);
  }
  return p;
}

}  // namespace attnkit::detail
