#include "cpu/executor.h"

#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <memory>

#ifdef __GLIBC__
#include <malloc.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace attnkit::cpu {
namespace {

// Rounds to nearest and flushes subnormals, whatever mode the thread was in. Small softmax weights make
// subnormal products, which some CPUs take a hundred times longer over.
class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
#ifdef __x86_64__
  FloatMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | kDenormalsAreZero); }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kDenormalsAreZero = 0x40;
  unsigned saved_ = _mm_getcsr();
#elif defined(__aarch64__)
  FloatMode() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    set(kFlushToZero);
  }
  ~FloatMode() { set(saved_); }

 private:
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

  static constexpr uint64_t kFlushToZero = 1 << 24;
  uint64_t saved_ = 0;
#else
  FloatMode() = default;
#endif
};

struct KeptMemory {
  std::unique_ptr<std::byte[]> bytes;
  size_t size = 0;
};
thread_local KeptMemory kept;

// Fewer faults and fewer misses in the TLB. It is only advice, so its result does not matter.
void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, memory, bytes) != nullptr) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace

int usable_threads(int wanted) { return wanted > 1 ? std::min(wanted, omp_get_num_procs()) : 1; }

void execute(const detail::Schedule& schedule, std::span<std::byte> workspace, TaskFunction function,
             const void* context) {
  std::byte* shared =
      workspace.data() + (-reinterpret_cast<uintptr_t>(workspace.data()) % detail::kCacheLine);
  std::byte* scratch = shared + schedule.shared_bytes;
  const auto phases = static_cast<int>(schedule.phases.size());
  const int threads = usable_threads(schedule.threads);
  if (threads == 1) {
    [[maybe_unused]] const FloatMode mode;
    for (int phase = 0; phase < phases; ++phase) {
      for (int64_t item = 0; item < schedule.phases[phase].items; ++item) {
        function(context, {phase, item, shared, scratch});
      }
    }
    return;
  }
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const FloatMode mode;
    std::byte* own = scratch + omp_get_thread_num() * schedule.scratch_bytes;
    for (int phase = 0; phase < phases; ++phase) {
      if (phase > 0) {
#pragma omp barrier
      }
#pragma omp for schedule(dynamic) nowait
      for (int64_t item = 0; item < schedule.phases[phase].items; ++item) {
        function(context, {phase, item, shared, own});
      }
    }
  }
}

ThreadWorkspace::ThreadWorkspace(size_t bytes) {
  if (bytes > kept.size) {
    kept = {};
    kept = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};
    ask_for_huge_pages(kept.bytes.get(), bytes);
  }
  memory_ = {kept.bytes.get(), bytes};
}

ThreadWorkspace::~ThreadWorkspace() {
  constexpr size_t kMostKept = size_t{64} << 20;
  if (kept.size > kMostKept) kept = {};
}

void release_memory() {
  kept = {};
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace attnkit::cpu
