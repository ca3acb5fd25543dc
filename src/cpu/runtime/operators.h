#pragma once

// The forms of a call that the Python binding needs besides the public ones. Each exists for every operator.

#include "cpu/runtime/executor.h"

namespace attnkit::cpu {

// As `run`, in the workspace that the calling thread keeps.
template <class Op>
void run_in_kept_workspace(const Op& op, const Plan& plan);

// The same on the calling thread alone, which times each item.
template <class Op>
ItemTimes time_items(const Op& op, const Plan& plan);

}  // namespace attnkit::cpu
