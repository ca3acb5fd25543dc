#pragma once

#include <optional>

#include "ops/common/checker.h"

namespace attnkit::detail {

inline constexpr DTypes kMaskTypes = {DType::kBool, DType::kFloat32, DType::kFloat16, DType::kBFloat16};

// How a training operator turns a dot product into a weight.
struct ScoreRule {
  float scale = 1;
  float softcap = 0;  // 0 for none
  bool mask_excludes = false;
  float excluded_score = 0;
  // A weight is dropped where its 32 random bits are below the threshold, and otherwise takes the gain.
  uint32_t drop_threshold = 0;
  float kept_gain = 1;
  uint64_t seed = 0;

  constexpr bool drops() const { return drop_threshold != 0; }
};

// Dropout's generator is counter-based: the seed and a row's number are mixed into 64 bits, which key a
// 32-bit mix of the key's number. Nothing depends on the tiles or the back end. The mixers' constants are
// those of SplitMix64 and of MurmurHash3's finaliser.
[[gnu::always_inline]] constexpr uint64_t dropout_key(uint64_t seed, int64_t row) {
  uint64_t key = seed + static_cast<uint64_t>(row + 1) * 0x9e3779b97f4a7c15;
  key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
  key = (key ^ key >> 27) * 0x94d049bb133111eb;
  return key ^ key >> 31;
}

// `Bits` is uint32_t, or a vector of them.
template <class Bits>
[[gnu::always_inline]] constexpr Bits dropout_bits(uint64_t row_key, Bits key_numbers) {
  Bits bits = key_numbers + static_cast<uint32_t>(row_key);
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13 ^ static_cast<uint32_t>(row_key >> 32)) * 0xc2b2ae35;
  return (bits ^ bits >> 16) * 0x85ebca6b;
}

// By default 1 / sqrt(channels).
float check_scale(const Checker& checker, std::optional<double> scale, int64_t channels);
// 0 for none.
float check_softcap(const Checker& checker, std::optional<double> softcap);
// 0 for none.
int64_t check_window(const Checker& checker, std::optional<int64_t> window);

}  // namespace attnkit::detail
