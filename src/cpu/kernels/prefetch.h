#pragma once

// Pages lie anywhere, so the hardware cannot guess the next one. The GEMMs fetch what comes next from
// inside their loops, a few lines a step, which keeps memory busy while they compute.

#include "cpu/kernels/base.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The cache that a line is fetched into. The values are the builtin's.
enum class CacheLevel : uint8_t { kFirst = 3, kSecond = 2 };

// The empty statement has a side effect: without one, GCC takes a function that only prefetches for one that
// does nothing, and drops the calls to it.
template <CacheLevel Level = CacheLevel::kSecond>
[[gnu::always_inline]] inline void prefetch(const void* address) {
  __builtin_prefetch(address, 0, static_cast<int>(Level));
  asm volatile("");
}

inline void prefetch_bytes(const std::byte* start, int bytes) {
  for (int byte = 0; byte < bytes; byte += kCacheLine) prefetch(start + byte);
}

// A bundle is several streams of one length that are fetched side by side. A core keeps more lines in flight
// with several ascending streams than with one, if they lie in different pages of memory.
struct Bundle {
  static constexpr int kStreams = 4;

  const std::byte* begin;
  int64_t bytes;
  int64_t offsets[kStreams];  // from `begin` to each stream
};

// A cursor over bundles, small enough to live in a loop's registers.
class Prefetcher {
 public:
  static constexpr int kFullRate = 256;
  // A step asks for at least this much.
  static constexpr int kLeastBytes = Bundle::kStreams * kCacheLine;

  Prefetcher() = default;
  // At less than the full rate it spreads the same lines over more steps.
  Prefetcher(const Bundle* bundles, const Bundle* bundles_end, int rate, CacheLevel level)
      : following_(bundles), bundles_end_(bundles_end), rate_(rate), level_(level) {}

  // A loop calls this each time that it has consumed `Bytes`.
  template <int Bytes>
  [[gnu::always_inline]] void step() {
    if (next_ >= end_) {
      if (following_ == bundles_end_) return;
      next_ = following_->begin;
      end_ = next_ + following_->bytes;
      ++following_;
    }
    level_ == CacheLevel::kFirst ? fetch<Bytes, CacheLevel::kFirst>() : fetch<Bytes, CacheLevel::kSecond>();
    next_ += static_cast<uint64_t>(Bytes / Bundle::kStreams * rate_) / kFullRate;
  }

  // Fetches all that is left.
  void drain() {
    rate_ = kFullRate;
    while (next_ < end_ || following_ != bundles_end_) step<kLeastBytes>();
  }

 private:
  template <int Bytes, CacheLevel Level>
  [[gnu::always_inline]] void fetch() const {
    unroll<ceil_div(Bytes, kLeastBytes)>([&](auto line) {
      unroll<Bundle::kStreams>([&](auto stream) {
        prefetch<Level>(next_ + (stream == 0 ? 0 : following_[-1].offsets[stream]) + line * kCacheLine);
      });
    });
  }

  const std::byte* next_ = nullptr;
  const std::byte* end_ = nullptr;
  const Bundle* following_ = nullptr;
  const Bundle* bundles_end_ = nullptr;
  int64_t rate_ = 0;
  CacheLevel level_ = CacheLevel::kSecond;
};

// Bundles spans of memory, and leaves out those for which it has no room.
class FetchList {
 public:
  FetchList(Bundle* room, int capacity, CacheLevel level = CacheLevel::kSecond)
      : room_(room), capacity_(capacity), level_(level) {}

  // Adds `count` spans of `bytes`, which lie `stride` apart.
  void add(const std::byte* start, int64_t bytes, int64_t count, int64_t stride);
  // Empties the list. The prefetcher is valid until the next `add`.
  Prefetcher start(int rate);

 private:
  void add_stream(const std::byte* begin, int64_t bytes);
  Bundle& open() const { return room_[closed_]; }
  void close();

  Bundle* room_;
  int capacity_;
  CacheLevel level_;
  int closed_ = 0;
  int streams_ = 0;  // of the open bundle
};

// The memory that some heads of consecutive slots occupy in one page, as few spans as the layout allows.
class Footprint {
 public:
  Footprint() = default;
  Footprint(const PagedView& view, Range heads) : view_(view), heads_(heads) {}

  void append(int64_t page, int64_t slot, int slots, FetchList& list);

 private:
  struct Repeat {
    int64_t count;
    int64_t stride;
  };

  void measure(int slots);

  PagedView view_;
  Range heads_;
  int slots_ = 0;  // the number of slots that the members below were measured for
  int64_t offset_ = 0;
  int64_t span_bytes_ = 0;
  Repeat repeats_[4] = {};  // innermost first
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
