#pragma once

#include "cpu/kernels/base.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using detail::kNoMaximum;

// A score this far below its row's maximum has a weight of exactly 0.
inline constexpr float kUnderflow = -110;

// What two states are multiplied by when they merge, lane by lane. A maximum may also be -inf.
struct MergeShares {
  MergeShares(Vec first_max, Vec second_max)
      : joint_max(max(max(first_max, second_max), splat(kNoMaximum))),
        first(exp(first_max - joint_max)),
        second(exp(second_max - joint_max)) {}

  Vec joint_max;
  Vec first;
  Vec second;
};

// One row's online-softmax state after some keys: with w = exp(score - max), `sum` adds up w and `output`
// adds up w * value. They stay apart because a log-sum-exp would lose the sum beside a huge finite mask.
struct SoftmaxState {
  float* output;  // padded to whole vectors
  float max;
  float sum;  // 0 if no key was visible

  void merge(const SoftmaxState& other, int channels) {
    const MergeShares shares(splat(max), splat(other.max));
    // A share of 0 also clears what is not finite, since all its weights have become 0.
    float* own = output;
    const float* others = shares.second[0] != 0 ? other.output : nullptr;
    for (int c = 0; c < channels; c += kLanes) {
      const Vec kept = shares.first != 0 ? load(own + c) * shares.first : Vec{};
      store(own + c, others != nullptr ? fma(load(others + c), shares.second, kept) : kept);
    }
    sum = sum * shares.first[0] + other.sum * shares.second[0];
    max = shares.joint_max[0];
  }

  // A sink is one more logit, with no value.
  void add_sink(float logit, int channels) { merge({nullptr, logit, 1}, channels); }

  // Takes an output that was added up with rounded weights, whose sum is given, to the scale of the exact
  // ones.
  void adjust_to(float rounded_sum, int channels) const {
    const float factor = rounded_sum == 0 ? 1 : sum / rounded_sum;
    for (int c = 0; c < channels; c += kLanes) store(output + c, load(output + c) * factor);
  }

  void normalize(int channels) const {
    const SoftmaxState own = *this;  // the copy tells the compiler that the stores do not change it
    for (int c = 0; c < channels; c += kLanes)
      store(own.output + c, own.sum == 0 ? Vec{} : load(own.output + c) / own.sum);
  }

  // The maximum as callers get it, which is -inf for a row that saw no key.
  float public_max() const { return sum == 0 ? -kInfinity : max; }
  float log_sum_exp() const { return max + __builtin_logf(sum); }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
