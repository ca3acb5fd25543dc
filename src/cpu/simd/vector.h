#pragma once

// The vector layer of the instruction set being compiled for, and what is built from its primitives.

#include <utility>

#include ATTNKIT_SIMD_HEADER

namespace attnkit::cpu::ATTNKIT_ISA {

inline constexpr int kLevels = __builtin_ctz(kLanes);
inline constexpr float kInfinity = __builtin_inff();

// Calls body(0) to body(Count - 1), each index a constant, so that arrays of vectors stay in registers.
template <int Count, class Body>
[[gnu::always_inline]] inline void unroll(Body&& body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, Index>{}), ...);
  }
  (std::make_integer_sequence<int, Count>{});
}

// The constraint for a vector register. Emulated AVX-512 has none that is wide enough.
#if defined(__x86_64__) && (ATTNKIT_VECTOR_BYTES < 64 || defined(__AVX512F__))
#define ATTNKIT_REGISTER "v"
#elif defined(__aarch64__)
#define ATTNKIT_REGISTER "w"
#endif

// Both functions force the value into a register at this point. After `in_register` GCC cannot load it again
// for each instruction that uses it. `hold_here` keeps GCC from reordering an unrolled GEMM until its sums
// spill.
template <class Vector>
[[gnu::always_inline]] inline Vector in_register(Vector x) {
#ifdef ATTNKIT_REGISTER
  asm volatile("" : "+" ATTNKIT_REGISTER(x));
#endif
  return x;
}

template <class Vector>
[[gnu::always_inline]] inline void hold_here([[maybe_unused]] Vector x) {
#ifdef ATTNKIT_REGISTER
  asm volatile("" : : ATTNKIT_REGISTER(x));
#endif
}

// Keeps GCC from overwriting an operand in its last multiply-add, which x86 allows and which costs a move.
template <class Vector>
[[gnu::always_inline]] inline void keep_until_here([[maybe_unused]] Vector x) {
#ifdef __x86_64__
  hold_here(x);
#endif
}

#ifndef ATTNKIT_PRODUCTS_BY_LANE
// Loads a word of a GEMM's A, by which all the lanes are multiplied.
inline Vec load_factor(const float* word) { return splat(load<float>(word)); }
#endif

// Deals the lanes of `a` and then of `b` out to two vectors in turn, `Run` lanes at a time.
template <int Run>
inline VecPair deal(Vec a, Vec b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return VecPair{__builtin_shufflevector(a, b, (Lane + Lane / Run * Run)...),
                   __builtin_shufflevector(a, b, (Lane + Lane / Run * Run + Run)...)};
  }
  (std::make_integer_sequence<int, kLanes>{});
}

// Undoes `deal`.
template <int Run>
inline VecPair undeal(Vec first, Vec second) {
  constexpr auto kSource = [](int i) { return i / (2 * Run) * Run + i % Run + i / Run % 2 * kLanes; };
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return VecPair{__builtin_shufflevector(first, second, kSource(Lane)...),
                   __builtin_shufflevector(first, second, kSource(kLanes + Lane)...)};
  }
  (std::make_integer_sequence<int, kLanes>{});
}

inline Vec swap_neighbours(Vec x) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(x, x, (Lane ^ 1)...);
  }
  (std::make_integer_sequence<int, kLanes>{});
}

// Returns 0, 1, 2, ...
inline Vec lane_numbers() {
  Vec numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = static_cast<float>(lane);
  return numbers;
}

inline bool any_greater(Vec a, Vec b) { return lanes_greater(a, b) != 0; }

inline Vec abs(Vec x) { return as<Vec>(as<Bits>(x) & 0x7fffffff); }

// x rounded to bf16, half to even, in the upper half of each lane.
inline Ints bf16_above(Vec x) {
  const auto bits = as<Bits>(x);
  return as<Ints>(abs(x) <= kInfinity ? bits + 0x7fff + ((bits >> 16) & 1) : Bits{} + 0x7fc00000);
}
inline Vec round_to_bf16(Vec x) { return as<Vec>(bf16_above(x) & ~0xffff); }

#ifndef ATTNKIT_BF16_DOT
// All of `first` and then all of `second`, rounded to bf16.
inline Vec pack_bf16(Vec first, Vec second) {
  return pack_i16(bf16_above(first) >> 16, bf16_above(second) >> 16);
}
#endif

// Each lane holds its value of `first` and then its value of `second`, rounded to bf16.
inline Vec pair_bf16(Vec first, Vec second) {
  using Narrow = int16_t __attribute__((vector_size(kVectorBytes)));
  const auto packed = as<Narrow>(pack_bf16(first, second));
  return [&]<int... Index>(std::integer_sequence<int, Index...>) {
    return as<Vec>(__builtin_shufflevector(packed, packed, (Index / 2 + Index % 2 * kLanes)...));
  }
  (std::make_integer_sequence<int, 2 * kLanes>{});
}

inline void store_halves(void* first, void* second, Vec x) {
  [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    store(first, __builtin_shufflevector(x, x, Lane...));
    store(second, __builtin_shufflevector(x, x, (kLanes / 2 + Lane)...));
  }
  (std::make_integer_sequence<int, kLanes / 2>{});
}

