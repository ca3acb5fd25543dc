#pragma once

#include "attnkit/platform.h"

namespace attnkit::cpu {

// Whether the CPU has what this instruction set adds to the one that it extends, and the system lets the
// process use it. For AMX that means asking Linux, after which the process's signal stacks have to be 8 KiB
// larger.
bool has_extensions_of(Isa isa);

// Whether a stream from memory should be prefetched into level 1. On AMD's Zen 5 that makes decode up to a
// fifth faster. Intel's cores keep far more lines in flight towards level 2.
bool streams_faster_into_level_1();

}  // namespace attnkit::cpu
