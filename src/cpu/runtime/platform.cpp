#include "attnkit/platform.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "cpu/runtime/kernel_table.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): a namespace's name
#define ATTNKIT_DECLARE_KERNELS(isa) \
  namespace attnkit::cpu::isa {      \
  extern const Kernels kKernels;     \
  }
ATTNKIT_DECLARE_KERNELS(portable)
ATTNKIT_DECLARE_KERNELS(avx2)
ATTNKIT_DECLARE_KERNELS(avx512)
ATTNKIT_DECLARE_KERNELS(avx512bf16)
ATTNKIT_DECLARE_KERNELS(neon)
ATTNKIT_DECLARE_KERNELS(neondot)
ATTNKIT_DECLARE_KERNELS(neonbf16)

namespace attnkit {
namespace {

struct IsaEntry {
  std::string_view name;
  Isa isa;
  Isa extends;
};

// Each family from its slowest to its fastest.
constexpr IsaEntry kIsas[] = {
    {"portable", Isa::kPortable, Isa::kPortable}, {"avx2", Isa::kAvx2, Isa::kPortable},
    {"avx512", Isa::kAvx512, Isa::kAvx2},         {"avx512bf16", Isa::kAvx512Bf16, Isa::kAvx512},
    {"neon", Isa::kNeon, Isa::kPortable},         {"neondot", Isa::kNeonDot, Isa::kNeon},
    {"neonbf16", Isa::kNeonBf16, Isa::kNeonDot}};

// Null if this build or this CPU lacks the instruction set.
const cpu::Kernels* find_kernels(Isa isa) {
#if defined(__x86_64__) && !defined(ATTNKIT_PORTABLE_ONLY)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool dots = avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  if (isa == Isa::kAvx512Bf16 && dots) return &cpu::avx512bf16::kKernels;
  if (isa == Isa::kAvx512 && avx512) return &cpu::avx512::kKernels;
  if (isa == Isa::kAvx2 && avx2) return &cpu::avx2::kKernels;
#elif defined(__aarch64__) && !defined(ATTNKIT_PORTABLE_ONLY)
#ifdef __linux__
  const bool dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  const bool bf16 = dot && (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
  if (isa == Isa::kNeonBf16 && bf16) return &cpu::neonbf16::kKernels;
  if (isa == Isa::kNeonDot && dot) return &cpu::neondot::kKernels;
#endif
  if (isa == Isa::kNeon) return &cpu::neon::kKernels;
#endif
  return isa == Isa::kPortable ? &cpu::portable::kKernels : nullptr;
}

Isa choose_isa() {
  const char* variable = std::getenv("ATTNKIT_ISA");
  const std::string_view cap = variable != nullptr ? variable : "";
  if (cap.empty()) return supported_isas().back();
  const IsaEntry* entry = std::ranges::find(kIsas, cap, &IsaEntry::name);
  if (entry == std::end(kIsas)) {
    std::string message = "ATTNKIT_ISA is '" + std::string(cap) + "', but needs to be one of";
    for (const IsaEntry& known : kIsas) message.append(&known == kIsas ? " " : ", ").append(known.name);
    throw Error(message);
  }
  while (find_kernels(entry->isa) == nullptr)
    entry = std::ranges::find(kIsas, entry->extends, &IsaEntry::isa);
  return entry->isa;
}

Platform detect() {
  Platform platform;
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) platform.fast_memory_bytes = bytes;
#endif
  return platform;
}

}  // namespace

std::string_view name_of(Isa isa) {
  const IsaEntry* entry = std::ranges::find(kIsas, isa, &IsaEntry::isa);
  return entry != std::end(kIsas) ? entry->name : "unknown";
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
  for (const IsaEntry& entry : kIsas) {
    if (find_kernels(entry.isa) != nullptr) isas.push_back(entry.isa);
  }
  return isas;
}

Isa best_isa() {
  static const Isa isa = choose_isa();
  return isa;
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
