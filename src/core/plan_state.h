#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "attnkit/plan.h"

namespace attnkit::detail {

// What a Plan holds, on any device. Each back end derives its own.
struct PlanState {
  PlanState(std::string_view op, std::optional<int> gpu) : op(op), gpu(gpu) {}
  PlanState(const PlanState&) = delete;
  PlanState& operator=(const PlanState&) = delete;
  virtual ~PlanState() = default;

  // These three answer for the Plan's methods.
  virtual size_t workspace_bytes() const = 0;
  virtual int thread_count() const = 0;
  virtual std::string describe() const = 0;

  std::string_view op;
  std::optional<int> gpu;  // the device, unless the plan is for the CPU
  // The plan key: every number that the plan was derived from. It serves exactly the calls that have this
  // key.
  std::vector<int64_t> key;
};

struct PlanAccess {
  static Plan wrap(std::shared_ptr<const PlanState> state);
  static const PlanState& state_of(const Plan& plan) { return *plan.state_; }
};

}  // namespace attnkit::detail
