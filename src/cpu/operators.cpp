// plan, run and the one-call form of every operator: each joins a checked problem, its schedule and its
// kernel in the same way.

#include "attnkit/attnkit.h"
#include "cpu/executor.h"

namespace attnkit {
namespace {

auto kernel_of(const cpu::Kernels& kernels, const detail::AttentionProblem& /*problem*/) {
  return kernels.attention;
}
auto kernel_of(const cpu::Kernels& kernels, const detail::IndexerProblem& /*problem*/) {
  return kernels.indexer;
}
auto kernel_of(const cpu::Kernels& kernels, const detail::WriteProblem& /*problem*/) { return kernels.write; }
auto kernel_of(const cpu::Kernels& kernels, const detail::CompressProblem& /*problem*/) {
  return kernels.compress;
}

template <class Problem>
auto schedule_for(const Problem& problem, const Platform& platform) {
  [[maybe_unused]] const cpu::Kernels& kernels = cpu::kernels_for(platform.isa);
  auto schedule = make_schedule(problem, platform);
  if constexpr (std::is_same_v<Problem, detail::AttentionProblem>) {
    schedule->scratch_bytes = kernels.attention_scratch_bytes(problem, *schedule);
  } else if constexpr (std::is_same_v<Problem, detail::IndexerProblem>) {
    schedule->scratch_bytes = kernels.indexer_scratch_bytes(problem, *schedule);
  }
  return schedule;
}

template <class Problem, class Schedule>
void execute(const Problem& problem, const Schedule& schedule, std::span<std::byte> workspace) {
  const auto kernel = kernel_of(cpu::kernels_for(schedule.platform.isa), problem);
  cpu::execute(schedule, workspace, [&](const cpu::Task& task) { kernel(problem, schedule, task); });
}

template <class Op>
Plan plan_call(const Op& op, const Platform& platform) {
  const auto problem = detail::make_problem(op);
  const auto schedule = schedule_for(problem, platform);
  problem.for_each_fact([&](int64_t fact) { schedule->facts.push_back(fact); });
  return Plan(schedule);
}

template <class Op>
void run_call(const Op& op, const Plan& plan, std::span<std::byte> workspace) {
  const auto problem = detail::make_problem(op);
  const detail::Checker checker(problem.name());
  const detail::Schedule& schedule = plan.schedule();
  if (schedule.op != problem.name())
    checker.fail("plan was made for ", schedule.op, ", but needs to be its own");
  size_t count = 0;
  bool same = true;
  problem.for_each_fact([&](int64_t fact) {
    same = same && count < schedule.facts.size() && schedule.facts[count] == fact;
    ++count;
  });
  if (!same || count != schedule.facts.size()) {
    checker.fail("plan was made for other shapes, dtypes, lengths or slots, but needs to be made for these");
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
  const cpu::ThreadWorkspace workspace(Plan(schedule).workspace_bytes());
  execute(problem, *schedule, workspace.memory());
}

}  // namespace

Plan plan(const PagedAttention& op, const Platform& platform) { return plan_call(op, platform); }
Plan plan(const SparseAttention& op, const Platform& platform) { return plan_call(op, platform); }
Plan plan(const LightningIndexer& op, const Platform& platform) { return plan_call(op, platform); }
Plan plan(const WriteKvCache& op, const Platform& platform) { return plan_call(op, platform); }
Plan plan(const RopeQuantKvCache& op, const Platform& platform) { return plan_call(op, platform); }
Plan plan(const CompressKvCache& op, const Platform& platform) { return plan_call(op, platform); }

using Workspace = std::span<std::byte>;
void run(const PagedAttention& op, const Plan& plan, Workspace workspace) { run_call(op, plan, workspace); }
void run(const SparseAttention& op, const Plan& plan, Workspace workspace) { run_call(op, plan, workspace); }
void run(const LightningIndexer& op, const Plan& plan, Workspace workspace) { run_call(op, plan, workspace); }
void run(const WriteKvCache& op, const Plan& plan, Workspace workspace) { run_call(op, plan, workspace); }
void run(const RopeQuantKvCache& op, const Plan& plan, Workspace workspace) { run_call(op, plan, workspace); }
void run(const CompressKvCache& op, const Plan& plan, Workspace workspace) { run_call(op, plan, workspace); }

void paged_attention(const PagedAttention& op, const Platform& platform) { whole_call(op, platform); }
void sparse_attention(const SparseAttention& op, const Platform& platform) { whole_call(op, platform); }
void lightning_indexer(const LightningIndexer& op, const Platform& platform) { whole_call(op, platform); }
void write_kv_cache(const WriteKvCache& op, const Platform& platform) { whole_call(op, platform); }
void rope_quant_kvcache(const RopeQuantKvCache& op, const Platform& platform) { whole_call(op, platform); }
void compress_kv_cache(const CompressKvCache& op, const Platform& platform) { whole_call(op, platform); }

}  // namespace attnkit
