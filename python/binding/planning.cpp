// What `attnkit plan` shows of this CPU.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cpu/schedule/schedule.h"
#include "module.h"

namespace attnkit::python {

thread_local PlanRequest* plan_request = nullptr;

namespace {

// `call` calls one operator.
nb::dict plan_of(const nb::callable& call, int threads) {
  PlanRequest request{threads, {}};
  plan_request = &request;
  const nb::object result = nb::steal(PyObject_CallNoArgs(call.ptr()));
  plan_request = nullptr;
  if (!result.is_valid()) throw nb::python_error();
  if (!request.plan) throw nb::value_error("plan_of: no operator was called");

  const cpu::Schedule& schedule = cpu::schedule_of(*request.plan);
  std::vector<std::pair<std::string_view, int64_t>> phases;
  phases.reserve(schedule.phases.size());
  for (const cpu::Phase& phase : schedule.phases) phases.emplace_back(phase.name, phase.items);
  nb::dict plan;
  plan["workspace"] = request.plan->workspace_bytes();
  plan["phases"] = phases;
  plan["work"] = schedule.cost_of_threads();
  return plan;
}

}  // namespace

void add_planning(nb::module_& m) { m.def("plan_of", plan_of); }

}  // namespace attnkit::python
