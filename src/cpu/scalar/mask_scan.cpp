#include "cpu/scalar/mask_scan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace attnkit::cpu {
namespace {

template <class T>
T read(const std::byte* place) {
  T value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

// Counts how many of `most` entries, which lie `step` bytes apart, have the first one's bits.
template <class Entry>
[[gnu::always_inline]] inline int64_t run_length(const std::byte* first, int64_t step, int64_t most) {
  constexpr int64_t kSize = sizeof(Entry);
  if (step == 0) return most;
  const auto entry = read<Entry>(first);
  int64_t length = 0;
  if (step == kSize || step == -kSize) {
    const uint64_t pattern = ~uint64_t{0} / static_cast<Entry>(-1) * entry;
    // The bits in which the next block differs from the pattern, with its words laid over one another.
    const auto differences = [&](int words) {
      const std::byte* block = first + (step > 0 ? length : length + words * 8 / kSize - 1) * step;
      uint64_t bits = 0;
      for (int word = 0; word < words; ++word) bits |= read<uint64_t>(block + word * 8) ^ pattern;
      return bits;
    };
    while (length + 64 / kSize <= most && differences(8) == 0) length += 64 / kSize;
    for (; length + 8 / kSize <= most; length += 8 / kSize) {
      static_assert(std::endian::native == std::endian::little);
      if (const uint64_t bits = differences(1); bits != 0)
        return length + (step > 0 ? std::countr_zero(bits) : std::countl_zero(bits)) / (8 * kSize);
    }
  }
  while (length < most && read<Entry>(first + length * step) == entry) ++length;
  return length;
}

// Masks are made of long runs of one value, so only the first entry of each run is decoded.
template <class Entry>
MaskSpan scan(const detail::Mask& mask, const std::byte* row, detail::Range keys) {
  // Models hide keys with -10000 or less. Biases that are meant to count stay far above it.
  constexpr float kHidingBelow = -4096;
  // An end may hold the sums of several masks. One with more values than that is a bias.
  constexpr int kMostRuns = 4;
  const int64_t stride = mask.key_stride;
  const auto term = [&](int64_t key) {
    const std::byte* entry = row + key * stride;
    if (!mask.is_additive()) return *entry != std::byte{} ? 0.0F : -INFINITY;
    return detail::View{const_cast<std::byte*>(entry), {}, mask.rows.dtype}.number(0);
  };
  MaskSpan span{keys, -INFINITY, false};
  const auto hidden_run = [&](int64_t key, int64_t step) -> int64_t {
    const float added = term(key);
    if (!(added < kHidingBelow)) return 0;
    span.floor = std::max(span.floor, added);
    return run_length<Entry>(row + key * stride, step, span.keys.size());
  };
  for (int64_t runs = 0, length = 1; runs < kMostRuns && length > 0 && !span.keys.empty(); ++runs) {
    span.keys.begin += length = hidden_run(span.keys.begin, stride);
  }
  for (int64_t runs = 0, length = 1; runs < kMostRuns && length > 0 && !span.keys.empty(); ++runs) {
    span.keys.end -= length = hidden_run(span.keys.end - 1, -stride);
  }
  span.is_plain = span.keys.empty() ||
                  (term(span.keys.begin) == 0 && run_length<Entry>(row + span.keys.begin * stride, stride,
                                                                   span.keys.size()) == span.keys.size());
  return span;
}

}  // namespace

MaskSpan scan_mask_row(const detail::Mask& mask, const std::byte* row, detail::Range keys) {
  switch (size_of(mask.rows.dtype)) {
    case 1: return scan<uint8_t>(mask, row, keys);
    case 2: return scan<uint16_t>(mask, row, keys);
    default: return scan<uint32_t>(mask, row, keys);
  }
}

}  // namespace attnkit::cpu
