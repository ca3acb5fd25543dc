// What Python can ask of a plan. operators.cpp makes and runs them.

#include "plans.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cpu/schedule/schedule.h"

namespace attnkit::python {
namespace {

const cpu::Schedule& cpu_schedule(const OwnedPlan& self) {
  if (!self.memory.is_none()) throw nb::value_error("a plan for a GPU has no schedule for the CPU's threads");
  return cpu::schedule_of(self.plan);
}

std::vector<std::pair<std::string_view, int64_t>> phases(const OwnedPlan& self) {
  std::vector<std::pair<std::string_view, int64_t>> names_and_items;
  for (const cpu::Phase& phase : cpu_schedule(self).phases) {
    names_and_items.emplace_back(phase.name, phase.items);
  }
  return names_and_items;
}

}  // namespace

void add_plans(nb::module_& m) {
  nb::class_<OwnedPlan>(m, "Plan")
      .def_ro("memory", &OwnedPlan::memory)
      .def("workspace_bytes", [](const OwnedPlan& self) { return self.plan.workspace_bytes(); })
      .def("threads", [](const OwnedPlan& self) { return self.plan.threads(); })
      .def("describe", [](const OwnedPlan& self) { return self.plan.describe(); })
      .def("phases", phases)
      .def("cost_of_threads", [](const OwnedPlan& self) { return cpu_schedule(self).cost_of_threads(); });
}

}  // namespace attnkit::python
