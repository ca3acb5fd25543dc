#pragma once

#include "attnkit/plan.h"
#include "module.h"

namespace attnkit::python {

// _core.Plan, which attnkit.Plan wraps.
struct OwnedPlan {
  Plan plan;
  nb::object memory = nb::none();  // on a GPU, the tensor that holds the plan's lists
};

}  // namespace attnkit::python
