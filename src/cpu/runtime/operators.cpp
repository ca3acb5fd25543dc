// plan, run and the one-call form of every operator: each joins a checked problem, its schedule and its
// kernel in the same way.

#include "cpu/runtime/executor.h"
#include "cpu/runtime/redzones.h"
#include "cpu/runtime/workspace.h"
#include "ops/operator_list.h"

namespace attnkit {
namespace {

// Picks one base of Kernels.
template <class Problem, class Schedule>
const auto& kernel_for(const cpu::Kernel<Problem, Schedule>& kernel) {
  return kernel;
}

template <class Problem>
auto schedule_for(const Problem& problem, const Platform& platform) {
  const auto& kernel = kernel_for<Problem>(cpu::kernels_for(platform.isa));
  auto schedule = make_schedule(problem, platform);
  schedule->drop_idle_threads();
  if (kernel.reserve != nullptr) kernel.reserve(problem, *schedule);
  return schedule;
}

template <class Problem, class Schedule>
void execute(const Problem& problem, const Schedule& schedule, std::span<std::byte> workspace) {
  const auto run = kernel_for<Problem>(cpu::kernels_for(schedule.platform.isa)).run;
  cpu::execute(schedule, workspace, [&](const cpu::Task& task) { run(problem, schedule, task); });
  cpu::take_down_fences(workspace.data(), workspace.size());
}

template <class Op>
Plan plan_call(const Op& op, const Platform& platform) {
  const auto problem = detail::make_problem(op);
  const auto schedule = schedule_for(problem, platform);
  problem.for_each_fact([&](int64_t fact) { schedule->facts.push_back(fact); });
  return detail::PlanAccess::wrap(schedule);
}

template <class Op>
void run_call(const Op& op, const Plan& plan, std::span<std::byte> workspace) {
  const auto problem = detail::make_problem(op);
  const detail::Checker checker(problem.name());
  const detail::Schedule& schedule = detail::PlanAccess::schedule_of(plan);
  if (schedule.op != problem.name())
    checker.fail("plan was made for ", schedule.op, ", but needs to be its own");
  size_t count = 0;
  bool same = true;
  problem.for_each_fact([&](int64_t fact) {
    same = same && count < schedule.facts.size() && schedule.facts[count] == fact;
    ++count;
  });
  if (!same || count != schedule.facts.size()) {
    checker.fail(
        "plan was made for other shapes, dtypes, lengths, slots or visible keys, but needs to be made for "
        "these");
  }
  if (workspace.size() < plan.workspace_bytes()) {
    checker.fail("workspace has ", workspace.size(), " bytes, but needs ", plan.workspace_bytes());
  }
  using Schedule = typename decltype(schedule_for(problem, {}))::element_type;
  execute(problem, static_cast<const Schedule&>(schedule), workspace);
}

template <class Op>
void whole_call(const Op& op, const Platform& platform) {
  const auto problem = detail::make_problem(op);
  const auto schedule = schedule_for(problem, platform);
  const cpu::ThreadWorkspace workspace(detail::PlanAccess::wrap(schedule).workspace_bytes());
  execute(problem, *schedule, workspace.memory());
}

}  // namespace

#define ATTNKIT_DEFINE(Op, function)                                                    \
  Plan plan(const Op& op, const Platform& platform) { return plan_call(op, platform); } \
  void run(const Op& op, const Plan& plan, std::span<std::byte> workspace) {            \
    run_call(op, plan, workspace);                                                      \
  }                                                                                     \
  void function(const Op& op, const Platform& platform) { whole_call(op, platform); }

ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_DEFINE)

}  // namespace attnkit
