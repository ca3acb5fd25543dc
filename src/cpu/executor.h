#pragma once

// Runs a schedule's items on OpenMP's threads.

#include <span>

#include "cpu/kernels.h"

namespace attnkit::cpu {

// No more than the cores that this thread may run on: any beyond them would spin at each barrier while the
// one that they wait for cannot run. Nor more than can be started. It makes a system call.
int usable_threads(int wanted);

// Ends the calling thread's OpenMP pool, so that the child of the fork that follows can start its own. After
// any other fork, the thread that made it works alone in the child.
void release_threads_for_fork();

using TaskFunction = void (*)(const void* context, const Task& task);

// `workspace` has the plan's workspace_bytes.
void execute(const detail::Schedule& schedule, std::span<std::byte> workspace, TaskFunction function,
             const void* context);

template <class Body>
void execute(const detail::Schedule& schedule, std::span<std::byte> workspace, const Body& body) {
  const auto call = [](const void* context, const Task& task) { (*static_cast<const Body*>(context))(task); };
  execute(schedule, workspace, call, &body);
}

// Memory for the one-call forms. Each thread keeps its own between calls, because faulting in fresh
// pages would cost a short call more than its arithmetic.
class ThreadWorkspace {
 public:
  explicit ThreadWorkspace(size_t bytes);
  ThreadWorkspace(const ThreadWorkspace&) = delete;
  ThreadWorkspace& operator=(const ThreadWorkspace&) = delete;
  ~ThreadWorkspace();

  std::span<std::byte> memory() const { return memory_; }

 private:
  std::span<std::byte> memory_;
};

// Gives the calling thread's workspace, and the allocator's free memory, back to the system.
void release_memory();

}  // namespace attnkit::cpu
