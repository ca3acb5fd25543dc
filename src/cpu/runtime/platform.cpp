#include "attnkit/platform.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>

#include "cpu/runtime/cpu_features.h"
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
ATTNKIT_DECLARE_KERNELS(amx)
ATTNKIT_DECLARE_KERNELS(neon)
ATTNKIT_DECLARE_KERNELS(neondot)
ATTNKIT_DECLARE_KERNELS(neonbf16)
ATTNKIT_DECLARE_KERNELS(neonmmla)

#if defined(__x86_64__) && !defined(ATTNKIT_PORTABLE_ONLY)
#define ATTNKIT_ON_X86(isa) &cpu::isa::kKernels
#else
#define ATTNKIT_ON_X86(isa) nullptr
#endif
#if defined(__aarch64__) && !defined(ATTNKIT_PORTABLE_ONLY)
#define ATTNKIT_ON_ARM(isa) &cpu::isa::kKernels
#else
#define ATTNKIT_ON_ARM(isa) nullptr
#endif

namespace attnkit {
namespace {

struct IsaEntry {
  std::string_view name;
  Isa isa;
  Isa extends;
  const cpu::Kernels* kernels;  // null if this build lacks them
};

// Each family from its slowest to its fastest.
constexpr IsaEntry kIsas[] = {{"portable", Isa::kPortable, Isa::kPortable, &cpu::portable::kKernels},
                              {"avx2", Isa::kAvx2, Isa::kPortable, ATTNKIT_ON_X86(avx2)},
                              {"avx512", Isa::kAvx512, Isa::kAvx2, ATTNKIT_ON_X86(avx512)},
                              {"avx512bf16", Isa::kAvx512Bf16, Isa::kAvx512, ATTNKIT_ON_X86(avx512bf16)},
                              {"amx", Isa::kAmx, Isa::kAvx512Bf16, ATTNKIT_ON_X86(amx)},
                              {"neon", Isa::kNeon, Isa::kPortable, ATTNKIT_ON_ARM(neon)},
                              {"neondot", Isa::kNeonDot, Isa::kNeon, ATTNKIT_ON_ARM(neondot)},
                              {"neonbf16", Isa::kNeonBf16, Isa::kNeonDot, ATTNKIT_ON_ARM(neonbf16)},
                              {"neonmmla", Isa::kNeonMmla, Isa::kNeonBf16, ATTNKIT_ON_ARM(neonmmla)}};

const cpu::Kernels* find_kernels(Isa isa);

bool is_usable(const IsaEntry& entry) {
  if (entry.isa == Isa::kPortable) return true;
  if (entry.kernels == nullptr || find_kernels(entry.extends) == nullptr ||
      !cpu::has_extensions_of(entry.isa))
    return false;
  if (entry.kernels->self_check == nullptr || entry.kernels->self_check()) return true;
  std::fprintf(stderr, "attnkit: the %s kernels failed their self-check, so the %s ones take their place\n",
               entry.name.data(), name_of(entry.extends).data());
  return false;
}

// Null if this build or this CPU lacks the instruction set. Each is tried once, and only when it is asked
// for.
const cpu::Kernels* find_kernels(Isa isa) {
  static struct {
    std::once_flag tried;
    bool is_usable = false;
  } results[std::size(kIsas)];
  const IsaEntry* entry = std::ranges::find(kIsas, isa, &IsaEntry::isa);
  if (entry == std::end(kIsas)) return nullptr;
  auto& result = results[entry - kIsas];
  std::call_once(result.tried, [&] { result.is_usable = is_usable(*entry); });
  return result.is_usable ? entry->kernels : nullptr;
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
