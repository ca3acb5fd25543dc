#pragma once

#include "cuda/common/tiles.h"
#include "ops/common/dropout.h"

namespace attnkit::cuda {

// Which of a tile's weights dropout keeps, as a bit for each in shared memory. A block draws them in a short
// loop, so that the generator stays out of the unrolled code, which has no registers for it.
template <int Rows, int Keys>
struct KeptWeights {
  static constexpr int kWordBits = 16;
  static constexpr int kRowWords = Keys / kWordBits;
  static constexpr int kWords = Rows * kRowWords;

  Shared<uint16_t> words;

  // `number_of(row)` is the number by which dropout knows a row. The bits are there after a barrier.
  template <class NumberOf>
  ATTNKIT_DEVICE void draw(const detail::Dropout& dropout, uint32_t first_key, NumberOf number_of) const {
#pragma unroll 1
    for (int index = thread_index(); index < kWords; index += block_threads()) {
      const uint64_t row_key = dropout.row_key(number_of(index / kRowWords));
      const uint32_t key = first_key + index % kRowWords * kWordBits;
      uint32_t bits = 0;
#pragma unroll 2
      for (uint32_t bit = 0; bit < kWordBits; ++bit)
        bits |= (dropout.keeps(row_key, key + bit) ? 1U : 0U) << bit;
      words[index] = static_cast<uint16_t>(bits);
    }
  }

  ATTNKIT_DEVICE bool has(int row, int key) const {
    return (words[row * kRowWords + key / kWordBits] >> key % kWordBits & 1) != 0;
  }
};

}  // namespace attnkit::cuda
