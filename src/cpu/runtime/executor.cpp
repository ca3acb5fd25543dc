#include "cpu/runtime/executor.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "cpu/runtime/redzones.h"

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

// The team has the platform's size however few of its threads have work. libgomp would end the others, and
// PyTorch's next operator would have to start them again.
void run_phases(std::span<const Phase> phases, int threads, int platform_threads, const Workspace& workspace,
                TaskFunction function) {
  const int team = threads > 1 ? usable_threads(platform_threads) : 1;
  if (team == 1) {
    [[maybe_unused]] const FloatMode mode;
    for (int phase = 0; phase < std::ssize(phases); ++phase) {
      for (int64_t item = 0; item < phases[phase].items; ++item)
        function({phase, item, workspace.shared, workspace.scratch});
    }
    return;
  }
  // The phases use the two in turn, so that each is cleared while no thread needs it.
  struct alignas(kCacheLine) {
    std::atomic<int64_t> items = 0;
  } taken[2];
#pragma omp parallel num_threads(team)
  {
    [[maybe_unused]] const FloatMode mode;
    const int thread = omp_get_thread_num();
    const int workers = std::min(threads, omp_get_num_threads());
    for (int phase = 0; phase < std::ssize(phases); ++phase) {
      if (phase > 0) {
#pragma omp barrier
      }
      if (thread == 0) taken[(phase + 1) % 2].items.store(0, std::memory_order_relaxed);
      // A thread's first item is the same as in the last call, so its cache may still hold that memory.
      const int64_t items = phases[phase].items;
      for (int64_t item = thread; thread < workers && item < items;) {
        function({phase, item, workspace.shared, workspace.scratch_of(thread)});
        item =
            workers + (items > workers ? taken[phase % 2].items.fetch_add(1, std::memory_order_relaxed) : 0);
      }
    }
  }
}

void clear_redzones(const Schedule& schedule, const Workspace& workspace) {
  cpu::clear_redzones(workspace.shared, schedule.shared_bytes);
  cpu::clear_redzones(workspace.scratch, schedule.threads * workspace.scratch_stride);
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
#ifdef KMP_VERSION_MAJOR
  // LLVM's OpenMP starts a new pool in the child by itself, and a pause there would reach every thread's
  // pool.
  pool.released_for_fork = !pool.lost;
#else
  if (!pool.lost && omp_pause_resource_all(omp_pause_soft) == 0) pool = {.released_for_fork = true};
#endif
}

void execute(const Schedule& schedule, const Workspace& workspace, TaskFunction function) {
  run_phases(schedule.phases, schedule.threads, schedule.platform.threads, workspace, function);
  clear_redzones(schedule, workspace);
}

ItemTimes execute_and_time(const Schedule& schedule, const Workspace& workspace, TaskFunction function) {
  ItemTimes times;
  for (const Phase& phase : schedule.phases) times.emplace_back(phase.items);
  run_phases(schedule.phases, 1, 1, workspace, [&](const Task& task) {
    const auto start = std::chrono::steady_clock::now();
    function(task);
    times[task.phase][task.item] =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
  clear_redzones(schedule, workspace);
  return times;
}

detail::Workers workers_of(int threads) {
  return {threads, [](const detail::Workers& self, int parts, detail::FunctionRef<int> body) {
            const Phase phase{"check", parts};
            run_phases({&phase, 1}, parts, self.threads, {},
                       [&](const Task& task) { body(static_cast<int>(task.item)); });
          }};
}

}  // namespace attnkit::cpu
