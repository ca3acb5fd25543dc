#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "attnkit/platform.h"
#include "core/arithmetic.h"
#include "core/plan_state.h"

namespace attnkit::cpu {

using detail::ceil_div;
using detail::even_share;
using detail::kCacheLine;
using detail::Range;
using detail::round_up;
using detail::Tiling;

// The keys of a tile, which go through one step of the online softmax together.
inline constexpr int kTileKeys = 64;

inline constexpr int kMaxThreads = 4096;

// A calling thread keeps this much of each part of its workspace between calls. A plan that wants more pays
// for new pages in every call.
constexpr int64_t kept_workspace_bytes(int64_t threads) { return (threads > 16 ? threads : 16) * (4 << 20); }

// The share of the threads' time that this many equal items keep busy.
constexpr double busy_share(int64_t items, int threads) {
  return items > 0 ? static_cast<double>(items) / static_cast<double>(round_up(items, threads)) : 1;
}

// Independent work items. A barrier stands between one phase and the next.
struct Phase {
  std::string_view name;
  int64_t items = 0;

  bool operator==(const Phase&) const = default;
};

// A plan for the CPU. Each operator derives its own, which says what the items are.
struct Schedule : detail::PlanState {
  Schedule(std::string_view op, const Platform& platform);

  size_t workspace_bytes() const override;
  int thread_count() const override { return threads; }
  std::string describe() const override;

  // Takes as many of the platform's threads as `cost`, in multiply-adds or their like, keeps busy.
  void choose_threads(double cost);
  // Lowers `threads` to the items of the largest phase.
  void drop_idle_threads();

  // The planner's estimate of an item's cost, relative to the other items.
  virtual double cost(int /*phase*/, int64_t /*item*/) const { return 1; }
  // Returns each thread's total cost, if each item goes to the first thread that is free.
  std::vector<double> cost_of_threads() const;

  Platform platform;
  int threads = 1;
  std::vector<Phase> phases;
  size_t shared_bytes = 0;   // carries results from one phase to the next
  size_t scratch_bytes = 0;  // for each thread
};

// `plan` has to be one for the CPU.
inline const Schedule& schedule_of(const Plan& plan) {
  return static_cast<const Schedule&>(detail::PlanAccess::state_of(plan));
}

}  // namespace attnkit::cpu
