#pragma once

#include <cfloat>
#include <cstdint>

// Marks a function that the CUDA kernels call too, and that cannot be constexpr.
#ifdef __CUDACC__
#define ATTNKIT_HOST_DEVICE __host__ __device__
#else
#define ATTNKIT_HOST_DEVICE
#endif

namespace attnkit::detail {

// The running maximum of an online softmax that has seen no key. With -inf, exp(score - max) would need a
// test for inf - inf.
inline constexpr float kNoMaximum = -FLT_MAX;

inline constexpr int64_t kCacheLine = 64;

[[gnu::always_inline]] constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

[[gnu::always_inline]] constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The integers from `begin` up to, and without, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }

  constexpr Range shifted(int64_t offset) const { return {begin + offset, end + offset}; }
  constexpr bool contains(Range other) const { return begin <= other.begin && other.end <= end; }

  constexpr Range intersect(Range other) const {
    const int64_t first = begin > other.begin ? begin : other.begin;
    const int64_t last = end < other.end ? end : other.end;
    return first < last ? Range{first, last} : Range{};
  }

  // The smallest range that holds both.
  constexpr Range hull(Range other) const {
    if (empty()) return other;
    if (other.empty()) return *this;
    return {begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
  }
};

// An axis cut into tiles of one length, of which the last may be shorter. An empty axis has one empty tile.
struct Tiling {
  int64_t size = 0;
  int64_t length = 1;

  constexpr int64_t count() const { return size > 0 ? ceil_div(size, length) : 1; }
  constexpr Range tile(int64_t index) const {
    return Range{index * length, (index + 1) * length}.intersect({0, size});
  }
};

// Cuts [0, size) into `shares` whose sizes differ by at most one, and returns the one at `index`.
constexpr Range even_share(int64_t size, int64_t shares, int64_t index) {
  const int64_t base = size / shares;
  const int64_t longer = size % shares;
  const int64_t begin = index * base + (index < longer ? index : longer);
  return {begin, begin + base + (index < longer ? 1 : 0)};
}

}  // namespace attnkit::detail
