#include "cpu/runtime/cpu_features.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace attnkit::cpu {

#if defined(__x86_64__)

namespace {

bool may_use_tiles() {
#ifdef __linux__
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned registers[4] = {};
  __get_cpuid_count(7, 0, &registers[0], &registers[1], &registers[2], &registers[3]);
  // Linux before 5.16 refuses, and so does any while a thread has a signal stack too small for the tiles.
  constexpr int64_t kRequestPermission = 0x1023;
  constexpr int64_t kTileData = 18;
  return (registers[3] & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

bool has_extensions_of(Isa isa) {
  if (isa == Isa::kAvx2) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::kAvx512) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
  if (isa == Isa::kAvx512Bf16)
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  return isa == Isa::kAmx && may_use_tiles();
}

#elif defined(__aarch64__) && defined(__linux__)

bool has_extensions_of(Isa isa) {
  // Linux's bits, which the headers of older C libraries lack.
  const auto has = [](uint64_t word, int bit) { return (getauxval(word) >> bit & 1) != 0; };
  if (isa == Isa::kNeonDot) return has(AT_HWCAP, 20);
  if (isa == Isa::kNeonBf16) return has(AT_HWCAP2, 14);
  if (isa == Isa::kNeonMmla) return has(AT_HWCAP2, 13);
  return isa == Isa::kNeon;
}

#elif defined(__aarch64__) && defined(__APPLE__)

bool has_extensions_of(Isa isa) {
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  if (isa == Isa::kNeonDot) return has("hw.optional.arm.FEAT_DotProd");
  if (isa == Isa::kNeonBf16) return has("hw.optional.arm.FEAT_BF16");
  if (isa == Isa::kNeonMmla) return has("hw.optional.arm.FEAT_I8MM");
  return isa == Isa::kNeon;
}

#else

bool has_extensions_of(Isa isa) { return isa == Isa::kNeon; }

#endif

bool streams_faster_into_level_1() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace attnkit::cpu
