#include <gtest/gtest.h>

#include <cmath>

#include "buffer.h"

namespace attnkit::testing {
namespace {

constexpr int64_t kTokens = 21;
constexpr int64_t kHeads = 3;
constexpr int64_t kChannels = 70;
constexpr int64_t kCopies = 8;
constexpr int64_t kBatch = 3;  // of the SBH layout, whose tokens are [S, B]
constexpr int64_t kStarts[] = {0, 2, 2, 3, kTokens};

int64_t statistics_row(RingLayout layout, int64_t token, int64_t head) {
  if (layout == RingLayout::kSbh)
    return (token % kBatch * kHeads + head) * (kTokens / kBatch) + token / kBatch;
  if (layout == RingLayout::kTndTokenMajor) return token * kHeads + head;
  const int64_t* end = std::ranges::upper_bound(kStarts, token);
  return end[-1] * kHeads + head * (*end - end[-1]) + token - end[-1];
}

struct State {
  State(RingLayout layout, unsigned seed)
      : out(DType::kFloat32, layout == RingLayout::kSbh ? Dims{kTokens / kBatch, kBatch, kHeads * kChannels}
                                                        : Dims{kTokens, kHeads, kChannels}),
        max(DType::kFloat32, layout == RingLayout::kSbh ? Dims{kBatch, kHeads, kTokens / kBatch, kCopies}
                                                        : Dims{kTokens, kHeads, kCopies}),
        sum(DType::kFloat32, max.tensor().shape) {
    std::mt19937 random(seed);
    std::uniform_real_distribution<float> uniform(1, 9);
    out.randomize(random);
    for (int64_t row = 0; row < kTokens * kHeads; ++row) {
      std::ranges::fill(max.values<float>().subspan(row * kCopies, kCopies), uniform(random) - 5);
      std::ranges::fill(sum.values<float>().subspan(row * kCopies, kCopies), uniform(random));
    }
  }

  Buffer out, max, sum;
};

RingAttentionUpdate update_of(RingLayout layout, const State& prev, const State& cur, const State& result) {
  return {prev.out.tensor(),
          prev.max.tensor(),
          prev.sum.tensor(),
          cur.out.tensor(),
          cur.max.tensor(),
          cur.sum.tensor(),
          layout,
          Tensor(kStarts, DType::kInt64, {std::ssize(kStarts)}),
          result.out.tensor(),
          result.max.tensor(),
          result.sum.tensor()};
}

void expect_merged(RingLayout layout, const State& prev, const State& cur, const State& result) {
  for (int64_t row = 0; row < kTokens * kHeads; ++row) {
    const int64_t place = statistics_row(layout, row / kHeads, row % kHeads) * kCopies;
    const double top = std::max(prev.max.values<float>()[place], cur.max.values<float>()[place]);
    const auto weight = [&](const State& side) {
      return side.sum.values<float>()[place] * std::exp(side.max.values<float>()[place] - top);
    };
    const double sum = weight(prev) + weight(cur);
    for (int64_t copy = place; copy < place + kCopies; ++copy) {
      ASSERT_EQ(result.max.values<float>()[copy], top);
      ASSERT_NEAR(result.sum.values<float>()[copy], sum, 1e-6 * sum);
    }
    for (int64_t i = row * kChannels; i < (row + 1) * kChannels; ++i) {
      const double wanted =
          (prev.out.values<float>()[i] * weight(prev) + cur.out.values<float>()[i] * weight(cur)) / sum;
      ASSERT_NEAR(result.out.values<float>()[i], wanted, 1e-6);
    }
  }
}

TEST(RingAttentionUpdate, MergesInEachLayoutInPlaceOrNot) {
  for (const Isa isa : supported_isas()) {
    for (const RingLayout layout :
         {RingLayout::kSbh, RingLayout::kTndTokenMajor, RingLayout::kTndHeadMajor}) {
      const State prev(layout, 1), cur(layout, 2), result(layout, 3), running(layout, 1);
      ring_attention_update(update_of(layout, prev, cur, result), {.isa = isa});
      expect_merged(layout, prev, cur, result);
      ring_attention_update(update_of(layout, running, cur, running), {.isa = isa});
      expect_merged(layout, prev, cur, running);
    }
  }
}

TEST(RingAttentionUpdate, RefusesStartsThatDoNotRiseFromZeroToTheTokens) {
  const RingLayout layout = RingLayout::kTndHeadMajor;
  const State prev(layout, 1), cur(layout, 2), result(layout, 3);
  const std::vector before = result.out.copy();
  RingAttentionUpdate op = update_of(layout, prev, cur, result);
  for (const std::vector<int64_t>& starts :
       {std::vector<int64_t>{2, kTokens}, {0, 5, 4, kTokens}, {0, kTokens + 1}, {0}}) {
    op.sequence_starts = Tensor(starts.data(), DType::kInt64, {std::ssize(starts)});
    EXPECT_THROW(ring_attention_update(op), Error);
  }
  op.sequence_starts.reset();
  EXPECT_THROW(ring_attention_update(op), Error);
  EXPECT_TRUE(result.out.copy() == before);
}

}  // namespace
}  // namespace attnkit::testing
