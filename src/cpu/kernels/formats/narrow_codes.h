#pragma once

// The arithmetic of the codes that no GEMM instruction takes: fp8, and 4-bit integers. `widen` converts
// kWidenChannels dense codes to a wider dtype, exactly.

#include "cpu/kernels/formats/rows.h"
#include "cpu/simd/bytes.h"

namespace attnkit::cpu::ATTNKIT_ISA {

inline constexpr int kWidenChannels = kVectorBytes;

// A float of 8 bits: a sign, an exponent and `Mantissa` bits. Its `NonFinite` largest magnitudes are no
// numbers.
template <int Mantissa, int NonFinite>
struct Float8Codes {
  static constexpr int kBits = 8;
  static constexpr DType kWideType = DType::kBFloat16;

  // In fp16 a code keeps its exponent, so 1 there stands for this.
  static constexpr float kFloat16Unit = 1 << (16 - (64 >> Mantissa));

  // This is the cheaper one, as subnormals stay subnormals.
  static void widen(Constant<DType::kFloat16>, const std::byte* source, std::byte* target) {
    unroll<2>([&](auto half) {
      BytePairs x = as<BytePairs>(load_i8_pairs(source + half * kBlock)) << (10 - Mantissa);
      // With a shorter exponent, the bit above it holds a copy of the sign. Only NaN carries into that.
      if constexpr (kFloat16Unit != 1) x ^= (x + 0x80) & 0x4000;
      store(target + half * kVectorBytes, x);
    });
  }

  // A normal code needs only shifts and a new bias. The others have their magnitudes at the two ends, so
  // adding NonFinite wraps them into one small table, which says how each differs from a normal one.
  static void widen(Constant<kWideType>, const std::byte* source, std::byte* target) {
    const Bytes codes = spread_over_chunks<2>(load<Bytes>(source));
    const Bytes wrapped = (codes + uint8_t{NonFinite}) & 0x7f;
    const Bytes entry = min_bytes(wrapped, Bytes{} + kNormalEntry);
    const Bytes high = (as<Bytes>(as<Bits>(codes) >> (Mantissa + 1)) & uint8_t{0x7f >> (Mantissa + 1)}) +
                       look_up(make_bytes([](int i) { return difference(i % kChunkBytes, 8); }), entry);
    const Bytes low = (as<Bytes>(as<Bits>(codes) << kShift) & uint8_t{0xff << kShift & 0xff}) ^
                      look_up(make_bytes([](int i) { return difference(i % kChunkBytes, 0); }), entry);
    const Bytes signed_high = high | (codes & 0x80);
    store(target, interleave<1, 0>(low, signed_high));
    store(target + kVectorBytes, interleave<1, 1>(low, signed_high));
  }

  // Rounds a block of floats half to even. It saturates, and NaN stays NaN.
  static void narrow(const float* source, std::byte* target) {
    constexpr float kLargest = __builtin_bit_cast(float, bf16_of(0x7f - NonFinite) << 16);
    constexpr float kLeastNormal = __builtin_bit_cast(float, bf16_of(1 << Mantissa) << 16);
    constexpr int kDropped = 23 - Mantissa;
    // Beside this number a float's last place is that of the subnormal codes, so an addition rounds to them.
    constexpr float kRounder = kLeastNormal * (1 << kDropped);
    unroll<2>([&](auto v) {
      const Vec x = load(source + v * kLanes);
      const Vec magnitude = min(abs(x), splat(kLargest));
      const auto bits = as<Ints>(magnitude);
      const Ints normal =
          (bits - (kRebias << 16) + ((1 << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped;
      const Ints subnormal = as<Ints>(magnitude + kRounder) - as<int32_t>(kRounder);
      const Ints code = abs(x) <= kInfinity ? (magnitude < kLeastNormal ? subnormal : normal) : Ints{} + 0x7f;
      store_i8(target + v * kLanes, code | (as<Ints>(x) >> 31 & ~0x7f));
    });
  }

 private:
  static constexpr int kShift = 7 - Mantissa;  // from a code's mantissa to bf16's
  static constexpr int kRebias = (128 - (64 >> Mantissa)) << 7;
  static constexpr uint8_t kNormalEntry = kChunkBytes - 1;

  static constexpr int bf16_of(int magnitude) {
    if (magnitude > 0x7f - NonFinite) return 0x7f80 | (magnitude << kShift & 0x7f);
    if (magnitude == 0) return 0;
    int doublings = 0;
    while (magnitude << doublings < 1 << Mantissa) ++doublings;
    return (magnitude << doublings << kShift) + kRebias - (doublings << 7);
  }

  // What takes a byte of the shifted magnitude to that byte of its bf16: a sum for the high one, and an
  // exclusive or for the low one.
  static constexpr int difference(int entry, int first_bit) {
    const int magnitude = (entry - NonFinite) & 0x7f;
    const int shifted = magnitude << kShift >> first_bit;
    const int wanted = bf16_of(magnitude) >> first_bit;
    return first_bit == 0 ? wanted ^ shifted : wanted - shifted;
  }
};

// Two integers from -8 to 7 in a byte, each stored as its code + kOffset.
struct Int4Codes {
  static constexpr int kBits = 4;
  static constexpr DType kWideType = DType::kInt8;
  static constexpr int kOffset = 8;

  static void widen(Constant<kWideType>, const std::byte* source, std::byte* target) {
    const auto pairs = as<Bits>(load_i8_pairs(source));
    store(target, as<Bytes>((pairs & 0x000f000f) | (pairs << 4 & 0x0f000f00)) - kOffset);
  }

  // Rounds a block of floats half to even. It saturates, and takes NaN as 0.
  static void narrow(const float* source, std::byte* target) {
    const auto stored = [](Vec x) {
      const Vec clamped = min(splat(kOffset - 1), max(splat(-kOffset), x));
      return as<Bits>(round_to_ints(clamped < kOffset ? clamped : Vec{}) + kOffset);
    };
    const auto [even, odd] = deal<1>(load(source), load(source + kLanes));
    store_i8(target, as<Ints>(stored(even) << 24 | stored(odd) << 28) >> 24);
  }
};

// Calls widen(the bytes before a step in a dense row of codes, and in the wider row) for a row of at least
// kWidenChannels channels. The last step may overlap the one before it.
template <class Codes, DType To, class Widen>
[[gnu::always_inline]] inline void for_widening_steps(int64_t channels, Widen widen) {
  for (int64_t next = 0; next < channels; next += kWidenChannels) {
    const int64_t channel = std::min(+next, channels - kWidenChannels);
    widen(channel * Codes::kBits / 8, channel * size_of(To));
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
