#pragma once

#include <cstdint>

#include "ops/common/views.h"

namespace attnkit::detail {

// Dropout of attention weights. Its generator is counter-based, so the backward pass replays it, and nothing
// depends on the tiles or the back end. The mixers' constants are those of SplitMix64 and of MurmurHash3's
// finaliser.
struct Dropout {
  // A weight is dropped where its 32 random bits are below the threshold, and is otherwise multiplied by the
  // gain.
  uint32_t threshold = 0;
  float kept_gain = 1;
  View seed;

  constexpr explicit operator bool() const { return threshold != 0; }

  // Mixes the seed and a row's number within the call into the key of that row's random bits.
  [[gnu::always_inline]] ATTNKIT_HOST_DEVICE uint64_t row_key(int64_t row) const {
    uint64_t key =
        static_cast<uint64_t>(seed.integer(0)) + static_cast<uint64_t>(row + 1) * 0x9e3779b97f4a7c15;
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    return key ^ key >> 31;
  }

  // Whether the weights of these keys are kept. `Bits` is uint32_t, or a vector of them.
  template <class Bits>
  [[gnu::always_inline]] constexpr auto keeps(uint64_t row_key, Bits key_numbers) const {
    return keeps(static_cast<uint32_t>(row_key), static_cast<uint32_t>(row_key >> 32), key_numbers);
  }

  // The same from the halves of the row's key, which may be vectors for several rows.
  template <class Half, class Numbers>
  [[gnu::always_inline]] constexpr auto keeps(Half low, Half high, Numbers key_numbers) const {
    auto bits = key_numbers + low;
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13 ^ high) * 0xc2b2ae35;
    return (bits ^ bits >> 16) * 0x85ebca6b >= threshold;
  }
};

}  // namespace attnkit::detail
