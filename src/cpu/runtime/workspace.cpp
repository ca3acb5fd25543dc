#include "cpu/runtime/workspace.h"

#include <sys/mman.h>

#include <memory>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace attnkit::cpu {
namespace {

struct KeptMemory {
  std::unique_ptr<std::byte[]> bytes;
  size_t size = 0;
};
thread_local KeptMemory kept;

}  // namespace

void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, memory, bytes) != nullptr) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
}

ThreadWorkspace::ThreadWorkspace(size_t bytes) {
  if (bytes > kept.size) {
    kept = {};
    kept = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};
    ask_for_huge_pages(kept.bytes.get(), bytes);
  }
  memory_ = {kept.bytes.get(), bytes};
}

ThreadWorkspace::~ThreadWorkspace() {
  constexpr size_t kMostKept = size_t{64} << 20;
  if (kept.size > kMostKept) kept = {};
}

void release_memory() {
  kept = {};
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace attnkit::cpu
