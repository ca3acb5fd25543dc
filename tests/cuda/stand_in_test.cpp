// The stand-in has to show the faults that it is there for.

#include <gtest/gtest.h>

#include <vector>

#include "cuda/common/ptx.h"

namespace {

namespace ptx = attnkit::cuda::ptx;

constexpr int kThreads = 64;

// What one copy moves.
struct alignas(16) Vector {
  int first;
};

struct Arguments {
  const Vector* input;
  int* output;
  bool waits;
  bool meets;
};

Vector* shared_vectors() { return reinterpret_cast<Vector*>(ptx::shared_memory()); }

void reverse(Arguments a) {
  ptx::copy_async(shared_vectors() + threadIdx.x, a.input + threadIdx.x);
  ptx::commit_copies();
  a.waits ? ptx::wait_for_groups<0>() : ptx::wait_for_groups<1>();
  if (a.meets) __syncthreads();
  a.output[threadIdx.x] = shared_vectors()[kThreads - 1 - threadIdx.x].first;
  ptx::wait_for_copies();
}

cudaError_t launch(void (*kernel)(Arguments), const Arguments& arguments = {},
                   size_t shared_bytes = sizeof(Vector) * kThreads) {
  const cudaLaunchConfig_t config{1, kThreads, shared_bytes, nullptr};
  return cudaLaunchKernelEx(&config, kernel, arguments);
}

bool reverses(bool waits, bool meets) {
  std::vector<Vector> input(kThreads);
  std::vector<int> output(kThreads);
  for (int i = 0; i < kThreads; ++i) input[i].first = i;
  launch(reverse, {input.data(), output.data(), waits, meets});
  return std::equal(input.begin(), input.end(), output.rbegin(),
                    [](Vector x, int y) { return x.first == y; });
}

TEST(StandIn, ShowsAMissingWaitOrBarrier) {
  EXPECT_TRUE(reverses(true, true));
  EXPECT_FALSE(reverses(false, true));
  EXPECT_FALSE(reverses(true, false));
}

TEST(StandIn, RefusesSharedMemoryThatWasNotAskedFor) {
  EXPECT_EQ(launch([](Arguments) {}, {}, 64 << 10), cudaErrorInvalidValue);
}

TEST(StandInDeathTest, EndsOnMisuse) {
  const auto half_meets = [](Arguments) { threadIdx.x < 32 ? __syncthreads() : void(); };
  EXPECT_DEATH(launch(half_meets), "some warps ended");
  const auto half_shuffles = [](Arguments) { threadIdx.x % 2 == 0 ? __syncwarp() : void(); };
  EXPECT_DEATH(launch(half_shuffles), "different ways");
  const auto misaligned = [](Arguments) {
    uint32_t matrices[4];
    ptx::load_matrices<false>(matrices, ptx::shared_memory() + 4);
  };
  EXPECT_DEATH(launch(misaligned), "not aligned");
  const std::vector<Vector> too_short(kThreads - 1);
  std::vector<int> output(kThreads);
  EXPECT_DEATH(launch(reverse, {too_short.data(), output.data(), true, true}), "heap-buffer-overflow");
}

}  // namespace
