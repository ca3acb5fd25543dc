// Runs on a team of 16 real threads, however few cores the machine has.

#include <gtest/gtest.h>

#include <filesystem>
#include <set>

#include "buffer.h"

namespace {
constexpr int kCores = 16;
}

// The library asks this how many threads are worth starting, and gets this definition in place of OpenMP's.
extern "C" [[gnu::visibility("default")]] int omp_get_num_procs() noexcept { return kCores; }

namespace attnkit::testing {
namespace {

std::set<std::string> running_threads() {
  std::set<std::string> numbers;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task"))
    numbers.insert(task.path().filename());
  return numbers;
}

TEST(Threads, ASmallCallEndsNoThread) {
  const AttentionCall large({.length = 8192, .kv_heads = 8, .group = 4});
  const AttentionCall small({.length = 1024});
  const Platform platform{.threads = kCores};
  ASSERT_EQ(plan(large.op, platform).threads(), kCores);
  ASSERT_EQ(plan(small.op, platform).threads(), 3);
  paged_attention(large.op, platform);
  const std::set team = running_threads();
  EXPECT_GE(team.size(), kCores);
  for (const AttentionCall* call : {&small, &large}) paged_attention(call->op, platform);
  // A thread that had ended would have come back under another number.
  EXPECT_TRUE(std::ranges::includes(team, running_threads()));
}

TEST(Threads, TakeEveryItemOnceInEveryPhase) {
  for (const AttentionCall::Sizes sizes : {AttentionCall::Sizes{.length = 8192, .kv_heads = 8, .group = 4},
                                           {.length = 4096, .kv_heads = 1, .group = 64},
                                           {.queries = 700, .length = 700, .kv_heads = 4}}) {
    const AttentionCall call(sizes);
    call.randomize();
    paged_attention(call.op, {.threads = 1});
    const std::vector wanted = call.out.copy();
    for (const int threads : {3, kCores, 64}) {
      std::ranges::fill(call.out.values(), std::byte{});
      paged_attention(call.op, {.threads = threads});
      EXPECT_TRUE(call.out.copy() == wanted) << sizes.length << " keys on " << threads << " threads";
    }
  }
}

}  // namespace
}  // namespace attnkit::testing
