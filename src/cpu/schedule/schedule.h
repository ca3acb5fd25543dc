#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "attnkit/platform.h"
#include "core/plan_state.h"

namespace attnkit::detail {

// The keys that go through the softmax together.
inline constexpr int kTileKeys = 64;

// Independent work items. A barrier stands between one phase and the next.
struct Phase {
  std::string_view name;
  int64_t items = 0;

  bool operator==(const Phase&) const = default;
};

// A plan for the CPU. Each operator derives its own, which says what the items are.
struct Schedule : PlanState {
  Schedule(std::string_view op, const Platform& platform);

  size_t workspace_bytes() const override;
  int thread_count() const override { return threads; }
  std::string describe() const override;

  // Takes as many of the platform's threads as `cost`, in multiply-adds or their like, keeps busy.
  void choose_threads(double cost);
  // Keeps no more threads than some phase has items.
  void drop_idle_threads();

  // An item's size beside the others', as far as the planner estimates it.
  virtual double cost(int /*phase*/, int64_t /*item*/) const { return 1; }
  // Each thread's cost, if each item goes to the first thread that is free.
  std::vector<double> cost_of_threads() const;

  Platform platform;
  int threads = 1;
  std::vector<Phase> phases;
  size_t shared_bytes = 0;   // carries results from one phase to the next
  size_t scratch_bytes = 0;  // for each thread
};

}  // namespace attnkit::detail

namespace attnkit::cpu {

// `plan` has to be one for the CPU.
inline const detail::Schedule& schedule_of(const Plan& plan) {
  return static_cast<const detail::Schedule&>(detail::PlanAccess::state_of(plan));
}

}  // namespace attnkit::cpu
