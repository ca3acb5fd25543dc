// plan, run and the one-call form of every operator: each joins a checked problem, its schedule and its
// kernel in the same way.

#include "cpu/runtime/operators.h"

#include "ops/common/plan_key.h"

namespace attnkit {
namespace {

// `KernelOf` points to the operator's member of cpu::Kernels.
template <class Op, auto KernelOf>
class CpuCall {
 public:
  CpuCall(const Op& op, const Platform& platform) : problem_(problem_of(op, platform.threads)) {}
  CpuCall(const Op& op, const Plan& plan)
      : problem_(problem_of(op, plan.threads() > 0 ? cpu::schedule_of(plan).platform.threads : 1)) {}

  Plan plan(const Platform& platform) const {
    const auto schedule = schedule_for(platform);
    problem_.for_each_plan_key(detail::Memory::kHost,
                               [&](int64_t number) { schedule->key.push_back(number); });
    return detail::PlanAccess::wrap(schedule);
  }

  void run(const Plan& plan, std::span<std::byte> workspace) const {
    const Schedule& schedule = schedule_in(plan);
    if (workspace.size() < plan.workspace_bytes()) {
      detail::Checker(problem_.name())
          .fail("workspace has ", workspace.size(), " bytes, but needs ", plan.workspace_bytes());
    }
    cpu::execute(schedule, cpu::Workspace::in(workspace, schedule), kernel(schedule));
  }

  void run(const Plan& plan) const { run(schedule_in(plan)); }
  void plan_and_run(const Platform& platform) const { run(*schedule_for(platform)); }

  cpu::ItemTimes time_items(const Plan& plan) const {
    const Schedule& schedule = schedule_in(plan);
    return cpu::execute_and_time(schedule, cpu::KeptWorkspace(schedule), kernel(schedule));
  }

 private:
  using Problem = detail::ProblemOf<Op>;
  using Schedule = cpu::ScheduleOf<Problem>;

  static Problem problem_of(const Op& op, [[maybe_unused]] int threads) {
    if constexpr (requires { detail::make_problem(op, detail::Memory::kHost, detail::Workers{}); }) {
      return detail::make_problem(op, detail::Memory::kHost, cpu::workers_of(threads));
    } else {
      return detail::make_problem(op);
    }
  }

  std::shared_ptr<Schedule> schedule_for(const Platform& platform) const {
    const auto reserve = (cpu::kernels_for(platform.isa).*KernelOf).reserve;
    auto schedule = cpu::make_schedule(problem_, platform);
    schedule->drop_idle_threads();
    reserve(problem_, *schedule);
    return schedule;
  }

  // Throws unless the plan serves this call.
  const Schedule& schedule_in(const Plan& plan) const {
    detail::check_plan_serves(detail::PlanAccess::state_of(plan), problem_.name(), std::nullopt,
                              [&](auto visit) { problem_.for_each_plan_key(detail::Memory::kHost, visit); });
    const auto& schedule = static_cast<const Schedule&>(cpu::schedule_of(plan));
    if constexpr (requires { schedule.check_serves(problem_); }) schedule.check_serves(problem_);
    return schedule;
  }

  auto kernel(const Schedule& schedule) const {
    const auto run_task = (cpu::kernels_for(schedule.platform.isa).*KernelOf).run;
    return [this, &schedule, run_task](const cpu::Task& task) { run_task(problem_, schedule, task); };
  }

  void run(const Schedule& schedule) const {
    cpu::execute(schedule, cpu::KeptWorkspace(schedule), kernel(schedule));
  }

  const Problem problem_;
};

}  // namespace

#define ATTNKIT_DEFINE(Op, function)                                           \
  Plan plan(const Op& op, const Platform& platform) {                          \
    return CpuCall<Op, &cpu::Kernels::function>(op, platform).plan(platform);  \
  }                                                                            \
  void run(const Op& op, const Plan& plan, std::span<std::byte> workspace) {   \
    CpuCall<Op, &cpu::Kernels::function>(op, plan).run(plan, workspace);       \
  }                                                                            \
  void function(const Op& op, const Platform& platform) {                      \
    CpuCall<Op, &cpu::Kernels::function>(op, platform).plan_and_run(platform); \
  }                                                                            \
  template <>                                                                  \
  void cpu::run_in_kept_workspace(const Op& op, const Plan& plan) {            \
    CpuCall<Op, &cpu::Kernels::function>(op, plan).run(plan);                  \
  }                                                                            \
  template <>                                                                  \
  cpu::ItemTimes cpu::time_items(const Op& op, const Plan& plan) {             \
    return CpuCall<Op, &cpu::Kernels::function>(op, plan).time_items(plan);    \
  }

ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_DEFINE)

}  // namespace attnkit
