#pragma once

#include "cpu/runtime/kernel_table.h"

namespace attnkit::cpu {

// Runs the task, and returns true, if its phase is one of those for the mask's gradient.
bool run_mask_phase(const detail::MaskGradient& gradient, const BackwardSchedule& schedule, const Task& task);

}  // namespace attnkit::cpu
