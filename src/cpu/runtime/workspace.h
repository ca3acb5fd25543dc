#pragma once

#include <cstddef>
#include <span>

#include "cpu/schedule/schedule.h"

namespace attnkit::cpu {

// Huge pages take fewer page faults and TLB misses. The system may ignore the request.
void ask_for_huge_pages(void* memory, size_t bytes);

// Where a run's memory lies.
struct Workspace {
  // Carves a caller's memory, which has the plan's workspace_bytes.
  static Workspace in(std::span<std::byte> memory, const Schedule& schedule);

  std::byte* scratch_of(int thread) const { return scratch + thread * scratch_stride; }

  std::byte* shared = nullptr;
  std::byte* scratch = nullptr;
  size_t scratch_stride = 0;
};

// Memory for a call that brings none. The calling thread keeps it between calls, because faulting in fresh
// pages would cost a short call more than its arithmetic. A worker's scratch lies in the same pages for every
// operator, and it is the first to touch them, so Linux takes them from its own socket.
class KeptWorkspace : public Workspace {
 public:
  explicit KeptWorkspace(const Schedule& schedule);
  KeptWorkspace(const KeptWorkspace&) = delete;
  KeptWorkspace& operator=(const KeptWorkspace&) = delete;
  ~KeptWorkspace();
};

// Gives the calling thread's workspace, and the allocator's free memory, back to the system.
void release_memory();

}  // namespace attnkit::cpu
