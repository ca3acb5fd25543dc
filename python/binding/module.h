#pragma once

#include "arguments.h"
#include "attnkit/attnkit.h"
#include "gpu.h"

namespace attnkit::python {

// This machine, on the instruction set that a test may have forced.
Platform platform_with(int threads);

// Set only inside _core.plan_of, where a call is planned for this many threads and not run.
struct PlanRequest {
  int threads;
  std::optional<Plan> plan;
};
extern thread_local PlanRequest* plan_request;

template <class Op>
void launch(void (*function)(const Op&, const Platform&), const Op& op, const Arguments& arguments) {
  if (arguments.gpu()) return launch_on_gpu(&op, *arguments.gpu());
  if (plan_request != nullptr) {
    plan_request->plan = plan(op, platform_with(plan_request->threads));
    return;
  }
  const Platform platform = platform_with(arguments.threads());
  const nb::gil_scoped_release released;
  function(op, platform);
}

void add_ascend_contracts(nb::module_& m);
void add_planning(nb::module_& m);
void add_serving_operators(nb::module_& m);
void add_training_operators(nb::module_& m);

}  // namespace attnkit::python
