#pragma once

// The matrix unit of Intel's AMX. Four tiles hold 32 x 32 sums, two hold a step of A and two a step of B, so
// each tile that is loaded serves two products.

#include "cpu/kernels/gemm/panel_packing.h"

namespace attnkit::cpu::ATTNKIT_ISA {

struct MatrixUnit : ColumnInEachLane<kLanes> {
  static constexpr int kBandRows = 16;
  // Half of what a step reads of B. A core cannot keep more lines in flight.
  static constexpr int kPrefetchBytes = 1024;

  // Other libraries shape the tiles as they like, and some expect to find them so later. An item therefore
  // loads its own shapes, and puts back what it found.
  class ThreadSetup {
   public:
    ThreadSetup() {
      static constexpr Config kWholeTiles{.palette = 1,
                                          .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                          .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
      save_tile_config(&found_);
      load_tile_config(&kWholeTiles);
    }
    ThreadSetup(const ThreadSetup&) = delete;
    ThreadSetup& operator=(const ThreadSetup&) = delete;
    ~ThreadSetup() { load_tile_config(&found_); }

   private:
    struct alignas(kCacheLine) Config {
      uint8_t palette = 0;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    };
    static_assert(sizeof(Config) == 64);

    Config found_;
  };

  // A is read where it lies. Only a last band with too few rows is copied, since a tile loads all its rows.
  template <int Terms>
  class Strip {
   public:
    Strip(Matrix a, int rows, int steps) : bands_{a, Terms == 1 ? a.at(kBandRows, 0) : a} {
      if (const int left = rows % kBandRows; left > 0) {
        const Matrix copy{padded_band_, steps * kStep};
        for (int r = 0; r < kBandRows; ++r) {
          for (int word = 0; word < copy.stride; word += kLanes)
            store(copy.row(r) + word, r < left ? load(a.row(rows - left + r) + word) : Vec{});
        }
        bands_[rows / kBandRows] = copy;
      }
      if (Terms == 2) bands_[1] = bands_[0].at(0, kStepWords);
    }

    template <int Tile>
    void load_band(int band, int64_t step) const {
      tile_load<Tile>(bands_[band].data + step * kStep, bands_[band].stride);
    }

   private:
    static constexpr int64_t kStep = int64_t{Terms} * kStepWords;

    Matrix bands_[2];
    alignas(kCacheLine) float padded_band_[kBandRows * detail::kMaxHeadSize / 2];
  };

  template <class Sum, int Bands, int Vectors, class AnyStrip>
  [[gnu::always_inline]] static void multiply(const AnyStrip& a, const float* b, int steps, Matrix c,
                                              bool accumulate, Prefetcher& ahead) {
    unroll<Bands * Vectors>([&](auto i) {
      if (accumulate) return tile_load<i>(c.row(i / Vectors * kBandRows) + i % Vectors * kLanes, c.stride);
      tile_zero<i>();
    });
    for (int step = 0; step < steps; ++step, b += kStepWords * kPanelWidth) {
      // Tiles are not renamed, so each load comes just before its first use, when its last reader has had the
      // longest to finish.
      unroll<Bands * Vectors>([&](auto i) {
        constexpr int kBand = i / Vectors;
        constexpr int kVector = i % Vectors;
        if constexpr (kVector == 0) a.template load_band<kFirstOfA + kBand>(kBand, step);
        if constexpr (kBand == 0) tile_load<kFirstOfB + kVector>(b + kVector * kLanes, kPanelWidth);
        multiply_tiles<Sum, i, kFirstOfA + kBand, kFirstOfB + kVector>();
      });
      ahead.step<kPrefetchBytes>();
    }
    unroll<Bands * Vectors>(
        [&](auto i) { tile_store<i>(c.row(i / Vectors * kBandRows) + i % Vectors * kLanes, c.stride); });
  }

  // Returns the words that it has multiplied.
  template <class Sum>
  static double multiply_in_registers(int64_t steps) {
    // A step of four tiles takes about as long as five of a vector kernel.
    steps = ceil_div(steps, 5);
    unroll<8>([](auto tile) { tile_zero<tile>(); });
    for (int64_t step = 0; step < steps; ++step)
      unroll<4>([](auto i) { multiply_tiles<Sum, i, kFirstOfA + i / 2, kFirstOfB + i % 2>(); });
    return static_cast<double>(steps) * 4 * kBandRows * kLanes * kStepWords;
  }

 private:
  static constexpr int kFirstOfA = 4;
  static constexpr int kFirstOfB = 6;

  template <class Sum, int C, int A, int B>
  static void multiply_tiles() {
    if constexpr (std::is_same_v<Sum, Ints>) {
      tile_dot_i8<C, A, B>();
    } else {
      tile_dot_bf16<C, A, B>();
    }
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
