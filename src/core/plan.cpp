#include "attnkit/plan.h"

#include <utility>

#include "core/plan_state.h"

namespace attnkit {

Plan detail::PlanAccess::wrap(std::shared_ptr<const PlanState> state) {
  Plan plan;
  plan.state_ = std::move(state);
  return plan;
}

size_t Plan::workspace_bytes() const { return state_->workspace_bytes(); }
int Plan::threads() const { return state_->thread_count(); }
std::string Plan::describe() const { return state_->describe(); }

}  // namespace attnkit
