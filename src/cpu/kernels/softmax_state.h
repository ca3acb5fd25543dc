#pragma once

#include <cfloat>

#include "cpu/kernels/base.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Starting from the lowest float, not -inf, spares every exp(score - max) a test for inf - inf.
inline constexpr float kNoMaximum = -FLT_MAX;

// Attention of one row over some keys: with w = exp(score - max), `sum` adds up w and `output` adds up
// w * value. They stay apart because a log-sum-exp would lose the sum beside a huge finite mask.
struct SoftmaxState {
  float* output;  // a whole number of vectors
  float max;
  float sum;  // 0 if no key was visible

  void merge(const SoftmaxState& other, int channels) {
    const float joint_max = max > other.max ? max : other.max;
    const Vec own_share = exp(splat(max - joint_max));
    const Vec other_share = exp(splat(other.max - joint_max));
    for (int c = 0; c < channels; c += kLanes) {
      const Vec own = load(output + c) * own_share;
      store(output + c, other.output != nullptr ? fma(load(other.output + c), other_share, own) : own);
    }
    sum = sum * own_share[0] + other.sum * other_share[0];
    max = joint_max;
  }

  // A sink is one more logit, with no value.
  void add_sink(float logit, int channels) { merge({nullptr, logit, 1}, channels); }

  void normalize(int channels) const {
    for (int c = 0; c < channels; c += kLanes) store(output + c, sum == 0 ? Vec{} : load(output + c) / sum);
  }

  float log_sum_exp() const { return max + __builtin_logf(sum); }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
