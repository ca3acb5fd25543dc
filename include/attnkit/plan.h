#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "attnkit/export.h"

namespace attnkit {

namespace detail {
struct PlanAccess;
struct PlanState;
}  // namespace detail

// How one operator call is cut into work. Every operator has the same life cycle:
//
//   check(op)                  throws Error if the call is not valid
//   plan(op, platform)         checks it and makes a Plan
//   run(op, plan, workspace)   checks it and computes, without allocating
//
// All three read lengths and indices, so they take only the CPU's memory; cuda.h has the GPU's life cycle.
//
// A plan holds no pointer to a tensor. It serves every call with the same shapes, dtypes, lengths, slots,
// query positions, causality and window, such as all the like layers of one step; `run` refuses a call that
// it cannot serve. Plans are immutable and cheap to copy. Concurrent runs may share a plan, but not a
// workspace.
class ATTNKIT_API Plan {
 public:
  // The workspace that `run` needs. It may have any alignment and contents.
  size_t workspace_bytes() const;
  // Small calls use fewer threads than the platform has. A plan for a GPU uses none.
  int threads() const;
  // The phases and their work items, for people to read.
  std::string describe() const;

 private:
  friend detail::PlanAccess;
  Plan() = default;

  std::shared_ptr<const detail::PlanState> state_;
};

}  // namespace attnkit
