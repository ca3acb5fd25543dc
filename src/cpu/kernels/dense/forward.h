#pragma once

#include "cpu/kernels/base.h"
#include "cpu/schedule/attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Runs an item of dense attention that takes the panel path. Without an item it only takes its memory.
void attend_in_panels(const AttentionProblem& problem, const AttentionSchedule& schedule,
                      const AttentionItem* item, Arena& arena);

}  // namespace attnkit::cpu::ATTNKIT_ISA
