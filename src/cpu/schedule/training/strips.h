#pragma once

// Cuts dense attention's backward pass into StripItems. Both take a schedule that has its sequences and
// threads.

#include "cpu/schedule/training/attention_grad.h"

namespace attnkit::cpu {

// Whether the blocks would leave many threads idle, and the scores' gradients fit the workspace.
bool takes_strips(const AttentionGradProblem& problem, const AttentionGradSchedule& schedule);

void add_strips(const AttentionGradProblem& problem, AttentionGradSchedule& schedule);

}  // namespace attnkit::cpu
