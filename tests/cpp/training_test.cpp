#include <gtest/gtest.h>

#include <deque>
#include <map>

#include "buffer.h"
#include "cpu/schedule/latin_order.h"

namespace attnkit::testing {
namespace {

// Hands out tensors between guard pages.
class Tensors {
 public:
  MutableTensor input(DType dtype, const Dims& shape) {
    inputs_.emplace_back(dtype, shape).randomize(random_);
    return inputs_.back().tensor();
  }
  MutableTensor output(DType dtype, const Dims& shape) {
    return outputs_.emplace_back(dtype, shape).tensor();
  }

  // Runs in a workspace that ends at a guard page. It and the outputs hold `filler` before.
  template <class Op>
  std::vector<std::vector<std::byte>> results(const Op& op, const Platform& platform,
                                              std::byte filler) const {
    for (const Buffer& buffer : outputs_) std::ranges::fill(buffer.values(), filler);
    const Plan schedule = plan(op, platform);
    const Buffer workspace(DType::kInt8, {static_cast<int64_t>(schedule.workspace_bytes())});
    std::ranges::fill(workspace.values(), filler);
    run(op, schedule, workspace.values());
    std::vector<std::vector<std::byte>> all;
    for (const Buffer& buffer : outputs_) all.push_back(buffer.copy());
    return all;
  }

  template <class Op>
  void expect_the_same_whatever_memory_held(const Op& op, Isa isa) const {
    EXPECT_TRUE(results(op, {.isa = isa, .threads = 1}, std::byte{0}) ==
                results(op, {.isa = isa, .threads = 5}, std::byte{0xff}));
  }

