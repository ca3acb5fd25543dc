#pragma once

// Everything in this folder is compiled once per instruction set, into a namespace of that name.

#include "core/arithmetic.h"
#include "cpu/runtime/redzones.h"
#include "cpu/simd/vector.h"
#include "ops/common/views.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using detail::Cache;
using detail::ceil_div;
using detail::even_piece;
using detail::kCacheLine;
using detail::PagedView;
using detail::Range;
using detail::round_up;
using detail::View;

// Channels are handled in blocks of two vectors, and padded with zeros to a whole number of blocks.
inline constexpr int kBlock = 2 * kLanes;
constexpr int padded(int channels) { return static_cast<int>(round_up(channels, kBlock)); }

// Deals out a thread's scratch memory, each piece aligned to a cache line. Without memory it only counts.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* memory) : memory_(memory), only_counts_(false) {}

  template <class T>
  T* take(int64_t count) {
    T* piece = only_counts_ ? nullptr : reinterpret_cast<T*>(memory_ + used_);
    const int64_t bytes = round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    if (!only_counts_) put_up_fence(memory_ + used_ + bytes);
    used_ += bytes + kFenceBytes;
    return piece;
  }

  size_t used() const { return used_; }

 private:
  std::byte* memory_ = nullptr;
  bool only_counts_ = true;
  size_t used_ = 0;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
