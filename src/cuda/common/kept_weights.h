#pragma once

#include "cuda/common/numbers.h"
#include "ops/common/dropout.h"

namespace attnkit::cuda {

// Which of a thread's weights dropout keeps, as a bit for each. They are drawn in short loops, so that the
// generator stays out of the unrolled code, which has no registers for it.
template <class Weights>
class KeptWeights {
 public:
  // For slots that are queries. `number_of(slot)` is the number by which dropout knows a row, and `first_key`
  // the tile's.
  template <class NumberOf>
  static ATTNKIT_DEVICE KeptWeights of_rows(const detail::Dropout& dropout, uint32_t first_key,
                                            NumberOf number_of) {
    KeptWeights kept;
#pragma unroll 1
    for (int slot = 0; slot < Weights::kSlots; ++slot) {
      const uint64_t row_key = dropout.row_key(number_of(slot));
      uint32_t bits = 0;
#pragma unroll 4
      for (int i = 0; i < Weights::kLaneColumns; ++i)
        bits |= (dropout.keeps(row_key, first_key + Weights::column_of(i)) ? 1U : 0U) << i;
      kept.bits_ |= Bits{bits} << slot * Weights::kLaneColumns;
    }
    return kept;
  }

  // For slots that are keys, and columns that are queries.
  template <class KeyOf, class NumberOf>
  static ATTNKIT_DEVICE KeptWeights of_columns(const detail::Dropout& dropout, KeyOf key_of,
                                               NumberOf number_of) {
    KeptWeights kept;
#pragma unroll 1
    for (int i = 0; i < Weights::kLaneColumns; ++i) {
      const uint64_t row_key = dropout.row_key(number_of(Weights::column_of(i)));
#pragma unroll
      for (int slot = 0; slot < Weights::kSlots; ++slot)
        kept.bits_ |= Bits{dropout.keeps(row_key, uint32_t{key_of(slot)})}
                      << (slot * Weights::kLaneColumns + i);
    }
    return kept;
  }

  ATTNKIT_DEVICE bool has(int slot, int i) const {
    return (bits_ >> (slot * Weights::kLaneColumns + i) & 1) != 0;
  }

  // Zeros the numbers whose weights are dropped, and multiplies the others by `gain`.
  ATTNKIT_DEVICE void apply(Weights& numbers, float gain) const {
    numbers.for_each([&](int slot, int i, float& x) { x = has(slot, i) ? x * gain : 0; });
  }

 private:
  using Bits = std::conditional_t<Weights::kSlots * Weights::kLaneColumns <= 32, uint32_t, uint64_t>;

  Bits bits_ = 0;
};

}  // namespace attnkit::cuda
