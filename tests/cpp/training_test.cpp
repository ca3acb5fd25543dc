#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <numbers>

#include "buffer.h"
#include "cpu/schedule/training/latin_order.h"
#include "error_of.h"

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
constexpr int64_t kSequences = 3;
using Starts = std::array<int64_t, kSequences + 1>;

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
           .out = forward.output(DType::kFloat32, pairs),
           .softmax_max = forward.output(DType::kFloat32, statistics),
           .softmax_sum = forward.output(DType::kFloat32, statistics)},
          backward.input(dtype, pairs),
          backward.output(dtype, pairs),
          backward.output(dtype, first),
          backward.output(dtype, first),
          backward.output(dtype, second),
          backward.output(dtype, second),
          backward.output(DType::kFloat32, {m, k})};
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

// The sequences start at these tokens, and have all the options that `dense_step` leaves out.
AttentionGrad packed_step(Tensors& forward, Tensors& backward, DType dtype, const Starts& query_starts,
                          const Starts& key_starts, int64_t d) {
  const int64_t queries = query_starts.back(), keys = key_starts.back();
  const Dims query{queries, 2, d}, key{keys, 1, d}, statistics{queries, 2}, bias{2, queries, keys};
  return {.forward = {.query = forward.input(dtype, query),
                      .key = forward.input(dtype, key),
                      .value = forward.input(dtype, key),
                      .window = 90,
                      .mask = forward.input(dtype, bias),
                      .out = forward.output(DType::kFloat32, query),
                      .softmax_max = forward.output(DType::kFloat32, statistics),
                      .softmax_sum = forward.output(DType::kFloat32, statistics),
                      .cu_seqlens_q = Tensor(query_starts.data(), DType::kInt64, {kSequences + 1}),
                      .cu_seqlens_k = Tensor(key_starts.data(), DType::kInt64, {kSequences + 1}),
                      .top_left = true,
                      .lookahead = 20,
                      .alibi_slopes = forward.input(dtype, {kSequences, 2}),
                      .dropout = 0.25,
                      .seed = Tensor(&kSeed, DType::kInt64, {})},
          .grad_out = backward.input(dtype, query),
          .grad_query = backward.output(dtype, query),
          .grad_key = backward.output(dtype, key),
          .grad_value = backward.output(DType::kFloat32, key),
          .grad_mask = backward.output(DType::kFloat32, bias)};
}

// With no pairs the workspace has no room for a mask's gradient, however many pivots there are.
TEST(Training, FloydWithoutPairsStaysInsideItsMemory) {
  for (const Isa isa : supported_isas()) {
    for (const int64_t n : {0, 1}) {
      Tensors forward, backward;
      const FloydAttentionGrad op = floyd_step(forward, backward, DType::kFloat32, n, 1 - n, 200'000, 1);
      forward.expect_the_same_whatever_memory_held(op.forward, isa);
      backward.expect_the_same_whatever_memory_held(op, isa);
    }
  }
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
      Tensors floyd, floyd_grad, dense, dense_grad, packed, packed_grad;
      const FloydAttentionGrad pairs =
          floyd_step(floyd, floyd_grad, dtype, sizes[0], sizes[1], sizes[2], channels);
      floyd.expect_the_same_whatever_memory_held(pairs.forward, isa);
      floyd_grad.expect_the_same_whatever_memory_held(pairs, isa);
      const AttentionGrad tokens =
          dense_step(dense, dense_grad, dtype, 5 * sizes[0], 5 * sizes[1] + 1, channels);
      dense.expect_the_same_whatever_memory_held(tokens.forward, isa);
      dense_grad.expect_the_same_whatever_memory_held(tokens, isa);
      Starts query_starts{}, key_starts{};
      for (Starts* starts : {&query_starts, &key_starts}) {
        std::partial_sum(sizes.begin(), sizes.end(), starts->begin() + 1);
        std::ranges::shuffle(sizes, random);
      }
      const AttentionGrad sequences =
          packed_step(packed, packed_grad, dtype, query_starts, key_starts, channels);
      packed.expect_the_same_whatever_memory_held(sequences.forward, isa);
      packed_grad.expect_the_same_whatever_memory_held(sequences, isa);
    }
  }
}

void expect_near(std::span<const float> values, const std::vector<double>& wanted) {
  ASSERT_EQ(values.size(), wanted.size());
  for (size_t i = 0; i < values.size(); ++i) EXPECT_NEAR(values[i], wanted[i], 1e-5) << "element " << i;
}

