// The public functions: each joins an operator's checks and its kernels in the same way.

#include <sstream>

#include "cuda/runtime/entry_points.h"
#include "ops/common/plan_key.h"
#include "ops/operator_list.h"

namespace attnkit::cuda {
namespace {

struct DevicePlan : detail::PlanState {
  using PlanState::PlanState;

  size_t workspace_bytes() const override { return run_bytes; }
  int thread_count() const override { return 0; }
  std::string describe() const override {
    std::ostringstream text;
    text << op << ": GPU " << gpu.value_or(0) << ", lists: " << memory.size()
         << " bytes, workspace: " << run_bytes << " bytes\n  kernels for the plan: " << plan_kernels
         << "\n  kernels for each run: " << run_kernels << "\n";
    return text.str();
  }

  std::span<std::byte> memory;
  size_t run_bytes = 0;
  int plan_kernels = 0;
  int run_kernels = 0;
};

// A checked call, and a launcher that has made its dry run.
template <class Op>
struct Call {
  Call(const Op& op, const Stream& stream)
      : problem(detail::make_problem(op, detail::Memory::kDevice)), launcher(problem.name(), stream) {
    launch(problem, launcher);
  }

  template <class Visit>
  void for_each_plan_key(Visit visit) const {
    problem.for_each_plan_key(detail::Memory::kDevice, visit);
    for (const int64_t number : launcher.plan_key()) visit(number);
    visit(static_cast<int64_t>(launcher.bytes(Stage::kRun)));
  }

  const detail::ProblemOf<Op> problem;
  Launcher launcher;
};

}  // namespace

template <class Op>
size_t workspace_bytes(const Op& op, int device) {
  return Call(op, {device, nullptr}).launcher.bytes_of_both_stages();
}

template <class Op>
void run(const Op& op, std::span<std::byte> workspace, const Stream& stream) {
  Call call(op, stream);
  call.launcher.enable_both_stages(workspace);
  launch(call.problem, call.launcher);
}

template <class Op>
size_t plan_bytes(const Op& op, int device) {
  return Call(op, {device, nullptr}).launcher.bytes(Stage::kPlan);
}

template <class Op>
Plan plan(const Op& op, std::span<std::byte> memory, const Stream& stream) {
  Call call(op, stream);
  const auto state = std::make_shared<DevicePlan>(call.problem.name(), stream.device);
  call.for_each_plan_key([&](int64_t number) { state->key.push_back(number); });
  state->memory = memory;
  state->run_bytes = call.launcher.bytes(Stage::kRun);
  state->plan_kernels = call.launcher.kernels(Stage::kPlan);
  state->run_kernels = call.launcher.kernels(Stage::kRun);
  call.launcher.enable_plan(memory);
  launch(call.problem, call.launcher);
  return detail::PlanAccess::wrap(state);
}

template <class Op>
void run_planned(const Op& op, const Plan& plan, std::span<std::byte> workspace, const Stream& stream) {
  Call call(op, stream);
  const detail::PlanState& state = detail::PlanAccess::state_of(plan);
  detail::check_plan_serves(state, call.problem.name(), stream.device,
                            [&](auto visit) { call.for_each_plan_key(visit); });
  call.launcher.enable_run(static_cast<const DevicePlan&>(state).memory, workspace);
  launch(call.problem, call.launcher);
}

#define ATTNKIT_DEFINE(Op, function)                                  \
  template size_t workspace_bytes(const Op&, int);                    \
  template void run(const Op&, std::span<std::byte>, const Stream&);  \
  template size_t plan_bytes(const Op&, int);                         \
  template Plan plan(const Op&, std::span<std::byte>, const Stream&); \
  template void run_planned(const Op&, const Plan&, std::span<std::byte>, const Stream&);

ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_DEFINE)

}  // namespace attnkit::cuda
