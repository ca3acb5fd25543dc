#pragma once

#include "cuda/runtime/launcher.h"
#include "ops/problems.h"

namespace attnkit::cuda {

// Queues the kernels of a call whose shapes and dtypes are checked. Each operator's file specialises it, and
// a problem that has no specialisation fails to link.
template <class Problem>
void launch(const Problem& problem, Launcher& launcher);

}  // namespace attnkit::cuda
