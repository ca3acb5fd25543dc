#pragma once

#include "arguments.h"
#include "attnkit/attnkit.h"

namespace attnkit::python {

// This machine, on the instruction set that a test may have forced.
Platform platform_with(int threads);

template <class Op>
void launch(void (*function)(const Op&, const Platform&), const Op& op, const Arguments& arguments) {
  const Platform platform = platform_with(arguments.threads());
  const nb::gil_scoped_release released;
  function(op, platform);
}

void add_serving_operators(nb::module_& m);
void add_training_operators(nb::module_& m);

}  // namespace attnkit::python
