#include "cpu/runtime/executor.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <array>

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

// What is known of the pool that OpenMP keeps for the calling thread.
struct Pool {
  int largest_team = 1;
  bool released_for_fork = false;
  bool lost = false;  // it stayed in the parent process, and OpenMP would wait for it for ever
};
thread_local Pool pool;

void after_fork_in_parent() { pool.released_for_fork = false; }
void after_fork_in_child() { pool = {.lost = !pool.released_for_fork}; }
[[maybe_unused]] const int fork_handlers = pthread_atfork(nullptr, after_fork_in_parent, after_fork_in_child);

// OpenMP ends the process if a cap on memory leaves no room for a thread's stack, so we try first.
bool can_start(int count) {
  const auto do_nothing = [](void*) -> void* { return nullptr; };
  std::array<pthread_t, 1024> threads{};  // each keeps its stack until it is joined
  count = std::min<int>(count, threads.size());
  int started = 0;
  while (started < count && pthread_create(&threads[started], nullptr, do_nothing, nullptr) == 0) ++started;
  for (int index = 0; index < started; ++index) pthread_join(threads[index], nullptr);
  return started == count;
}

}  // namespace

int usable_threads(int wanted) {
  if (wanted <= 1 || pool.lost) return 1;
  const int threads = std::min(wanted, omp_get_num_procs());
  if (threads > pool.largest_team && !can_start(threads - 1)) return pool.largest_team;
  pool.largest_team = std::max(pool.largest_team, threads);
  return threads;
}

void release_threads_for_fork() {
  if (!pool.lost && omp_pause_resource_all(omp_pause_soft) == 0) pool = {.released_for_fork = true};
}

void execute(const Schedule& schedule, std::span<std::byte> workspace, TaskFunction function,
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
      const int64_t items = schedule.phases[phase].items;
      if (items <= threads) {
        // An item goes to the same thread as in the last call, whose cache may still hold its memory.
#pragma omp for schedule(static) nowait
        for (int64_t item = 0; item < items; ++item) function(context, {phase, item, shared, own});
        continue;
      }
#pragma omp for schedule(dynamic) nowait
      for (int64_t item = 0; item < items; ++item) function(context, {phase, item, shared, own});
    }
  }
}

}  // namespace attnkit::cpu
