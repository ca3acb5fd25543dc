#pragma once

// Takes the place of src/cpu/simd/amx.h, with AMX's instructions as Intel's manual defines them. Each thread
// starts with the tiles as another library might have left them. A kernel that trusts those, or that does not
// put them back, ends the process.

#include <array>
#include <cstring>

#include "cpu/simd/avx512.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace stand_in {

using Config = std::array<uint8_t, 64>;

constexpr Config config_with(uint8_t rows, uint8_t row_bytes) {
  Config config{1};
  for (int tile = 0; tile < 8; ++tile) {
    config[16 + 2 * tile] = row_bytes;
    config[48 + tile] = rows;
  }
  return config;
}

inline constexpr Config kForeign = config_with(3, 8);
inline constexpr Config kWhole = config_with(16, 64);

struct Registers {
  Config config = kForeign;
  bool has_whole_tiles = false;
  Bits tiles[8][16] = {};
};
inline thread_local Registers registers;

inline Bits* tile(int index) {
  if (!registers.has_whole_tiles || index < 0 || index > 7) __builtin_trap();
  return registers.tiles[index];
}

// A row's products with the even and with the odd values are added up apart, from zero. A product of two bf16
// values is exact, so it needs no fused addition.
[[gnu::noinline]] inline void dot_bf16(Bits* c, const Bits* a, const Bits* b) {
  for (int m = 0; m < 16; ++m) {
    Vec even{};
    Vec odd{};
    for (int k = 0; k < 16; ++k) {
      even += as<float>(a[m][k] << 16) * as<Vec>(b[k] << 16);
      odd += as<float>(a[m][k] & 0xffff0000) * as<Vec>(b[k] & 0xffff0000);
    }
    c[m] = as<Bits>(as<Vec>(c[m]) + (even + odd));
  }
}

[[gnu::noinline]] inline void dot_i8(Bits* c, const Bits* a, const Bits* b) {
  for (int k = 0; k < 16; ++k) {
    for (int shift = 0; shift < 32; shift += 8) {
      const Ints columns = as<Ints>(b[k] << shift) >> 24;
      for (int m = 0; m < 16; ++m) c[m] += as<Bits>((as<int32_t>(a[m][k] << shift) >> 24) * columns);
    }
  }
}

}  // namespace stand_in

inline void save_tile_config(void* config) {
  if (std::memcmp(&stand_in::registers.config, &stand_in::kForeign, 64) != 0) __builtin_trap();
  std::memcpy(config, &stand_in::registers.config, 64);
}

inline void load_tile_config(const void* config) {
  std::memcpy(&stand_in::registers.config, config, 64);
  std::memset(stand_in::registers.tiles, 0, sizeof stand_in::registers.tiles);
  stand_in::registers.has_whole_tiles = std::memcmp(config, &stand_in::kWhole, 64) == 0;
}

template <int Tile>
inline void tile_zero() {
  std::memset(stand_in::tile(Tile), 0, 16 * sizeof(Bits));
}

template <int Tile>
[[gnu::noinline]] inline void tile_load(const float* words, int64_t stride) {
  Bits* rows = stand_in::tile(Tile);
  for (int row = 0; row < 16; ++row) rows[row] = load<Bits>(words + row * stride);
}

template <int Tile>
[[gnu::noinline]] inline void tile_store(float* words, int64_t stride) {
  const Bits* rows = stand_in::tile(Tile);
  for (int row = 0; row < 16; ++row) store(words + row * stride, rows[row]);
}

template <int C, int A, int B>
inline void tile_dot_bf16() {
  static_assert(C != A && C != B && A != B);
  stand_in::dot_bf16(stand_in::tile(C), stand_in::tile(A), stand_in::tile(B));
}

template <int C, int A, int B>
inline void tile_dot_i8() {
  static_assert(C != A && C != B && A != B);
  stand_in::dot_i8(stand_in::tile(C), stand_in::tile(A), stand_in::tile(B));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
