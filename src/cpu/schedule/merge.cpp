#include "cpu/schedule/merge.h"

#include <algorithm>

namespace attnkit::cpu {

std::shared_ptr<MergeSchedule> make_schedule(const detail::MergeProblem& p, const Platform& platform) {
  // Moving a channel through memory takes about as long as this many multiply-adds.
  constexpr int64_t kCostOfChannel = 8;
  constexpr int64_t kItemsPerThread = 16;
  auto schedule = std::make_shared<MergeSchedule>(p.name(), platform);
  schedule->choose_threads(static_cast<double>(p.rows()) *
                           static_cast<double>((p.channels + 16) * kCostOfChannel));
  const int64_t items = schedule->threads > 1 ? schedule->threads * kItemsPerThread : 1;
  schedule->rows = {p.rows(), std::max<int64_t>(ceil_div(p.rows(), items), 1)};
  schedule->phases = {{"merge", schedule->rows.count()}};
  return schedule;
}

}  // namespace attnkit::cpu
