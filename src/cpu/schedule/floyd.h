#pragma once

#include <memory>

#include "cpu/schedule/tiled.h"
#include "ops/floyd/floyd_attention.h"

namespace attnkit::cpu {

// The schedule has one phase, whose items are [batch and head][tile of n][tile of m].
std::shared_ptr<TiledSchedule> make_schedule(const detail::FloydProblem& problem, const Platform& platform);
std::shared_ptr<GradientSchedule> make_schedule(const detail::FloydGradProblem& problem,
                                                const Platform& platform);

}  // namespace attnkit::cpu
