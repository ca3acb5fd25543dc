// The public `check` of every operator.

#include "ops/operator_list.h"
#include "ops/problems.h"

namespace attnkit {
namespace {

template <class Op>
void check_call(const Op& op) {
  [[maybe_unused]] const auto problem = detail::make_problem(op);
  // `run` may not allocate, so it leaves such checks to the plan.
  if constexpr (requires { problem.check_with_allocation(); }) problem.check_with_allocation();
}

}  // namespace

#define ATTNKIT_DEFINE(Op, function) \
  void check(const Op& op) { check_call(op); }

ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_DEFINE)

}  // namespace attnkit
