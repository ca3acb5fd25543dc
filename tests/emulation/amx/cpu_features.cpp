// The stand-in's CPU claims every instruction set. Only the tests of amx may run on it.

#include "cpu/runtime/cpu_features.h"

namespace attnkit::cpu {

bool has_extensions_of(Isa /*isa*/) { return true; }

bool streams_faster_into_level_1() { return false; }

}  // namespace attnkit::cpu
