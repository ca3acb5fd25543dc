#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "attnkit/plan.h"
#include "attnkit/platform.h"

namespace attnkit::detail {

// The keys that go through the softmax together.
inline constexpr int kTileKeys = 64;

// Independent work items. A barrier stands between one phase and the next.
struct Phase {
  std::string_view name;
  int64_t items = 0;

  bool operator==(const Phase&) const = default;
};

// What a Plan holds. Each operator derives its own, which says what the items are.
struct Schedule {
  Schedule(std::string_view op, const Platform& platform);
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;
  virtual ~Schedule() = default;

  // Takes as many of the platform's threads as `cost`, in multiply-adds or their like, keeps busy.
  void choose_threads(double cost);
  // Keeps no more threads than some phase has items.
  void drop_idle_threads();

  // An item's size beside the others', as far as the planner estimates it.
  virtual double cost(int /*phase*/, int64_t /*item*/) const { return 1; }
  // Each thread's cost, if each item goes to the first thread that is free.
  std::vector<double> cost_of_threads() const;

  std::string_view op;
  Platform platform;
  int threads = 1;
  std::vector<Phase> phases;
  size_t shared_bytes = 0;   // carries results from one phase to the next
  size_t scratch_bytes = 0;  // for each thread
  // Every number that the schedule was derived from. It serves exactly the calls that agree on them.
  std::vector<int64_t> facts;
};

struct PlanAccess {
  static Plan wrap(std::shared_ptr<const Schedule> schedule);
  static const Schedule& schedule_of(const Plan& plan) { return *plan.schedule_; }
};

}  // namespace attnkit::detail
