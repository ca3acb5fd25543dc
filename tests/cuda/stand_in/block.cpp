#include "block.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

// Saves the registers that a call keeps, and goes on from another stack. swapcontext would add a system call.
extern "C" void stand_in_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl stand_in_switch
  .hidden stand_in_switch
stand_in_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace stand_in {
namespace {

constexpr size_t kStackWords = 8192 + 8;  // not a power of two, so that the stacks share no cache set
constexpr int kSavedRegisters = 6;
constexpr int kJunk = 0xff;
constexpr int kCopyBytes = 16;

struct Copy {
  void* to;
  int64_t group;
  std::array<std::byte, kCopyBytes> data;
};

struct Thread {
  void* stack_pointer = nullptr;
  std::vector<Copy> copies;
  int64_t open_group = 0;
};

struct Warp {
  std::array<void*, kLanes> operands{};
  void (*instruction)(void* const*) = nullptr;
  int at_instruction = 0;
  int at_barrier = 0;
  int ended = 0;
};

alignas(16) void* stacks[kMostThreads][kStackWords];
Thread threads[kMostThreads];
const std::function<void()>* thread_body;
void* scheduler;
std::byte* shared;
size_t shared_size;
Warp warp;          // the one that is running
int lanes_run;      // in this round
int lane_order;     // lane i runs as number i ^ lane_order
bool any_flag;      // at the barrier that is filling
bool barrier_flag;  // at the one before

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "CUDA stand-in: block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, message);
  std::abort();
}

// Hands over to the round's next lane, or after its last to the scheduler.
void run_next(void** from) {
  if (lanes_run == kLanes) return stand_in_switch(from, scheduler);
  threadIdx = threadIdx.x / kLanes * kLanes + (lanes_run++ ^ lane_order);
  stand_in_switch(from, threads[threadIdx.x].stack_pointer);
}

void yield() { run_next(&threads[threadIdx.x].stack_pointer); }

void thread_main() {
  (*thread_body)();
  if (!threads[threadIdx.x].copies.empty()) fail("it ended before its copies had landed");
  ++warp.ended;
  yield();
}

// Until its next barrier. Returns whether it has ended.
bool run_warp(int index, std::minstd_rand& random) {
  do {
    warp.at_instruction = warp.at_barrier = warp.ended = 0;
    lanes_run = 0;
    lane_order = static_cast<int>(random() % kLanes);
    threadIdx = index * kLanes;
    run_next(&scheduler);
    if (std::max({warp.at_instruction, warp.at_barrier, warp.ended}) != kLanes)
      fail("its warp's lanes went different ways");
    if (warp.at_instruction > 0) warp.instruction(warp.operands.data());
  } while (warp.at_instruction > 0);
  return warp.ended > 0;
}

}  // namespace

void run_block(int thread_count, size_t shared_bytes, const std::function<void()>& thread) {
  static std::minstd_rand random;
  // Of the exact size, so that AddressSanitizer sees any overrun.
  std::vector<std::byte> memory(shared_bytes, std::byte{kJunk});
  shared = memory.data();
  shared_size = shared_bytes;
  thread_body = &thread;
  if (thread_count % kLanes != 0) fail("its block has a partial warp");
  for (int t = 0; t < thread_count; ++t) {
    void** entry = &stacks[t][kStackWords - 2];  // which leaves the stack aligned as after a call
    *entry = reinterpret_cast<void*>(thread_main);
    threads[t].stack_pointer = entry - kSavedRegisters;
  }
  std::vector<int> warps(thread_count / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  for (size_t ended = 0; ended < warps.size();) {
    if (ended > 0) fail("some warps ended while others wait at a barrier");
    std::shuffle(warps.begin(), warps.end(), random);
    barrier_flag = any_flag;
    any_flag = false;
    for (const int index : warps) ended += run_warp(index, random) ? 1 : 0;
  }
}

int lane() { return static_cast<int>(threadIdx.x % kLanes); }

std::byte* shared_memory() { return shared; }

void require_shared(const void* address, size_t bytes) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared);
  if (offset >= shared_size || offset + bytes > shared_size) fail("an address is outside shared memory");
  if (offset % bytes != 0) fail("an address in shared memory is not aligned");
}

bool meet_block(bool flag) {
  any_flag = any_flag || flag;
  ++warp.at_barrier;
  yield();
  return barrier_flag;
}

void meet_warp(void* operands, void (*instruction)(void* const*)) {
  if (warp.at_instruction++ > 0 && warp.instruction != instruction)
    fail("its warp's lanes are at different instructions");
  warp.instruction = instruction;
  warp.operands[lane()] = operands;
  yield();
}

void start_copy(void* to, const void* from, bool present) {
  require_shared(to, kCopyBytes);
  if (reinterpret_cast<uintptr_t>(from) % kCopyBytes != 0) fail("a copy's source is not aligned");
  Thread& thread = threads[threadIdx.x];
  Copy& copy = thread.copies.emplace_back(Copy{to, thread.open_group, {}});
  // With a constant size the call would be inlined, and AddressSanitizer would not check it.
  static volatile size_t bytes = kCopyBytes;
  if (present) std::memcpy(copy.data.data(), from, bytes);
  std::memset(to, kJunk, kCopyBytes);
}

void commit_copies() { ++threads[threadIdx.x].open_group; }

void land_copies(int pending_groups) {
  Thread& thread = threads[threadIdx.x];
  std::erase_if(thread.copies, [&](const Copy& copy) {
    const bool lands = copy.group < thread.open_group - pending_groups;
    if (lands) std::memcpy(copy.to, copy.data.data(), kCopyBytes);
    return lands;
  });
}

}  // namespace stand_in
