#pragma once

// A workspace is one allocation, so AddressSanitizer would miss a kernel that runs from one of its arrays
// into the next. In a build with it, redzones of forbidden bytes stand between them.

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace attnkit::cpu {

#ifdef __SANITIZE_ADDRESS__
inline constexpr size_t kRedzoneBytes = 256;
inline void mark_redzone(std::byte* place) { __asan_poison_memory_region(place, kRedzoneBytes); }
inline void clear_redzones(std::byte* memory, size_t bytes) { __asan_unpoison_memory_region(memory, bytes); }
#else
inline constexpr size_t kRedzoneBytes = 0;
[[gnu::always_inline]] inline void mark_redzone(std::byte* /*place*/) {}
inline void clear_redzones(std::byte* /*memory*/, size_t /*bytes*/) {}
#endif

}  // namespace attnkit::cpu
