#include <gtest/gtest.h>

#include "buffer.h"

namespace attnkit::testing {
namespace {

constexpr DType kAllTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8};

class Attention : public ::testing::TestWithParam<Isa> {};
INSTANTIATE_TEST_SUITE_P(, Attention, ::testing::ValuesIn(supported_isas()),
                         [](const auto& test) { return std::string(name_of(test.param)); });

// Runs in a workspace of exactly the plan's size, which starts full of NaN.
template <class Op>
void run_in_exact_workspace(const Op& op, const Platform& platform) {
  const Plan schedule = plan(op, platform);
  const Buffer workspace(DType::kInt8, {static_cast<int64_t>(schedule.workspace_bytes())});
  std::ranges::fill(workspace.values(), std::byte{0xff});
  run(op, schedule, workspace.values());
}

TEST_P(Attention, WorkspaceSufficesAtEveryLength) {
  constexpr int64_t kLongest = 2048;
  for (const int64_t group : {1, 3, 8}) {
    AttentionCall call({.length = kLongest, .group = group, .channels = 8});
    const std::span values = call.values.values<float>();
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i >> 4);  // the key's position
    for (call.length = 1; call.length <= kLongest; ++call.length) {
      call.out.values<float>().back() = -1;
      run_in_exact_workspace(call.op, {.isa = GetParam(), .threads = 2});
      ASSERT_FLOAT_EQ(call.out.values<float>().back(), static_cast<float>(call.length - 1) / 2);
    }
  }
}

TEST_P(Attention, NoPlatformChangesABitOrTouchesMemoryPastATensor) {
  for (const DType dtype : kAllTypes) {
    for (const int64_t queries : {1, 3, 45}) {
      for (const int64_t channels : {7, 64}) {
        AttentionCall call({.dtype = dtype,
                            .queries = queries,
                            .length = 1101,
                            .kv_heads = 3,
                            .group = 3,
                            .channels = channels});
        call.randomize();
        const Buffer mask(DType::kFloat16, {call.length});
        call.op.mask = mask.tensor();
        paged_attention(call.op, {.isa = GetParam()});
        const std::vector wanted = call.out.copy();
        for (const auto& [threads, cache_bytes] : {std::pair(2, 1 << 20), {3, 1 << 10}, {64, 1 << 24}}) {
          std::ranges::fill(call.out.values(), std::byte{});
          run_in_exact_workspace(call.op, {GetParam(), threads, cache_bytes});
          ASSERT_TRUE(call.out.copy() == wanted) << name_of(dtype) << ", " << queries << ", " << threads;
        }
      }
    }
  }
}

TEST_P(Attention, TheIndexerChoosesTheSameOnAnyPlatformWithinItsWorkspace) {
  for (const int64_t top_k : {1, 100, 7000}) {
    const AttentionCall call(
        {.dtype = DType::kBFloat16, .queries = 3, .length = 6001, .group = 5, .channels = 70});
    call.randomize();
    const Buffer indices(DType::kInt32, {3, 2, top_k});
    const PagedAttention& a = call.op;
    const LightningIndexer op{.query = a.query,
                              .key_cache = a.key_cache,
                              .weights = {a.query.data, DType::kBFloat16, {3, 10}},
                              .block_tables = a.block_tables,
                              .context_lens = a.context_lens,
                              .query_lens = a.query_lens,
                              .top_k = top_k,
                              .indices = indices.tensor()};
    lightning_indexer(op, {.isa = Isa::kPortable});
    const std::vector wanted = indices.copy();
    for (const int threads : {1, 2, 3, 64}) {
      std::ranges::fill(indices.values(), std::byte{});
      run_in_exact_workspace(op, {GetParam(), threads});
      ASSERT_TRUE(indices.copy() == wanted) << top_k << ", " << threads;
    }
  }
}

TEST_P(Attention, TheLargestInt8DotProductDoesNotOverflow) {
  for (const int64_t channels : {512, 1024}) {
    AttentionCall call({.dtype = DType::kInt8, .length = 1, .kv_heads = 1, .channels = channels});
    const Buffer query(DType::kBFloat16, call.op.query.shape);
    const Buffer out(DType::kBFloat16, call.op.query.shape);
    std::ranges::fill(query.values<uint16_t>(), 0xbf80);  // -1
    std::ranges::fill(call.keys.values<int8_t>(), -128);
    float lse = 0;
    call.op.query = query.tensor();
    call.op.query_scale.reset();
    call.op.scale = 1;
    call.op.out = out.tensor();
    call.op.lse = MutableTensor(&lse, DType::kFloat32, {1, 1});
    paged_attention(call.op, {.isa = GetParam()});
    EXPECT_FLOAT_EQ(lse, 1.28F * static_cast<float>(channels));
  }
}

}  // namespace
}  // namespace attnkit::testing
