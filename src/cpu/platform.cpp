#include "attnkit/platform.h"

#include <omp.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include "cpu/kernels.h"

namespace attnkit {
namespace {

constexpr Isa kAllIsas[] = {Isa::kPortable, Isa::kAvx2, Isa::kAvx512, Isa::kAvx512Bf16};

// Null if this build or this CPU lacks the instruction set.
const cpu::Kernels* find_kernels(Isa isa) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool dots = avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  if (isa == Isa::kAvx512Bf16 && dots) return &cpu::avx512bf16::kKernels;
  if (isa == Isa::kAvx512 && avx512) return &cpu::avx512::kKernels;
  if (isa == Isa::kAvx2 && avx2) return &cpu::avx2::kKernels;
#endif
  return isa == Isa::kPortable ? &cpu::portable::kKernels : nullptr;
}

Isa best_isa() {
  const char* variable = std::getenv("ATTNKIT_ISA");
  const std::string_view cap = variable != nullptr ? variable : "";
  if (cap == "neon") return Isa::kPortable;  // which compiles to NEON on Arm
  Isa best = Isa::kPortable;
  for (const Isa isa : kAllIsas) {
    if (find_kernels(isa) != nullptr) best = isa;
    if (cap == name_of(isa)) return best;
  }
  if (cap.empty()) return best;
  throw Error("ATTNKIT_ISA is '" + std::string(cap) +
              "', but needs to be portable, avx2, avx512, avx512bf16 or neon");
}

Platform detect() {
  Platform platform{.isa = best_isa()};
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) platform.fast_memory_bytes = bytes;
#endif
  return platform;
}

}  // namespace

std::string_view name_of(Isa isa) {
  switch (isa) {
    case Isa::kPortable: return "portable";
    case Isa::kAvx2: return "avx2";
    case Isa::kAvx512: return "avx512";
    case Isa::kAvx512Bf16: return "avx512bf16";
  }
  return "unknown";
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
  for (const Isa isa : kAllIsas) {
    if (find_kernels(isa) != nullptr) isas.push_back(isa);
  }
  return isas;
}

Platform Platform::host(int threads) {
  static const Platform detected = detect();
  Platform platform = detected;
  platform.threads = threads > 0 ? threads : omp_get_max_threads();
  return platform;
}

std::string_view version() { return ATTNKIT_VERSION; }

const cpu::Kernels& cpu::kernels_for(Isa isa) {
  if (const Kernels* kernels = find_kernels(isa)) return *kernels;
  throw Error("platform.isa is " + std::string(name_of(isa)) + ", but needs to be one that this CPU has");
}

}  // namespace attnkit
