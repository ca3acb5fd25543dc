#pragma once

// A workspace is one allocation, so AddressSanitizer would miss a kernel that runs from one of its pieces
// into the next. In a build with it, forbidden bytes stand between them.

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace attnkit::cpu {

#ifdef __SANITIZE_ADDRESS__
inline constexpr size_t kFenceBytes = 256;
inline void put_up_fence(std::byte* place) { __asan_poison_memory_region(place, kFenceBytes); }
inline void take_down_fences(std::byte* memory, size_t bytes) {
  __asan_unpoison_memory_region(memory, bytes);
}
#else
inline constexpr size_t kFenceBytes = 0;
[[gnu::always_inline]] inline void put_up_fence(std::byte* /*place*/) {}
inline void take_down_fences(std::byte* /*memory*/, size_t /*bytes*/) {}
#endif

}  // namespace attnkit::cpu
