#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "attnkit/export.h"

namespace attnkit {

namespace detail {
struct Schedule;
}

// How one operator call is cut into work. Every operator has the same life cycle:
//
//   check(op)                  throws Error if the call is not valid
//   plan(op, platform)         checks it and makes a Plan
//   run(op, plan, workspace)   checks it and computes, without allocating
//
// A plan holds no pointer to a tensor. It serves every call with the same shapes, dtypes and lengths,
// such as all the layers of one step; `run` refuses any other. Plans are immutable and cheap to copy.
// Concurrent runs may share a plan, but not a workspace.
class ATTNKIT_API Plan {
 public:
  explicit Plan(std::shared_ptr<const detail::Schedule> schedule);

  // The workspace that `run` needs. It may have any alignment and contents.
  size_t workspace_bytes() const;
  // Small calls use fewer threads than the platform has.
  int threads() const;
  // The phases and their work items, for people to read.
  std::string describe() const;

  const detail::Schedule& schedule() const { return *schedule_; }

 private:
  std::shared_ptr<const detail::Schedule> schedule_;
};

}  // namespace attnkit
