#pragma once

// The two rates that bound every kernel, for the benchmark. Each is one timed pass on all the platform's
// threads.

#include <span>

#include "attnkit/platform.h"
#include "attnkit/tensor.h"

namespace attnkit::cpu {

double measure_bytes_per_second(std::span<const std::byte> memory, const Platform& platform);
double measure_operations_per_second(DType dtype, const Platform& platform);

}  // namespace attnkit::cpu