inline Vec round_to_f16(Vec x) {
  uint16_t halves[kLanes];
  store_f16(halves, x);
  return load_f16(halves);
}

// Every lane gets all the lanes of x, combined.
template <class Combine>
inline Vec reduce(Vec x, Combine combine) {
  unroll<kLevels>([&](auto level) {
    const auto [even, odd] = unzip<level>(x, x);
    x = combine(even, odd);
  });
  return x;
}
inline Vec reduce_max(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return max(a, b); });
}
inline float reduce_max_magnitude(Vec x) { return reduce(x, max_magnitude)[0]; }
inline float reduce_sum(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return a + b; })[0];
}

// Halves the vectors level by level, down to one. Of kLanes vectors folded from level 0, lane i combines
// the lanes of vector i. A fold can stop early, and go on later from the level that it reached.
template <int Count, int Level = 0, class Vector, class Combine>
[[gnu::always_inline]] inline Vector fold(const Vector* vectors, Combine combine) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    const auto [even, odd] = unzip<Level + __builtin_ctz(Count) - 1>(
        as<Vec>(fold<Count / 2, Level>(vectors, combine)),
        as<Vec>(fold<Count / 2, Level>(vectors + Count / 2, combine)));
    return combine(as<Vector>(even), as<Vector>(odd));
  }
}

template <int Count, int Level = 0, class Sum>
[[gnu::always_inline]] inline Sum fold_sums(const Sum* vectors) {
  return fold<Count, Level>(vectors, [](Sum a, Sum b) { return a + b; });
}

[[gnu::always_inline]] inline void transpose(Vec (&vectors)[kLanes]) {
  unroll<kLevels>([&](auto level) __attribute__((always_inline)) {
    Vec next[kLanes];
    unroll<kLanes / 2>([&](auto i) {
      const auto [even, odd] = unzip<level>(vectors[2 * i], vectors[2 * i + 1]);
      next[i] = even;
      next[i + kLanes / 2] = odd;
    });
    unroll<kLanes>([&](auto i) { vectors[i] = next[i]; });
  });
}

// The functions below take several vectors through each step together. One alone is a chain of some fifty
// cycles, and a core cannot hold enough waiting instructions to overlap many such chains by itself.

// (2^f - 1) / f on [0, 1]: a minimax fit with relative error 1.3e-8.
template <int Count>
[[gnu::always_inline]] inline void exp2_slopes(const Vec (&f)[Count], Vec (&slopes)[Count]) {
  constexpr float kTerms[] = {0.000207455785F, 0.00127100574F, 0.00965065091F,
                              0.0554965651F,   0.240227138F,   0.693147172F};
  unroll<Count>([&](auto i) { slopes[i] = splat(kTerms[0]); });
  unroll<5>([&](auto step) {
    unroll<Count>([&](auto i) { slopes[i] = in_register(fma(slopes[i], f[i], splat(kTerms[step + 1]))); });
  });
}

inline constexpr float kLog2E = 1.44269504F;

// In place, for x <= 0. Exactly 1 at 0, and exactly 0 on underflow and at -inf. NaN stays NaN.
template <int Count>
[[gnu::always_inline]] inline void exp_each(Vec* x) {
  Vec f[Count];
  Vec slopes[Count];
  unroll<Count>([&](auto i) { x[i] = in_register(x[i] * kLog2E); });
  unroll<Count>([&](auto i) { f[i] = in_register(fraction(x[i])); });
  exp2_slopes(f, slopes);
  unroll<Count>([&](auto i) { x[i] = scale_by_floor(fma(slopes[i], f[i], splat(1)), x[i]); });
}

inline Vec exp(Vec x) {
  exp_each<1>(&x);
  return x;
}

// ln(1 + x) for x in [0, 1], as 2 atanh(z) with z = x / (2 + x), whose series gains three bits a term.
inline Vec log_one_plus(Vec x) {
  const Vec z = x / (x + 2);
  Vec series{};
  unroll<8>([&](auto term) { series = fma(series, z * z, splat(2.0F / (15 - 2 * term))); });
  return series * z;
}

// For finite x >= 1.
inline Vec log(Vec x) {
  const Vec mantissa = as<Vec>((as<Bits>(x) & 0x7fffff) | as<uint32_t>(1.0F));
  return fma(to_float((as<Ints>(x) >> 23) - 127), splat(0.693147181F), log_one_plus(mantissa - 1));
}

// In place, through e^(2|x|) - 1, which keeps the relative error small near 0, where a softcap works.
template <int Count>
[[gnu::always_inline]] inline void tanh_each(Vec* x) {
  Vec f[Count];
  Vec powers[Count];
  Vec slopes[Count];
  unroll<Count>([&](auto i) {
    const Vec t = min(splat(30), abs(x[i]) * (2 * kLog2E));
    f[i] = fraction(t);
    powers[i] = scale_by_floor(splat(1), t);
  });
  exp2_slopes(f, slopes);
  unroll<Count>([&](auto i) {
    const Vec grown = fma(slopes[i], f[i] * powers[i], powers[i] - 1);
    x[i] = as<Vec>(as<Bits>(grown / (grown + 2)) | (as<Bits>(x[i]) & 0x80000000));
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
