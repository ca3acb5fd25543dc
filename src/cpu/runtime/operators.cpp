// plan, run and the one-call form of every operator: each joins a checked problem, its schedule and its
// kernel in the same way.

#include "cpu/runtime/executor.h"
#include "cpu/runtime/redzones.h"
#include "cpu/runtime/workspace.h"
#include "ops/common/plan_key.h"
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
  problem.for_each_plan_key(detail::Memory::kHost, [&](int64_t number) { schedule->key.push_back(number); });
  return detail::PlanAccess::wrap(schedule);
}

template <class Op>
void run_call(const Op& op, const Plan& plan, std::span<std::byte> workspace) {
  const auto problem = detail::make_problem(op);
  detail::check_plan_serves(detail::PlanAccess::state_of(plan), problem.name(), std::nullopt,
                            [&](auto visit) { problem.for_each_plan_key(detail::Memory::kHost, visit); });
  if (workspace.size() < plan.workspace_bytes()) {
    detail::Checker(problem.name())
        .fail("workspace has ", workspace.size(), " bytes, but needs ", plan.workspace_bytes());
  }
  using Schedule = typename decltype(schedule_for(problem, {}))::element_type;
  execute(problem, static_cast<const Schedule&>(cpu::schedule_of(plan)), workspace);
}

template <class Op>
void whole_call(const Op& op, const Platform& platform) {
  const auto problem = detail::make_problem(op);
  const auto schedule = schedule_for(problem, platform);
  const cpu::ThreadWorkspace workspace(schedule->workspace_bytes());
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
