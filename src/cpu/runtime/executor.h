#pragma once

// Runs a schedule's items on OpenMP's threads.

#include <vector>

#include "core/workers.h"
#include "cpu/runtime/kernel_table.h"
#include "cpu/runtime/workspace.h"

namespace attnkit::cpu {

// Returns how many of the wanted threads to use. That is no more than the cores that this thread may run on:
// any beyond them would spin at each barrier while the one that they wait for cannot run. Nor is it more than
// can be started. It makes a system call.
int usable_threads(int wanted);

// Ends the calling thread's OpenMP pool, so that the child of the fork that follows can start its own. After
// any other fork, the thread that made it works alone in the child.
void release_threads_for_fork();

using TaskFunction = detail::FunctionRef<const Task&>;

void execute(const Schedule& schedule, const Workspace& workspace, TaskFunction function);

// The seconds that each item of each phase took.
using ItemTimes = std::vector<std::vector<double>>;

// The same on the calling thread alone, for the benchmark.
ItemTimes execute_and_time(const Schedule& schedule, const Workspace& workspace, TaskFunction function);

// Lends this many threads to an operator's checks.
detail::Workers workers_of(int threads);

}  // namespace attnkit::cpu
