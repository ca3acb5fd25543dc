#pragma once

#include "cpu/runtime/kernel_table.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Each operator's kernel specialises these two for its problem. A problem that lacks one fails to link.

template <class Problem>
void run_task(const Problem& problem, const ScheduleOf<Problem>& schedule, const Task& task);

template <class Problem>
void reserve_workspace(const Problem& problem, ScheduleOf<Problem>& schedule);

float read_memory(const std::byte* memory, size_t bytes);
double multiply_in_registers(DType dtype, int64_t steps);
bool passes_self_check();

}  // namespace attnkit::cpu::ATTNKIT_ISA
