#include "cpu/kernels/prefetch.h"

#include <algorithm>

namespace attnkit::cpu::ATTNKIT_ISA {

void Footprint::measure(int slots) {
  slots_ = slots;
  offset_ = 0;
  repeats_[0] = {view_.group, view_.channel_stride};
  repeats_[1] = {view_.channels / view_.group, view_.group_stride};
  repeats_[2] = {heads_.size(), view_.rows.strides[2]};
  repeats_[3] = {slots, view_.rows.strides[1]};
  for (Repeat* repeat = repeats_; repeat != repeats_ + 4; ++repeat) {
    if (repeat->stride < 0) {
      offset_ += repeat->stride * (repeat->count - 1);
      repeat->stride = -repeat->stride;
    }
    for (Repeat* r = repeat; r != repeats_ && r[-1].stride > r->stride; --r) std::swap(r[-1], *r);
  }
  // An axis joins the span if it leaves less than a cache line unused.
  span_bytes_ = size_of(view_.rows.dtype);
  int apart = 0;
  for (const Repeat repeat : repeats_) {
    if (repeat.count == 1) continue;
    if (apart == 0 && repeat.stride < span_bytes_ + kCacheLine) {
      span_bytes_ += repeat.stride * (repeat.count - 1);
    } else {
      repeats_[apart++] = repeat;
    }
  }
  for (; apart < 4; ++apart) repeats_[apart] = {1, 0};
}

Span* Footprint::append(int64_t page, int64_t slot, int slots, Span* spans, const Span* limit) {
  if (slots != slots_) measure(slots);
  const std::byte* start = view_.rows.at(page, slot, heads_.begin) + offset_;
  // A layout with a third axis apart would need more spans than are worth listing.
  for (int64_t outer = 0; outer < repeats_[1].count; ++outer) {
    for (int64_t inner = 0; inner < repeats_[0].count; ++inner) {
      if (spans == limit) return spans;
      const std::byte* begin = start + outer * repeats_[1].stride + inner * repeats_[0].stride;
      const auto into_line = static_cast<int64_t>(reinterpret_cast<uintptr_t>(begin) % kCacheLine);
      *spans++ = {begin - into_line, round_up(into_line + span_bytes_, 2 * kCacheLine) / 2};
    }
  }
  return spans;
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
