#pragma once

// One block of threads, as fibers. It is as unkind as a GPU may be: warps and lanes run in a random order,
// each as far as it can, shared memory starts as NaNs, and an asynchronous copy spoils its target until its
// wait.

#include <cstddef>
#include <functional>

namespace stand_in {

inline constexpr int kLanes = 32;
inline constexpr int kMostThreads = 1024;

void run_block(int threads, size_t shared_bytes, const std::function<void()>& thread);

// The rest are for the running thread. Misuse ends the process with a message.

int lane();
std::byte* shared_memory();
void require_shared(const void* address, size_t bytes);  // which is also its alignment

// Returns whether any thread gave true.
bool meet_block(bool flag);
// Once all the lanes have come with the same instruction, it runs once, on all their operands.
void meet_warp(void* operands, void (*instruction)(void* const* lanes));

void start_copy(void* to, const void* from, bool present);  // of 16 bytes, or else of zeros
void commit_copies();
void land_copies(int pending_groups);

}  // namespace stand_in
