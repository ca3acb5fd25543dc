#pragma once

// The vector multiply-add instructions. Each works on 32-bit words that hold kDepth operands, so one register
// tile serves them all. Words travel as floats, whatever they hold.

#include "cpu/kernels/formats/codec.h"

namespace attnkit::cpu::ATTNKIT_ISA {

struct FloatDot {
  static constexpr Operands kOperands = Operands::kFloat32;
  static constexpr int kDepth = 1;
  static constexpr bool kIsInteger = false;
  using Sum = Vec;

  static Sum multiply_add(auto a, Vec b, Sum sums) { return fma(a, b, sums); }
  static Vec as_float(Sum sums) { return sums; }
  // Returns the values that these operands have once they are stored.
  static Vec rounded(Vec operands) { return operands; }
  // Stores a block of operands as kBlock / kDepth words.
  static void store_block(float* words, Vec first, Vec second) {
    store(words, first);
    store(words + kLanes, second);
  }
  static float operand(const float* words, int index) { return words[index]; }
};

// Multiplies widened int8 codes by 16-bit integers. Up to 512 products sum without overflow.
struct IntegerDot {
  static constexpr Operands kOperands = Operands::kInt16;
  static constexpr int kDepth = 2;
  static constexpr bool kIsInteger = true;
  using Sum = Ints;

  static Sum multiply_add(auto a, Vec b, Sum sums) { return dot_i16(a, b, sums); }
  static Vec as_float(Sum sums) { return to_float(sums); }
  static Vec rounded(Vec operands) { return round_even(operands); }
  static void store_block(float* words, Vec first, Vec second) {
    store(words, pack_i16(round_to_ints(first), round_to_ints(second)));
  }
  static float operand(const float* words, int index) {
    return load<int16_t>(reinterpret_cast<const int16_t*>(words) + index);
  }
};

#ifdef ATTNKIT_BYTE_DOT
// The same where A holds int8 values. Their upper bytes are stored as 0, which cancels the codes'.
struct ByteDot : IntegerDot {
  static constexpr Operands kOperands = Operands::kInt8;

  static Sum multiply_add(auto a, Vec b, Sum sums) { return dot_i8(a, b, sums); }
  static void store_block(float* words, Vec first, Vec second) {
    store(words, as<Bits>(pack_i16(round_to_ints(first), round_to_ints(second))) & 0x00ff00ff);
  }
  static float operand(const float* words, int64_t index) {
    return reinterpret_cast<const int8_t*>(words)[2 * index];
  }
};
#endif

#ifdef ATTNKIT_BF16_DOT
struct Bf16Dot {
  static constexpr Operands kOperands = Operands::kBFloat16;
  static constexpr int kDepth = 2;
  static constexpr bool kIsInteger = false;
  using Sum = Vec;

  static Sum multiply_add(auto a, Vec b, Sum sums) { return dot_bf16(a, b, sums); }
  static Vec as_float(Sum sums) { return sums; }
  static Vec rounded(Vec operands) { return round_to_bf16(operands); }
  static void store_block(float* words, Vec first, Vec second) { store(words, pack_bf16(first, second)); }
  static float operand(const float* words, int index) {
    return as<float>(uint32_t{load<uint16_t>(reinterpret_cast<const uint16_t*>(words) + index)} << 16);
  }
};
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
