#pragma once

#include <nanobind/nanobind.h>

#include "attnkit/platform.h"

namespace attnkit::python {

namespace nb = nanobind;

// This machine, on the instruction set that a test may have forced.
Platform platform_with(int threads);

void add_ascend_contracts(nb::module_& m);
void add_direct_calls(nb::module_& m);
void add_operators(nb::module_& m);
void add_plans(nb::module_& m);

}  // namespace attnkit::python
