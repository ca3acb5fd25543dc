#include "cpu/runtime/workspace.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <new>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace attnkit::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// Parts of one size, in pages that nothing has touched before and that no two parts share.
class Parts {
 public:
  Parts() = default;
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;
  ~Parts() { release(); }

  std::byte* data() const { return data_; }
  size_t count() const { return count_; }
  size_t stride() const { return stride_; }

  void reserve(size_t count, size_t bytes) {
    if (bytes == 0 || (count <= count_ && bytes <= stride_)) return;
    // Room for the earlier calls too spares alternating calls new pages, but may be far more than any needs.
    if (!map(std::max(count, count_), std::max(bytes, stride_)) && !map(count, bytes)) throw std::bad_alloc();
  }

  void release_if_over(size_t bytes) {
    if (count_ * stride_ > bytes) release();
  }

  void release() {
    if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
    mapping_ = {};
    count_ = stride_ = 0;
  }

 private:
  bool map(size_t count, size_t bytes) {
    release();
    const bool is_huge = bytes >= kHugePage / 2;
    const int64_t page = is_huge ? int64_t{kHugePage} : sysconf(_SC_PAGESIZE);
    const size_t stride = round_up(static_cast<int64_t>(bytes), page);
    size_t size = count * stride + page;  // with room to align it
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return false;
#ifdef MADV_HUGEPAGE
    madvise(memory, size, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
    mapping_ = {static_cast<std::byte*>(memory), size};
    data_ = static_cast<std::byte*>(std::align(page, count * stride, memory, size));
    count_ = count;
    stride_ = stride;
    return true;
  }

  std::span<std::byte> mapping_;
  std::byte* data_ = nullptr;
  size_t count_ = 0;
  size_t stride_ = 0;
};

thread_local Parts kept_shared;
thread_local Parts kept_scratch;

}  // namespace

void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (std::align(kHugePage, kHugePage, memory, bytes) != nullptr) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
}

Workspace Workspace::in(std::span<std::byte> memory, const Schedule& schedule) {
  std::byte* shared = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) % kCacheLine);
  return {shared, shared + schedule.shared_bytes, schedule.scratch_bytes};
}

KeptWorkspace::KeptWorkspace(const Schedule& schedule) {
  kept_shared.reserve(1, schedule.shared_bytes);
  kept_scratch.reserve(schedule.threads, schedule.scratch_bytes);
  shared = kept_shared.data();
  scratch = kept_scratch.data();
  scratch_stride = kept_scratch.stride();
}

KeptWorkspace::~KeptWorkspace() {
  const size_t most_kept = kept_workspace_bytes(static_cast<int64_t>(kept_scratch.count()));
  kept_shared.release_if_over(most_kept);
  kept_scratch.release_if_over(most_kept);
}

void release_memory() {
  kept_shared.release();
  kept_scratch.release();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace attnkit::cpu
