#pragma once

// The matrix unit of Arm's BFMMLA and SMMLA, which multiply two rows by two columns. Sixteen registers hold
// 8 x 8 sums, and each vector that is loaded serves four products.

#include "cpu/kernels/gemm/panel_packing.h"

namespace attnkit::cpu::ATTNKIT_ISA {

struct MatrixUnit {
  static constexpr int kStepWords = kLanes;
  static constexpr int kBandRows = 4;
  static constexpr int kPrefetchBytes = Prefetcher::kLeastBytes;

  // A vector of B holds both words of two columns.
  static VecPair arrange(Vec first, Vec second) { return undeal<1>(first, second); }
  static VecPair restore(Vec first, Vec second) { return deal<1>(first, second); }

  struct ThreadSetup {};

  // A's rows are interleaved in pairs once, for all the columns of B. A missing row repeats the last.
  template <int Terms>
  class Strip {
   public:
    Strip(Matrix a, int rows, int steps) {
      for (int pair = 0; pair < kPairs; ++pair) {
        const int first = 2 * pair % (2 * kBandRows / Terms);
        const int term = 2 * pair / (2 * kBandRows / Terms);
        const float* upper = a.row(std::min(+first, rows - 1)) + term * kStepWords;
        const float* lower = a.row(std::min(first + 1, rows - 1)) + term * kStepWords;
        for (int64_t step = 0; step < steps;
             ++step, upper += Terms * kStepWords, lower += Terms * kStepWords) {
          const VecPair halves = undeal<2>(load(upper), load(lower));
          pairs_[2 * step][pair] = halves.first;
          pairs_[2 * step + 1][pair] = halves.second;
        }
      }
    }

    // Two words of two rows.
    Vec operator()(int64_t half_step, int pair) const { return pairs_[half_step][pair]; }

   private:
    static constexpr int kPairs = kBandRows;  // in two bands

    Vec pairs_[detail::kMaxHeadSize / 4][kPairs];
  };

  template <class Sum, int Bands, int Vectors, class AnyStrip>
  [[gnu::always_inline]] static void multiply(const AnyStrip& a, const float* b, int steps, Matrix c,
                                              bool accumulate, Prefetcher& ahead) {
    Sum sums[2 * Bands][2 * Vectors] = {};
    for (int64_t step = 0; step < steps; ++step) {
      ahead.step<kPrefetchBytes>();
      unroll<2>([&](auto half) {
        Vec columns[2 * Vectors];
        unroll<2 * Vectors>([&](auto j) { columns[j] = load(b + j % 2 * kPanelWidth + j / 2 * kLanes); });
        unroll<2 * Bands>([&](auto i) {
          const Vec rows = a(2 * step + half, i);
          unroll<2 * Vectors>(
              [&](auto j) { sums[i][j] = matrix_multiply_add(rows, columns[j], sums[i][j]); });
          unroll<2 * Vectors>([&](auto j) { hold_here(sums[i][j]); });
        });
        b += 2 * kPanelWidth;
      });
    }
    unroll<2 * Bands>([&](auto i) {
      unroll<Vectors>([&](auto v) {
        const VecPair rows = undeal<2>(as<Vec>(sums[i][2 * v]), as<Vec>(sums[i][2 * v + 1]));
        unroll<2>([&](auto r) {
          float* place = c.row(2 * i + r) + v * kLanes;
          const auto row = as<Sum>(r == 0 ? rows.first : rows.second);
          store(place, accumulate ? load<Sum>(place) + row : row);
        });
      });
    });
  }

  // Returns the words that it has multiplied.
  template <class Sum>
  static double multiply_in_registers(int64_t steps) {
    constexpr int kChains = kRegisters * 3 / 4;
    const Vec factor = in_register(Vec{});
    Sum sums[kChains] = {};
    for (int64_t step = 0; step < steps; ++step)
      unroll<kChains>([&](auto i) { sums[i] = in_register(matrix_multiply_add(factor, factor, sums[i])); });
    return static_cast<double>(steps) * kChains * 8;
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
