#pragma once

// The multiply-add instructions that products are made of. Each works on 32-bit words that hold kDepth
// operands, so one matrix product serves them all. Words travel as floats, whatever they hold.

#include "cpu/kernels/base.h"

namespace attnkit::cpu::ATTNKIT_ISA {

struct FloatDot {
  static constexpr int kDepth = 1;
  static constexpr bool kIsInteger = false;
  using Sum = Vec;

  static Sum multiply_add(Vec a, Vec b, Sum sums) { return fma(a, b, sums); }
  static Vec as_float(Sum sums) { return sums; }
  // The value that an operand has once stored.
  static Vec rounded(Vec operands) { return operands; }
  // Stores a block of operands as kBlock / kDepth words.
  static void store_block(float* words, Vec first, Vec second) {
    store(words, first);
    store(words + kLanes, second);
  }
  static float operand(const float* words, int index) { return words[index]; }
};

// int8 codes, widened, times whole numbers of at most kMaxOperand. Up to 512 products sum without overflow.
struct IntegerDot {
  static constexpr int kDepth = 2;
  static constexpr bool kIsInteger = true;
  static constexpr float kMaxOperand = 32767;
  using Sum = Ints;

  // Takes `top` to `levels`, and numbers too small for that to 0.
  static float factor_to(float levels, float top) { return top > 0x1p-110F ? levels / top : 0; }

  static Sum multiply_add(Vec a, Vec b, Sum sums) { return dot_i16(a, b, sums); }
  static Vec as_float(Sum sums) { return to_float(sums); }
  static Vec rounded(Vec operands) { return round_even(operands); }
  static void store_block(float* words, Vec first, Vec second) {
    store(words, pack_i16(round_to_ints(first), round_to_ints(second)));
  }
  static float operand(const float* words, int index) {
    return load<int16_t>(reinterpret_cast<const int16_t*>(words) + index);
  }
};

#ifdef ATTNKIT_DOT_INSTRUCTIONS
struct Bf16Dot {
  static constexpr int kDepth = 2;
  static constexpr bool kIsInteger = false;
  using Sum = Vec;

  static Sum multiply_add(Vec a, Vec b, Sum sums) { return dot_bf16(a, b, sums); }
  static Vec as_float(Sum sums) { return sums; }
  static Vec rounded(Vec operands) { return round_to_bf16(operands); }
  static void store_block(float* words, Vec first, Vec second) { store(words, pack_bf16(first, second)); }
  static float operand(const float* words, int index) {
    return as<float>(uint32_t{load<uint16_t>(reinterpret_cast<const uint16_t*>(words) + index)} << 16);
  }
};
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
