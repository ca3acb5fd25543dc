#pragma once

// Pages lie anywhere, so the hardware cannot guess the next one. The products fetch the next tile into
// level 2 from inside their loops, a few lines a step and in address order, which keeps memory busy
// while they compute.

#include "cpu/kernels/base.h"

namespace attnkit::cpu::ATTNKIT_ISA {

struct Span {
  uintptr_t begin;
  uintptr_t end;
};

// A cursor over spans of memory, small enough to live in a loop's registers.
class Prefetcher {
 public:
  static constexpr int kFullRate = 256;

  Prefetcher() = default;
  // At less than the full rate it spreads the same lines over more steps. `idle` is any address in cache.
  Prefetcher(const Span* spans, const Span* spans_end, int rate, const void* idle)
      : span_(spans), spans_end_(spans_end), idle_(reinterpret_cast<uintptr_t>(idle)), rate_(rate) {}

  template <int Bytes>
  [[gnu::always_inline]] void step() {
    if (next_ >= end_) [[unlikely]] {
      advance();
    }
    unroll<ceil_div(Bytes, kCacheLine)>(
        [&](auto line) { __builtin_prefetch(reinterpret_cast<const void*>(next_ + line * kCacheLine), 0, 2); });
    next_ += static_cast<unsigned>(Bytes * rate_) / kFullRate;
  }

 private:
  [[gnu::always_inline]] void advance() {
    if (span_ == spans_end_) {
      next_ = idle_;
      end_ = UINTPTR_MAX;
      rate_ = 0;
    } else {
      next_ = span_->begin;
      end_ = span_->end;
      ++span_;
    }
  }

  uintptr_t next_ = 0;
  uintptr_t end_ = 0;
  const Span* span_ = nullptr;
  const Span* spans_end_ = nullptr;
  uintptr_t idle_ = 0;
  int rate_ = 0;
};

// The memory that some heads of consecutive slots occupy in one page, as few spans as the layout allows.
class Footprint {
 public:
  Footprint() = default;
  Footprint(const PagedView& view, Range heads) : view_(view), heads_(heads) {}

  // Appends at `spans`, stops at `limit`, and returns the new end.
  Span* append(int64_t page, int64_t slot, int slots, Span* spans, const Span* limit);

 private:
  struct Repeat {
    int64_t count;
    int64_t stride;
  };

  void measure(int slots);

  PagedView view_;
  Range heads_;
  int slots_ = 0;  // that the members below were measured for
  int64_t offset_ = 0;
  int64_t span_bytes_ = 0;
  Repeat repeats_[4] = {};  // innermost first
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