 private:
  std::mt19937 random_{1};
  std::deque<Buffer> inputs_;
  std::deque<Buffer> outputs_;
};

constexpr int64_t kSeed = 1;

FloydAttentionGrad floyd_step(Tensors& forward, Tensors& backward, DType dtype, int64_t n, int64_t m,
                              int64_t k, int64_t d) {
  const Dims pairs{1, 2, n, m, d}, first{1, 2, n, k, d}, second{1, 2, k, m, d}, statistics{1, 2, n, m};
  return {{.query = forward.input(dtype, pairs),
           .key1 = forward.input(dtype, first),
           .value1 = forward.input(dtype, first),
           .key2 = forward.input(dtype, second),
           .value2 = forward.input(dtype, second),
           .mask = forward.input(dtype, {m, k}),
           .dropout = 0.25,
           .seed = Tensor(&kSeed, DType::kInt64, {}),
           .out = forward.output(dtype, pairs),
           .softmax_max = forward.output(DType::kFloat32, statistics),
           .softmax_sum = forward.output(DType::kFloat32, statistics)},
          backward.input(dtype, pairs),
          backward.output(dtype, pairs),
          backward.output(dtype, first),
          backward.output(dtype, first),
          backward.output(dtype, second),
          backward.output(dtype, second)};
}

AttentionGrad dense_step(Tensors& forward, Tensors& backward, DType dtype, int64_t queries, int64_t keys,
                         int64_t d) {
  const Dims query{2, queries, 2, d}, key{2, keys, 1, d}, statistics{2, queries, 2};
  return {{.query = forward.input(dtype, query),
           .key = forward.input(dtype, key),
           .value = forward.input(dtype, key),
           .causal = true,
           .mask = forward.input(dtype, {queries, keys}),
           .sinks = forward.input(dtype, {2}),
           .out = forward.output(dtype, query),
           .softmax_max = forward.output(DType::kFloat32, statistics),
           .softmax_sum = forward.output(DType::kFloat32, statistics)},
          backward.input(dtype, query),
          backward.input(DType::kFloat32, statistics),
          backward.output(dtype, query),
          backward.output(dtype, key),
          backward.output(dtype, key),
          backward.output(dtype, {2})};
}

TEST(Training, StaysInsideItsMemoryAndReadsNothingStale) {
  std::mt19937 random(1);
  const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
  for (const Isa isa : supported_isas()) {
    for (int round = 0; round < 12; ++round) {
      const DType dtype = std::array{DType::kFloat32, DType::kFloat16, DType::kBFloat16}[round % 3];
      const int64_t channels = round % 2 == 0 ? 32 : 1 + up_to(70);
      std::array<int64_t, 3> sizes{up_to(3), up_to(70), up_to(140)};
      std::ranges::shuffle(sizes, random);
      Tensors floyd, floyd_grad, dense, dense_grad;
      const FloydAttentionGrad pairs =
          floyd_step(floyd, floyd_grad, dtype, sizes[0], sizes[1], sizes[2], channels);
      floyd.expect_the_same_whatever_memory_held(pairs.forward, isa);
      floyd_grad.expect_the_same_whatever_memory_held(pairs, isa);
      const AttentionGrad tokens =
          dense_step(dense, dense_grad, dtype, 5 * sizes[0], 5 * sizes[1] + 1, channels);
      dense.expect_the_same_whatever_memory_held(tokens.forward, isa);
      dense_grad.expect_the_same_whatever_memory_held(tokens, isa);
    }
  }
}

TEST(Training, OneHeadsGradientUsesManyThreadsAndQuadraticMemory) {
  const auto plan_for = [](int64_t nodes, int threads) {
    static int8_t memory;  // planning reads no tensor, so these only have to lie apart
    uintptr_t address = reinterpret_cast<uintptr_t>(&memory) / 4 * 4;
    const auto next = [&](DType dtype, const Dims& shape) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return MutableTensor(reinterpret_cast<void*>(address += uintptr_t{1} << 30), dtype, shape);
    };
    const auto operand = [&] { return next(DType::kBFloat16, {1, 1, nodes, nodes, 64}); };
    const auto statistic = [&] { return next(DType::kFloat32, {1, 1, nodes, nodes}); };
    const FloydAttentionGrad op{{.query = operand(),
                                 .key1 = operand(),
                                 .value1 = operand(),
                                 .key2 = operand(),
                                 .value2 = operand(),
                                 .out = operand(),
                                 .softmax_max = statistic(),
                                 .softmax_sum = statistic()},
                                operand(),
                                operand(),
                                operand(),
                                operand(),
                                operand(),
                                operand()};
    return plan(op, {.threads = threads});
  };
  EXPECT_EQ(plan_for(256, 16).threads(), 16);
  EXPECT_EQ(plan_for(1024, 64).threads(), 64);
  EXPECT_LT(plan_for(1024, 2).workspace_bytes(), 600 << 20);
}

TEST(LatinOrder, GivesEachSumOneBlockAPhaseAndKnowsItsFirstAndLast) {
  using Block = cpu::LatinOrder::Block;
  for (int shape = 0; shape < 125; ++shape) {
    const Block counts{shape % 5 + 1, shape / 5 % 5 + 1, shape / 25 + 1};
    const cpu::LatinOrder order(counts);
    for (int axis = 0; axis < 3; ++axis) {
      std::map<Block, std::map<int64_t, int64_t>> phases_of_sum;
      for (int64_t phase = 0; phase < order.phases(); ++phase) {
        for (int64_t index = 0; index < order.blocks_a_phase(); ++index) {
          const Block block = order.block(phase, index);
          Block sum = block;
          sum[axis] = 0;
          auto& visits = phases_of_sum[sum];
          ASSERT_EQ(order.turn(block, axis).first, visits.empty());
          ASSERT_TRUE(visits.emplace(phase, block[axis]).second);
          ASSERT_EQ(order.turn(block, axis).last, std::ssize(visits) == counts[axis]);
        }
      }
      ASSERT_EQ(std::ssize(phases_of_sum) * counts[axis], counts[0] * counts[1] * counts[2]);
    }
  }
}

}  // namespace
}  // namespace attnkit::testing