TEST(Training, PackedSequencesGiveTheValuesWorkedOutByHand) {
  // Each sequence has one query, which sees its first two keys. ALiBi halves the second key's weight in the
  // first sequence, so the weights are 2/3 and 1/3 there, and 1/2 each in the other.
  const std::array<int32_t, 3> query_starts{0, 1, 2}, key_starts{0, 3, 5};
  const std::array<float, 2> query{}, slopes{std::numbers::ln2_v<float>, 0}, grad_out{1, 1};
  const std::array<float, 5> key{0, 1, 0, 0, 1}, value{0, 9, 100, 2, 6};
  const std::array<float, 3> bias{};
  std::array<float, 2> out{}, largest{}, sum{}, grad_query{};
  std::array<float, 5> grad_key{}, grad_value{};
  std::array<float, 3> grad_bias{7, 7, 7};
  const auto rows = [](auto& x) { return MutableTensor(x.data(), DType::kFloat32, {std::ssize(x), 1, 1}); };
  const auto read = [](auto& x) { return Tensor(x.data(), DType::kFloat32, {std::ssize(x), 1, 1}); };
  const AttentionGrad op{.forward = {.query = read(query),
                                     .key = read(key),
                                     .value = read(value),
                                     .mask = Tensor(bias.data(), DType::kFloat32, {3}),
                                     .out = rows(out),
                                     .softmax_max = MutableTensor(largest.data(), DType::kFloat32, {2, 1}),
                                     .softmax_sum = MutableTensor(sum.data(), DType::kFloat32, {2, 1}),
                                     .cu_seqlens_q = Tensor(query_starts.data(), DType::kInt32, {3}),
                                     .cu_seqlens_k = Tensor(key_starts.data(), DType::kInt32, {3}),
                                     .top_left = true,
                                     .lookahead = 1,
                                     .alibi_slopes = Tensor(slopes.data(), DType::kFloat32, {2, 1})},
                         .grad_out = read(grad_out),
                         .grad_query = rows(grad_query),
                         .grad_key = rows(grad_key),
                         .grad_value = rows(grad_value),
                         .grad_mask = MutableTensor(grad_bias.data(), DType::kFloat32, {3})};
  attention(op.forward);
  attention_grad(op);
  expect_near(out, {3, 4});
  expect_near(sum, {1.5, 2});
  expect_near(grad_query, {2, 1});
  expect_near(grad_value, {2. / 3, 1. / 3, 0, 0.5, 0.5});
  expect_near(grad_bias, {-3, 3, 0});
}

// Expects `attempt` to refuse a call, once `change` has been made to it, with a message that holds `words`.
template <class Op, class Attempt>
auto refusals_of(Op op, Attempt attempt) {
  attempt(op);
  return [=](std::string_view words, const auto& change) {
    Op changed = op;
    change(changed);
    const std::string message = error_of([&] { attempt(changed); });
    EXPECT_NE(message.find(words), std::string::npos) << message;
  };
}

TEST(Training, ABadGradientOfAMaskIsRefused) {
  Tensors tensors;
  const Starts starts{0, 2, 2, 5};
  const auto expect_refusals = [](const auto& op) {
    const auto refused = refusals_of(op, [](const auto& changed) { check(changed); });
    refused("grad_mask is given, but needs a float mask", [](auto& x) { x.forward.mask.reset(); });
    refused("grad_mask is given, but needs a float mask",
            [](auto& x) { x.forward.mask->dtype = DType::kBool; });
    refused("grad_mask has dtype float16, but needs float32",
            [](auto& x) { x.grad_mask->dtype = DType::kFloat16; });
    refused("but needs the mask's", [](auto& x) { x.grad_mask->shape[0] = 1; });
    refused("its elements overlap", [](auto& x) { x.grad_mask->strides[0] = 0; });
    refused("grad_mask overlaps mask", [](auto& x) { x.forward.mask = x.grad_mask; });
    refused("seed is missing, but dropout needs it", [](auto& x) { x.forward.seed.reset(); });
  };
  expect_refusals(packed_step(tensors, tensors, DType::kBFloat16, starts, starts, 8));
  expect_refusals(floyd_step(tensors, tensors, DType::kBFloat16, 2, 3, 4, 8));
}

TEST(Training, APlanServesAnotherSeedButNoOtherLengths) {
  Tensors forward, backward;
  const Starts starts{0, 70, 72, 100}, other_starts{0, 2, 72, 100};
  const int64_t other_seed = 2;
  AttentionGrad step = packed_step(forward, backward, DType::kFloat32, starts, starts, 8);
  const Plan forward_plan = plan(step.forward), backward_plan = plan(step);
  std::vector<std::byte> workspace(std::max(forward_plan.workspace_bytes(), backward_plan.workspace_bytes()));
  step.forward.seed->data = &other_seed;

  const auto expect_refusals = [&](const auto& attempt) {
    const auto refused = refusals_of(step.forward, attempt);
    refused("plan was made for other", [&](Attention& x) { x.cu_seqlens_q->data = other_starts.data(); });
    refused("plan was made for other", [&](Attention& x) { x.cu_seqlens_k->data = other_starts.data(); });
    refused("plan was made for other", [](Attention& x) { x.dropout = 0; });
  };
  expect_refusals([&](const Attention& x) { run(x, forward_plan, workspace); });
  expect_refusals([&](const Attention& x) {
    AttentionGrad changed = step;
    changed.forward = x;
    run(changed, backward_plan, workspace);
  });
  const auto refused = refusals_of(step, [&](const AttentionGrad& x) { run(x, backward_plan, workspace); });
  refused("plan was made for other", [](AttentionGrad& x) { x.grad_mask.reset(); });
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
