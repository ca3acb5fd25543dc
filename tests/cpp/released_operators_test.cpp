// A program written against the headers of version 0.1, which has to compile and pass unchanged. It names
// every member of every operator in order, and pins its type and its default. A struct may gain members.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
#include <vector>

#include "attnkit/attention.h"
#include "attnkit/attnkit.h"
#include "attnkit/compress_kv_cache.h"
#include "attnkit/cuda.h"
#include "attnkit/floyd_attention.h"
#include "attnkit/lightning_indexer.h"
#include "attnkit/merge_attention.h"
#include "attnkit/paged_attention.h"
#include "attnkit/rope_quant_kvcache.h"
#include "attnkit/sparse_attention.h"
#include "attnkit/write_kv_cache.h"

namespace attnkit {
namespace {

using std::nullopt;
using std::optional;
using std::same_as;

// The members have exactly this type, and hold nothing by default.
template <class Type, same_as<Type>... Members>
void expect_unset(const Members&... members) {
  const auto is_unset = [](const Type& member) {
    if constexpr (std::derived_from<Type, Tensor>) {
      return member.data == nullptr;
    } else {
      return !member.has_value();
    }
  };
  EXPECT_TRUE((is_unset(members) && ...));
}

template <class Type>
void expect_default(const same_as<Type> auto& member, Type wanted) {
  EXPECT_EQ(member, wanted);
}

// Runs `op` through check, plan and run, and then through both forms of its one-call function. Each has to
// turn a cleared `result` into `wanted`.
template <class Op, class Number>
void expect_result(const Op& op, void (*one_call)(const Op&, const Platform&), const auto& on_this_machine,
                   std::span<Number> result, const std::vector<float>& wanted) {
  // A library without CUDA lacks these symbols, so only their types are named.
  static_assert(same_as<decltype(cuda::workspace_bytes<Op>), size_t(const Op&, int)>);
  static_assert(same_as<decltype(cuda::run<Op>), void(const Op&, std::span<std::byte>, const cuda::Stream&)>);

  void (*const check_op)(const Op&) = check;
  Plan (*const plan_op)(const Op&, const Platform&) = plan;
  void (*const run_op)(const Op&, const Plan&, std::span<std::byte>) = run;
  const auto expect_and_clear = [&] {
    ASSERT_EQ(result.size(), wanted.size());
    for (size_t i = 0; i < result.size(); ++i) EXPECT_FLOAT_EQ(static_cast<float>(result[i]), wanted[i]);
    std::ranges::fill(result, Number{});
  };
  check_op(op);
  for (const Plan& schedule : {plan_op(op, Platform::host(1)), plan(op)}) {
    std::vector<std::byte> workspace(schedule.workspace_bytes());
    run_op(op, schedule, workspace);
    expect_and_clear();
  }
  one_call(op, Platform::host(1));
  expect_and_clear();
  on_this_machine(op);
  expect_and_clear();
  EXPECT_THROW(check_op(Op{}), Error);
}

#define EXPECT_RESULT(function, op, result, ...)                                                       \
  expect_result(                                                                                       \
      op, function, [](const auto& call) { function(call); }, std::span(result.data(), result.size()), \
      __VA_ARGS__)

// Two keys of two channels, in one page. The keys are unit vectors, so a query of zeros weighs them alike.
using Pair = std::array<float, 2>;
using Quad = std::array<float, 4>;
constexpr Pair kZeros{0, 0}, kOnes{1, 1}, kRising{1, 2};
constexpr Quad kKeys{1, 0, 0, 1}, kValues{1, 2, 3, 6};
constexpr int32_t kCounting[] = {0, 1, 2};

Tensor input(std::span<const float> values, const Dims& shape) {
  return {values.data(), DType::kFloat32, shape};
}
MutableTensor output(std::span<float> values, const Dims& shape) {
  return {values.data(), DType::kFloat32, shape};
}
Tensor counting_from(int first, const Dims& shape) { return {kCounting + first, DType::kInt32, shape}; }

CacheTarget target(Quad& pages) {
  return {.pages = output(pages, {1, 2, 1, 2}),
          .channel_scale = nullopt,
          .zero = nullopt,
          .token_scale = nullopt};
}

TEST(Released, PagedAttention) {
  Pair out{};
  std::array<float, 1> lse{};
  const PagedAttention op{.query = input(kZeros, {1, 1, 2}),
                          .key_cache = input(kKeys, {1, 2, 1, 2}),
                          .value_cache = input(kValues, {1, 2, 1, 2}),
                          .block_tables = counting_from(0, {1, 1}),
                          .context_lens = counting_from(2, {1}),
                          .query_lens = counting_from(1, {1}),
                          .query_positions = counting_from(1, {1}),
                          .scale = 1.0,
                          .causal = true,
                          .window = 2,
                          .softcap = 30.0,
                          .mask = nullopt,
                          .alibi_slopes = nullopt,
                          .sinks = nullopt,
                          .sequence_scale = nullopt,
                          .slot_bias = nullopt,
                          .key_scale = nullopt,
                          .key_zero = nullopt,
                          .value_scale = nullopt,
                          .value_zero = nullopt,
                          .query_scale = nullopt,
                          .probability_scale = nullopt,
                          .out = output(out, {1, 1, 2}),
                          .lse = output(lse, {1, 1})};
  EXPECT_RESULT(paged_attention, op, out, {2, 4});
  EXPECT_FLOAT_EQ(lse[0], std::log(2.0F));

  const PagedAttention d;
  expect_unset<Tensor>(d.query, d.key_cache, d.value_cache, d.block_tables, d.context_lens);
  expect_unset<optional<Tensor>>(d.query_lens, d.query_positions, d.mask, d.alibi_slopes, d.sinks,
                                 d.sequence_scale, d.slot_bias, d.key_scale, d.key_zero, d.value_scale,
                                 d.value_zero, d.query_scale, d.probability_scale);
  expect_unset<optional<double>>(d.scale, d.softcap);
  expect_unset<optional<int64_t>>(d.window);
  expect_default<bool>(d.causal, true);
  expect_unset<MutableTensor>(d.out);
  expect_unset<optional<MutableTensor>>(d.lse);
}

TEST(Released, SparseAttention) {
  Pair out{};
  const SparseAttention op{.query = input(kZeros, {1, 1, 2}),
                           .key_cache = input(kKeys, {1, 2, 1, 2}),
                           .value_cache = input(kValues, {1, 2, 1, 2}),
                           .indices = counting_from(1, {1, 1, 1}),
                           .block_tables = counting_from(0, {1, 1}),
                           .context_lens = counting_from(2, {1}),
                           .query_lens = nullopt,
                           .scale = 1.0,
                           .key_scale = nullopt,
                           .key_zero = nullopt,
                           .value_scale = nullopt,
                           .value_zero = nullopt,
                           .out = output(out, {1, 1, 2}),
                           .lse = nullopt};
  EXPECT_RESULT(sparse_attention, op, out, {3, 6});

  const SparseAttention d;
  expect_unset<Tensor>(d.query, d.key_cache, d.value_cache, d.indices, d.block_tables, d.context_lens);
  expect_unset<optional<Tensor>>(d.query_lens, d.key_scale, d.key_zero, d.value_scale, d.value_zero);
  expect_unset<optional<double>>(d.scale);
  expect_unset<MutableTensor>(d.out);
  expect_unset<optional<MutableTensor>>(d.lse);
}

TEST(Released, LightningIndexer) {
  std::array<int32_t, 3> indices{};
  const LightningIndexer op{.query = input(kRising, {1, 1, 2}),
                            .key_cache = input(kKeys, {1, 2, 1, 2}),
                            .weights = input(kOnes, {1, 1}),
                            .block_tables = counting_from(0, {1, 1}),
                            .context_lens = counting_from(2, {1}),
                            .query_lens = nullopt,
                            .top_k = 3,
                            .causal = true,
                            .key_scale = nullopt,
                            .indices = {indices.data(), DType::kInt32, {1, 1, 3}},
                            .scores = nullopt};
  EXPECT_RESULT(lightning_indexer, op, indices, {1, 0, -1});

  const LightningIndexer d;
  expect_unset<Tensor>(d.query, d.key_cache, d.weights, d.block_tables, d.context_lens);
  expect_unset<optional<Tensor>>(d.query_lens, d.key_scale);
  expect_default<int64_t>(d.top_k, 2048);
  expect_default<bool>(d.causal, true);
  expect_unset<MutableTensor>(d.indices);
  expect_unset<optional<MutableTensor>>(d.scores);
}

TEST(Released, WriteKvCache) {
  Quad keys{}, values{};
  const WriteKvCache op{.key = input(kOnes, {1, 1, 2}),
                        .value = input(kRising, {1, 1, 2}),
                        .key_cache = target(keys),
                        .value_cache = target(values),
                        .slots = counting_from(1, {1})};
  EXPECT_RESULT(write_kv_cache, op, values, {0, 0, 1, 2});

  const WriteKvCache d;
  static_assert(same_as<decltype(d.key_cache), CacheTarget>);
  expect_unset<Tensor>(d.key, d.slots);
  expect_unset<optional<Tensor>>(d.value, d.key_cache.channel_scale, d.key_cache.zero);
  expect_unset<optional<CacheTarget>>(d.value_cache);
  expect_unset<MutableTensor>(d.key_cache.pages);
  expect_unset<optional<MutableTensor>>(d.key_cache.token_scale);
}

TEST(Released, RopeQuantKvCache) {
  Quad keys{};
  Pair query_out{}, key_out{};
  const RopeQuantKvCache op{
      .query = input(kOnes, {1, 1, 2}),
      .write = {.key = input(kRising, {1, 1, 2}), .key_cache = target(keys), .slots = counting_from(0, {1})},
      .cos = input(kZeros, {1, 2}),
      .sin = input(kOnes, {1, 2}),
      .interleaved = false,
      .query_out = output(query_out, {1, 1, 2}),
      .key_out = output(key_out, {1, 1, 2})};
  EXPECT_RESULT(rope_quant_kvcache, op, keys, {-2, 1, 0, 0});

  const RopeQuantKvCache d;
  static_assert(same_as<decltype(d.write), WriteKvCache>);
  expect_unset<Tensor>(d.query, d.cos, d.sin);
  expect_default<bool>(d.interleaved, false);
  expect_unset<MutableTensor>(d.query_out, d.key_out);
}

TEST(Released, CompressKvCache) {
  Quad keys{};
  const CompressKvCache op{.key = input(kValues, {2, 1, 2}),
                           .value = nullopt,
                           .key_cache = target(keys),
                           .value_cache = nullopt,
                           .first_slots = counting_from(0, {1, 1}),
                           .sequence_lens = counting_from(2, {1}),
                           .windows = counting_from(2, {1, 1}),
                           .merge_starts = counting_from(0, {1, 1}),
                           .context_lens = nullopt};
  EXPECT_RESULT(compress_kv_cache, op, keys, {2, 4, 0, 0});

  const CompressKvCache d;
  static_assert(same_as<decltype(d.key_cache), CacheTarget>);
  expect_unset<Tensor>(d.key, d.first_slots, d.sequence_lens, d.windows);
  expect_unset<optional<Tensor>>(d.value, d.merge_starts);
  expect_unset<optional<CacheTarget>>(d.value_cache);
  expect_unset<optional<MutableTensor>>(d.context_lens);
}

TEST(Released, AttentionAndItsGradient) {
  Pair out{}, grad_query{};
  Quad grad_key{}, grad_value{};
  std::array<float, 1> max{}, sum{};
  const Dims row{1, 1, 1, 2}, rows{1, 2, 1, 2};
  const Attention op{.query = input(kZeros, row),
                     .key = input(kKeys, rows),
                     .value = input(kValues, rows),
                     .scale = 1.0,
                     .causal = true,
                     .window = 2,
                     .softcap = nullopt,
                     .mask = nullopt,
                     .sinks = nullopt,
                     .out = output(out, row),
                     .lse = nullopt,
                     .softmax_max = output(max, {1, 1, 1}),
                     .softmax_sum = output(sum, {1, 1, 1})};
  EXPECT_RESULT(attention, op, out, {2, 4});
  attention(op);
  const AttentionGrad grad{.forward = op,
                           .grad_out = input(kOnes, row),
                           .grad_lse = nullopt,
                           .grad_query = output(grad_query, row),
                           .grad_key = output(grad_key, rows),
                           .grad_value = output(grad_value, rows),
                           .grad_sinks = nullopt};
  EXPECT_RESULT(attention_grad, grad, grad_query, {-1.5, 1.5});

  const AttentionGrad g;
  const Attention& d = g.forward;
  expect_unset<Tensor>(d.query, d.key, d.value, g.grad_out);
  expect_unset<optional<Tensor>>(d.mask, d.sinks, g.grad_lse);
  expect_unset<optional<double>>(d.scale, d.softcap);
  expect_unset<optional<int64_t>>(d.window);
  expect_default<bool>(d.causal, false);
  expect_unset<MutableTensor>(d.out, g.grad_query, g.grad_key, g.grad_value);
  expect_unset<optional<MutableTensor>>(d.lse, d.softmax_max, d.softmax_sum, g.grad_sinks);
}

TEST(Released, FloydAttentionAndItsGradient) {
  Pair out{}, grad_query{};
  std::array<Quad, 4> grads{};
  std::array<float, 1> max{}, sum{};
  const Dims pair{1, 1, 1, 1, 2}, first{1, 1, 1, 2, 2}, second{1, 1, 2, 1, 2};
  const FloydAttention op{.query = input(kZeros, pair),
                          .key1 = input(kKeys, first),
                          .value1 = input(kValues, first),
                          .key2 = input(kKeys, second),
                          .value2 = input(kKeys, second),
                          .mask = nullopt,
                          .scale = 1.0,
                          .softcap = nullopt,
                          .excluded_score = nullopt,
                          .dropout = 0,
                          .seed = nullopt,
                          .out = output(out, pair),
                          .softmax_max = output(max, {1, 1, 1, 1}),
                          .softmax_sum = output(sum, {1, 1, 1, 1})};
  EXPECT_RESULT(floyd_attention, op, out, {2.5, 4.5});
  floyd_attention(op);
  const FloydAttentionGrad grad{.forward = op,
                                .grad_out = input(kOnes, pair),
                                .grad_query = output(grad_query, pair),
                                .grad_key1 = output(grads[0], first),
                                .grad_value1 = output(grads[1], first),
                                .grad_key2 = output(grads[2], second),
                                .grad_value2 = output(grads[3], second)};
  EXPECT_RESULT(floyd_attention_grad, grad, grad_query, {-3, 3});

  const FloydAttentionGrad g;
  const FloydAttention& d = g.forward;
  expect_unset<Tensor>(d.query, d.key1, d.value1, d.key2, d.value2, g.grad_out);
  expect_unset<optional<Tensor>>(d.mask, d.seed);
  expect_unset<optional<double>>(d.scale, d.softcap, d.excluded_score);
  expect_default<double>(d.dropout, 0);
  expect_unset<MutableTensor>(d.out, g.grad_query, g.grad_key1, g.grad_value1, g.grad_key2, g.grad_value2);
  expect_unset<optional<MutableTensor>>(d.softmax_max, d.softmax_sum);
}

TEST(Released, MergeAttention) {
  Pair out{};
  std::array<float, 1> lse{};
  const MergeAttention op{.out_a = input(kOnes, {1, 2}),
                          .lse_a = input(kZeros, {1}),
                          .out_b = input(kRising, {1, 2}),
                          .lse_b = input(kZeros, {1}),
                          .out = output(out, {1, 2}),
                          .lse = output(lse, {1})};
  EXPECT_RESULT(merge_attention, op, out, {1, 1.5});

  const MergeAttention d;
  expect_unset<Tensor>(d.out_a, d.lse_a, d.out_b, d.lse_b);
  expect_unset<MutableTensor>(d.out, d.lse);
}

TEST(Released, RingAttentionUpdate) {
  Pair out{};
  std::array<float, 1> max{}, sum{};
  const Dims row{1, 1, 2}, one{1, 1, 1};
  const RingAttentionUpdate op{.prev_out = input(kOnes, row),
                               .prev_max = input(kZeros, one),
                               .prev_sum = input(kOnes, one),
                               .cur_out = input(kRising, row),
                               .cur_max = input(kZeros, one),
                               .cur_sum = input(kOnes, one),
                               .layout = RingLayout::kTndTokenMajor,
                               .sequence_starts = nullopt,
                               .out = output(out, row),
                               .softmax_max = output(max, one),
                               .softmax_sum = output(sum, one)};
  EXPECT_RESULT(ring_attention_update, op, out, {1, 1.5});

  const RingAttentionUpdate d;
  expect_unset<Tensor>(d.prev_out, d.prev_max, d.prev_sum, d.cur_out, d.cur_max, d.cur_sum);
  expect_default<RingLayout>(d.layout, RingLayout::kSbh);
  expect_unset<optional<Tensor>>(d.sequence_starts);
  expect_unset<MutableTensor>(d.out, d.softmax_max, d.softmax_sum);
}

}  // namespace
}  // namespace attnkit
