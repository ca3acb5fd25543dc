// plan, run and the one-call form of every operator: each joins a checked problem, its schedule and its
// kernel in the same way.

#include "cpu/runtime/executor.h"
#include "cpu/runtime/redzones.h"
#include "cpu/runtime/workspace.h"
#include "ops/common/plan_key.h"

namespace attnkit {
namespace {

// `KernelOf` points to the operator's member of cpu::Kernels.
template <class Op, auto KernelOf>
class CpuCall {
 public:
  explicit CpuCall(const Op& op) : problem_(detail::make_problem(op)) {}

  Plan plan(const Platform& platform) const {
    const auto schedule = schedule_for(platform);
    problem_.for_each_plan_key(detail::Memory::kHost,
                               [&](int64_t number) { schedule->key.push_back(number); });
    return detail::PlanAccess::wrap(schedule);
  }

  void run(const Plan& plan, std::span<std::byte> workspace) const {
    detail::check_plan_serves(detail::PlanAccess::state_of(plan), problem_.name(), std::nullopt,
                              [&](auto visit) { problem_.for_each_plan_key(detail::Memory::kHost, visit); });
    const auto& schedule = static_cast<const Schedule&>(cpu::schedule_of(plan));
    if constexpr (requires { schedule.check_serves(problem_); }) schedule.check_serves(problem_);
    if (workspace.size() < plan.workspace_bytes()) {
      detail::Checker(problem_.name())
          .fail("workspace has ", workspace.size(), " bytes, but needs ", plan.workspace_bytes());
    }
    execute(schedule, workspace);
  }

  void plan_and_run(const Platform& platform) const {
    const auto schedule = schedule_for(platform);
    const cpu::ThreadWorkspace workspace(schedule->workspace_bytes());
    execute(*schedule, workspace.memory());
  }

 private:
  using Problem = detail::ProblemOf<Op>;
  using Schedule = cpu::ScheduleOf<Problem>;

  std::shared_ptr<Schedule> schedule_for(const Platform& platform) const {
    const auto reserve = (cpu::kernels_for(platform.isa).*KernelOf).reserve;
    auto schedule = cpu::make_schedule(problem_, platform);
    schedule->drop_idle_threads();
    reserve(problem_, *schedule);
    return schedule;
  }

  void execute(const Schedule& schedule, std::span<std::byte> workspace) const {
    const auto run_task = (cpu::kernels_for(schedule.platform.isa).*KernelOf).run;
    cpu::execute(schedule, workspace, [&](const cpu::Task& task) { run_task(problem_, schedule, task); });
    cpu::clear_redzones(workspace.data(), workspace.size());
  }

  const Problem problem_;
};

}  // namespace

#define ATTNKIT_DEFINE(Op, function)                                         \
  Plan plan(const Op& op, const Platform& platform) {                        \
    return CpuCall<Op, &cpu::Kernels::function>(op).plan(platform);          \
  }                                                                          \
  void run(const Op& op, const Plan& plan, std::span<std::byte> workspace) { \
    CpuCall<Op, &cpu::Kernels::function>(op).run(plan, workspace);           \
  }                                                                          \
  void function(const Op& op, const Platform& platform) {                    \
    CpuCall<Op, &cpu::Kernels::function>(op).plan_and_run(platform);         \
  }

ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_DEFINE)

}  // namespace attnkit
