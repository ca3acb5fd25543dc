#pragma once

#include "cpu/kernels/base.h"
#include "cpu/schedule/attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Takes from the arena what the panel path would, if any item has that path.
void take_panel_memory(const AttentionProblem& problem, const AttentionSchedule& schedule, Arena& arena);

// Runs an item of dense attention on the panel path. It writes the results, or else its KV split's `states`.
void attend_in_panels(const AttentionProblem& problem, const AttentionSchedule& schedule,
                      const AttentionItem& item, Arena& arena, float* states);

}  // namespace attnkit::cpu::ATTNKIT_ISA
