#pragma once

// Everything in this folder and below it is compiled once per instruction set, into a namespace of that name.

#include "cpu/runtime/redzones.h"
#include "cpu/schedule/schedule.h"
#include "cpu/simd/vector.h"
#include "ops/kv_cache/cache.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using detail::Cache;
using detail::Constant;
using detail::Encoding;
using detail::Grouping;
using detail::KvFormat;
using detail::PagedView;
using detail::View;

// Channels are handled in blocks of two vectors, and padded with zeros to a whole number of blocks.
inline constexpr int kBlock = 2 * kLanes;
constexpr int padded(int channels) { return static_cast<int>(round_up(channels, kBlock)); }

// Deals out a thread's scratch memory, each array aligned to a cache line. Without memory it only counts the
// bytes, so the same code sizes the workspace and carves it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* memory) : memory_(memory), only_counts_(false) {}

  template <class T>
  T* take(int64_t count) {
    T* array = only_counts_ ? nullptr : reinterpret_cast<T*>(memory_ + used_);
    const int64_t bytes = round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    if (!only_counts_) mark_redzone(memory_ + used_ + bytes);
    used_ += bytes + kRedzoneBytes;
    return array;
  }

  size_t used() const { return used_; }

 private:
  std::byte* memory_ = nullptr;
  bool only_counts_ = true;
  size_t used_ = 0;
};

// Sizes the workspace of a backward pass, which takes its memory as it is constructed.
template <class Pass>
void count_workspace(const auto& problem, auto& schedule) {
  Arena shared;
  Arena scratch;
  const Pass counted(problem, schedule, shared, scratch);
  schedule.shared_bytes = shared.used();
  schedule.scratch_bytes = scratch.used();
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
