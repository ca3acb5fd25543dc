#pragma once

// A problem's `for_each_plan_key(memory, visit)` visits every number that a plan for it may depend on. Where
// the tensors lie on a device, it leaves out their values.

#include <string>

#include "core/plan_state.h"
#include "ops/common/checker.h"

namespace attnkit::detail {

// Refuses a plan that was made for another operator, device or key. `for_each_key(visit)` visits the call's
// key. It allocates only to throw.
template <class ForEachKey>
void check_plan_serves(const PlanState& plan, std::string_view op, std::optional<int> gpu,
                       ForEachKey for_each_key) {
  const Checker checker(op);
  if (plan.op != op) checker.fail("plan was made for ", plan.op, ", but needs to be its own");
  if (plan.gpu != gpu) {
    const auto spell = [](std::optional<int> device) {
      return device ? "GPU " + std::to_string(*device) : "the CPU";
    };
    checker.fail("plan was made for ", spell(plan.gpu), ", but needs to be made for ", spell(gpu));
  }
  size_t count = 0;
  bool same = true;
  for_each_key([&](int64_t number) {
    same = same && count < plan.key.size() && plan.key[count] == number;
    ++count;
  });
  if (!same || count != plan.key.size()) {
    checker.fail("plan was made for other shapes, dtypes, ",
                 gpu ? "visible keys or kinds of bias" : "lengths, slots or visible keys",
                 ", but needs to be made for these");
  }
}

}  // namespace attnkit::detail
