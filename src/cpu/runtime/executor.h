#pragma once

// Runs a schedule's items on OpenMP's threads.

#include <span>

#include "cpu/runtime/kernel_table.h"

namespace attnkit::cpu {

// Returns how many of the wanted threads to use. That is no more than the cores that this thread may run on:
// any beyond them would spin at each barrier while the one that they wait for cannot run. Nor is it more than
// can be started. It makes a system call.
int usable_threads(int wanted);

// Ends the calling thread's OpenMP pool, so that the child of the fork that follows can start its own. After
// any other fork, the thread that made it works alone in the child.
void release_threads_for_fork();

using TaskFunction = void (*)(const void* context, const Task& task);

// `workspace` has the plan's workspace_bytes.
void execute(const Schedule& schedule, std::span<std::byte> workspace, TaskFunction function,
             const void* context);

template <class Body>
void execute(const Schedule& schedule, std::span<std::byte> workspace, const Body& body) {
  const auto call = [](const void* context, const Task& task) { (*static_cast<const Body*>(context))(task); };
  execute(schedule, workspace, call, &body);
}

}  // namespace attnkit::cpu
