#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>

#include "buffer.h"
#include "error_of.h"

namespace {
std::atomic<int> allocations;
}

// Never inlined, or GCC would see free() called on the result of a new.
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}
[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return operator new(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace attnkit::testing {
namespace {

TEST(Plan, ServesEveryLayerWithoutAllocating) {
  const AttentionCall first({.length = 3000});
  const AttentionCall second({.length = 3000});
  second.randomize();
  paged_attention(second.op);
  const std::vector wanted = second.out.copy();
  std::ranges::fill(second.out.values(), std::byte{});

  const Plan schedule = plan(first.op);
  std::vector<std::byte> workspace(schedule.workspace_bytes());
  const int before = allocations;
  run(second.op, schedule, workspace);
  EXPECT_EQ(allocations, before);
  EXPECT_GT(before, 0);
  EXPECT_TRUE(second.out.copy() == wanted);
}

TEST(Plan, IsRefusedForAnotherCallOrASmallWorkspace) {
  AttentionCall call({});
  const Plan schedule = plan(call.op);
  std::vector<std::byte> workspace(schedule.workspace_bytes());
  const auto attempt = [&](std::span<std::byte> memory) {
    return error_of([&] { run(call.op, schedule, memory); });
  };
  EXPECT_TRUE(attempt(std::span(workspace).subspan(1)).starts_with("paged_attention: workspace has"));
  --call.length;
  EXPECT_TRUE(attempt(workspace).starts_with("paged_attention: plan was made for other"));
  ++call.length;
  call.table.values<int32_t>()[5] = 64;
  EXPECT_TRUE(attempt(workspace).starts_with("paged_attention: block_tables[0, 5] is 64"));
  EXPECT_TRUE(
      error_of([&] { plan(AttentionCall({}).op, {.threads = 0}); }).starts_with("paged_attention: platform"));
}

TEST(Plan, SplitsOneLongKvSequenceOverAllThreads) {
  const AttentionCall call({.length = 65536, .kv_heads = 1});
  const Plan schedule = plan(call.op, {.threads = 16});
  EXPECT_EQ(schedule.threads(), 16);
  EXPECT_TRUE(schedule.describe().ends_with("  attend, items: 32\n  merge, items: 1\n"))
      << schedule.describe();
}

TEST(Plan, WorkspaceDoesNotGrowWithQueriesTimesKeys) {
  for (const int64_t queries : {1, 16, 256, 4096, 65536}) {
    for (const int64_t length : {1 << 16, 1 << 20}) {
      const AttentionCall call(
          {.dtype = DType::kBFloat16, .queries = queries, .length = length, .group = 4, .channels = 128});
      EXPECT_LT(plan(call.op, {.threads = 2}).workspace_bytes(), 4 << 20) << queries << " x " << length;
    }
  }
}

TEST(Plan, TheIndexersAndSparseAttentionsWorkspacesStaySmall) {
  for (const int64_t queries : {1, 8, 2048}) {
    for (const int64_t length : {1 << 15, 1 << 20}) {
      const AttentionCall call({.dtype = DType::kBFloat16,
                                .queries = queries,
                                .length = length,
                                .kv_heads = 1,
                                .group = 64,
                                .channels = 128});
      const Buffer weights(DType::kFloat32, {queries, 64});
      const Buffer indices(DType::kInt32, {queries, 1, 2048});
      const PagedAttention& a = call.op;
      const LightningIndexer indexer{.query = a.query,
                                     .key_cache = a.key_cache,
                                     .weights = weights.tensor(),
                                     .block_tables = a.block_tables,
                                     .context_lens = a.context_lens,
                                     .query_lens = a.query_lens,
                                     .indices = indices.tensor()};
      const SparseAttention sparse{.query = a.query,
                                   .key_cache = a.key_cache,
                                   .value_cache = a.value_cache,
                                   .indices = indices.tensor(),
                                   .block_tables = a.block_tables,
                                   .context_lens = a.context_lens,
                                   .query_lens = a.query_lens,
                                   .out = a.out};
      for (const Plan& schedule : {plan(indexer, {.threads = 2}), plan(sparse, {.threads = 2})}) {
        EXPECT_LT(schedule.workspace_bytes(), 8 << 20) << schedule.describe();
        EXPECT_EQ(schedule.threads(), 2);
      }
    }
  }
}

TEST(Plan, IsRefusedWhereQueriesSeeOtherKeys) {
  const AttentionCall call({.queries = 300, .length = 300});
  const Buffer positions(DType::kInt32, {300});
  positions.values<int32_t>().back() = 299;
  std::vector<PagedAttention> ops(4, call.op);  // between them, the queries of each see all the keys
  ops[1].window = 10;
  ops[2].causal = false;
  ops[3].query_positions = positions.tensor();
  for (const PagedAttention& planned : ops) {
    const Plan schedule = plan(planned);
    std::vector<std::byte> workspace(schedule.workspace_bytes());
    for (const PagedAttention& op : ops) {
      EXPECT_EQ(error_of([&] { run(op, schedule, workspace); }) == "no error", &op == &planned);
    }
  }
}

TEST(Platform, HasTheHostsInstructionSetUnlessToldOtherwise) {
  EXPECT_EQ(Platform{.threads = 8}.isa, Platform::host().isa);
}

TEST(Check, RefusesAMissingOutput) {
  AttentionCall call({});
  call.op.out = {};
  EXPECT_EQ(error_of([&] { check(call.op); }), "paged_attention: out has no data, but needs some");
}

}  // namespace
}  // namespace attnkit::testing
