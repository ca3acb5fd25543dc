#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "attnkit/export.h"

namespace attnkit {

enum class Isa : uint8_t {
  kPortable,
  kAvx2,
  kAvx512,
  kAvx512Bf16,
  kNeon,
  kNeonDot,
  kNeonBf16,
  kAmx,
  kNeonMmla
};

// The name that ATTNKIT_ISA takes.
ATTNKIT_API std::string_view name_of(Isa isa);

// The instruction sets that this build has and this CPU runs, slowest first.
ATTNKIT_API std::vector<Isa> supported_isas();

// The last of those, unless the environment variable ATTNKIT_ISA caps it.
ATTNKIT_API Isa best_isa();

// What a plan is made for. Only `isa` has any effect on the bits of a result.
struct ATTNKIT_API Platform {
  // This machine, with `threads` threads (0 for OpenMP's default). A run starts no more than the cores that
  // it may use.
  static Platform host(int threads = 0);

  Isa isa = best_isa();
  int threads = 1;
  int64_t fast_memory_bytes = 1 << 20;  // one core's level 2 cache
};

// The library's version, as "major.minor.patch".
ATTNKIT_API std::string_view version();

}  // namespace attnkit
