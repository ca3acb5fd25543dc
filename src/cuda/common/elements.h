#pragma once

#include <cstdint>

namespace attnkit::cuda {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Two e4m3 codes as two fp16 numbers, each 256 times too small. It serves GPUs that have no instruction for
// it.
constexpr uint32_t e4m3_pair_as_small_halves(uint16_t codes) {
  const uint32_t spread = (codes & 0xffU) << 8 | (codes & 0xff00U) << 16;
  const uint32_t magnitudes = (spread & 0x7f007f00) >> 1;
  // Only a NaN's bits are all set, and so carry into the top of the exponent.
  return (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
}

}  // namespace attnkit::cuda
