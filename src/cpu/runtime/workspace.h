#pragma once

#include <cstddef>
#include <span>

namespace attnkit::cpu {

// Huge pages take fewer page faults and TLB misses. The system may ignore the request.
void ask_for_huge_pages(void* memory, size_t bytes);

// Memory for the one-call forms. Each thread keeps its own between calls, because faulting in fresh
// pages would cost a short call more than its arithmetic.
class ThreadWorkspace {
 public:
  explicit ThreadWorkspace(size_t bytes);
  ThreadWorkspace(const ThreadWorkspace&) = delete;
  ThreadWorkspace& operator=(const ThreadWorkspace&) = delete;
  ~ThreadWorkspace();

  std::span<std::byte> memory() const { return memory_; }

 private:
  std::span<std::byte> memory_;
};

// Gives the calling thread's workspace, and the allocator's free memory, back to the system.
void release_memory();

}  // namespace attnkit::cpu
