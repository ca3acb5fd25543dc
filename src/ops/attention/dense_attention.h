#pragma once

#include "attnkit/attention.h"
#include "ops/attention/problem.h"

namespace attnkit::detail {

AttentionProblem make_problem(const Attention& op, Memory memory = Memory::kHost);
AttentionGradProblem make_problem(const AttentionGrad& op, Memory memory = Memory::kHost);

}  // namespace attnkit::detail
