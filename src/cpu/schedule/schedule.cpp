#include "cpu/schedule/schedule.h"

#include <algorithm>
#include <sstream>

#include "ops/common/checker.h"

namespace attnkit::cpu {

Schedule::Schedule(std::string_view op, const Platform& platform)
    : PlanState(op, std::nullopt), platform(platform) {
  if (platform.threads < 1 || platform.threads > kMaxThreads) {
    detail::Checker(op).fail("platform.threads is ", platform.threads, ", but needs to be from 1 to ",
                             kMaxThreads);
  }
}

void Schedule::choose_threads(double cost) {
  // About ten microseconds of work: several times what it takes to start a waiting thread.
  constexpr double kLeastCostPerThread = 300e3;
  threads = static_cast<int>(std::clamp<double>(cost / kLeastCostPerThread, 1, platform.threads));
}

void Schedule::drop_idle_threads() {
  int64_t most_items = 1;
  for (const Phase& phase : phases) most_items = std::max(most_items, phase.items);
  threads = static_cast<int>(std::min<int64_t>(threads, most_items));
}

std::vector<double> Schedule::cost_of_threads() const {
  std::vector<double> totals(platform.threads);
  for (int phase = 0; phase < std::ssize(phases); ++phase) {
    std::vector<double> busy(threads);
    for (int64_t item = 0; item < phases[phase].items; ++item) {
      *std::ranges::min_element(busy) += cost(phase, item);
    }
    for (int thread = 0; thread < threads; ++thread) totals[thread] += busy[thread];
  }
  return totals;
}

size_t Schedule::workspace_bytes() const {
  const size_t bytes = shared_bytes + threads * scratch_bytes;
  return bytes == 0 ? 0 : bytes + kCacheLine - 1;  // with room to align it
}

std::string Schedule::describe() const {
  std::ostringstream text;
  text << op << ": " << name_of(platform.isa) << ", threads: " << threads
       << ", workspace: " << workspace_bytes() << " bytes\n";
  for (auto phase = phases.begin(); phase != phases.end();) {
    const auto next = std::find_if(phase, phases.end(), [&](const auto& other) { return other != *phase; });
    text << "  " << phase->name << ", items: " << phase->items;
    if (next - phase > 1) text << " in each of " << next - phase << " phases";
    text << "\n";
    phase = next;
  }
  return text.str();
}

}  // namespace attnkit::cpu
