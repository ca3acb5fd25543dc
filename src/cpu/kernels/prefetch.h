#pragma once

// Pages lie anywhere, so the hardware cannot guess the next one. The products fetch what comes next from
// inside their loops, a few lines a step, which keeps memory busy while they compute.

#include "cpu/kernels/base.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Into level 2. The empty statement has a side effect: without one, GCC takes a function that only
// prefetches for one that does nothing, and drops the calls to it.
[[gnu::always_inline]] inline void prefetch(const std::byte* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

inline void prefetch_bytes(const std::byte* start, int bytes) {
  for (int byte = 0; byte < bytes; byte += kCacheLine) prefetch(start + byte);
}

// Contiguous memory, as two halves that are fetched side by side: a core keeps more lines in flight with
// two ascending streams than with one.
struct Span {
  const std::byte* begin;
  int64_t half_bytes;
};

// A cursor over spans, small enough to live in a loop's registers.
class Prefetcher {
 public:
  static constexpr int kFullRate = 256;

  // At less than the full rate it spreads the same lines over more steps.
  Prefetcher(const Span* spans, const Span* spans_end, int rate)
      : span_(spans), spans_end_(spans_end), rate_(rate) {}

  // For a loop to call each time that it has consumed `Bytes`.
  template <int Bytes>
  [[gnu::always_inline]] void step() {
    if (next_ >= middle_) {
      if (span_ == spans_end_) return;
      next_ = span_->begin;
      half_bytes_ = span_->half_bytes;
      middle_ = next_ + half_bytes_;
      ++span_;
    }
    unroll<ceil_div(Bytes / 2, kCacheLine)>([&](auto line) {
      prefetch(next_ + line * kCacheLine);
      prefetch(next_ + half_bytes_ + line * kCacheLine);
    });
    next_ += static_cast<uint64_t>(Bytes / 2 * rate_) / kFullRate;
  }

  // Fetches all that is left.
  void drain() {
    rate_ = kFullRate;
    while (next_ < middle_ || span_ != spans_end_) step<2 * kCacheLine>();
  }

 private:
  const std::byte* next_ = nullptr;
  const std::byte* middle_ = nullptr;
  int64_t half_bytes_ = 0;
  const Span* span_;
  const Span* spans_end_;
  int64_t rate_;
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
