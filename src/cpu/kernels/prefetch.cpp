#include "cpu/kernels/prefetch.h"

#include <algorithm>

namespace attnkit::cpu::ATTNKIT_ISA {

inline void FetchList::add_stream(const std::byte* begin, int64_t bytes) {
  if (streams_ > 0 && bytes != open().bytes) close();
  if (closed_ == capacity_) return;
  if (streams_ == 0) open() = {begin, bytes, {}};
  open().offsets[streams_] = begin - open().begin;
  if (++streams_ < Bundle::kStreams) return;
  ++closed_;
  streams_ = 0;
}

// Too few streams are halved. A fourth that is still missing repeats the first.
void FetchList::close() {
  for (; 2 * streams_ <= Bundle::kStreams; streams_ *= 2) {
    open().bytes = round_up(open().bytes / 2, kCacheLine);
    for (int s = 0; s < streams_; ++s) open().offsets[streams_ + s] = open().offsets[s] + open().bytes;
  }
  ++closed_;
  streams_ = 0;
}

void FetchList::add(const std::byte* start, int64_t bytes, int64_t count, int64_t stride) {
  constexpr int64_t kPage = 4096;
  const auto into_line = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % kCacheLine);
  const int cuts = bytes >= 4 * kPage ? 2 : bytes >= 2 * kPage ? 1 : 0;
  const int64_t length = round_up((into_line + bytes + (1 << cuts) - 1) >> cuts, kCacheLine);
  start -= into_line;
  if (cuts == 0 && count >= Bundle::kStreams) {
    if (streams_ > 0) close();
    const int64_t whole = std::min<int64_t>(count / Bundle::kStreams, capacity_ - closed_);
    // Each stream then goes through consecutive spans.
    const int64_t apart = whole * stride;
    Bundle* bundles = room_ + closed_;
    for (int64_t i = 0; i < whole; ++i)
      bundles[i] = {start + i * stride, length, {0, apart, 2 * apart, 3 * apart}};
    closed_ += static_cast<int>(whole);
    start += Bundle::kStreams * apart;
    count -= Bundle::kStreams * whole;
  }
  for (; count > 0 && closed_ < capacity_; --count, start += stride) {
    for (int part = 0; part < 1 << cuts; ++part) add_stream(start + part * length, length);
  }
}

Prefetcher FetchList::start(int rate) {
  if (streams_ > 0) close();
  const Prefetcher prefetcher(room_, room_ + closed_, rate, level_);
  closed_ = 0;
  return prefetcher;
}

void Footprint::measure(int slots) {
  slots_ = slots;
  offset_ = 0;
  repeats_[0] = {view_.group_elements(), view_.channel_stride};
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

void Footprint::append(int64_t page, int64_t slot, int slots, FetchList& list) {
  if (slots != slots_) measure(slots);
  const std::byte* start = view_.rows.at(page, slot, heads_.begin) + offset_;
  // A layout with a third axis apart would need more spans than are worth listing.
  for (int64_t outer = 0; outer < repeats_[1].count; ++outer) {
    list.add(start + outer * repeats_[1].stride, span_bytes_, repeats_[0].count, repeats_[0].stride);
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
