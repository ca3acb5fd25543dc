// What attnkit/cuda.h promises about devices, streams and workspaces. The Python tests check the numbers.

#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "attnkit/cuda.h"

namespace attnkit {
namespace {

// One query over 600 equal keys, which are cut into parts. Value j is j.
class CudaInterface : public ::testing::Test {
 protected:
  CudaInterface() {
    for (int j = 0; j < kKeys; ++j) values_[j] = static_cast<float>(j);
    stand_in::calls = {};
  }

  static constexpr int kKeys = 600;
  std::vector<float> values_ = std::vector<float>(kKeys);
  float query_ = 0;
  float out_ = -1;
  int32_t page_ = 0;
  int32_t length_ = kKeys;
  Tensor cache_{values_.data(), DType::kFloat32, {1, kKeys, 1, 1}};
  PagedAttention op_{.query = {&query_, DType::kFloat32, {1, 1, 1}},
                     .key_cache = cache_,
                     .value_cache = cache_,
                     .block_tables = {&page_, DType::kInt32, {1, 1}},
                     .context_lens = {&length_, DType::kInt32, {1}},
                     .out = {&out_, DType::kFloat32, {1, 1, 1}}};
  std::vector<std::byte> workspace_{cuda::workspace_bytes(op_, 0), std::byte{0xff}};
};

TEST_F(CudaInterface, RunsOnTheGivenDeviceAndStreamWithoutWaiting) {
  int handle = 0;
  cuda::run(op_, workspace_, {1, &handle});
  EXPECT_EQ(out_, 299.5F);
  EXPECT_EQ(stand_in::calls.last_device, 1);
  EXPECT_EQ(static_cast<void*>(stand_in::calls.last_stream), &handle);
  EXPECT_EQ(stand_in::calls.waits, 0);
  int current = -1;
  cudaGetDevice(&current);
  EXPECT_EQ(current, 0);
}

TEST_F(CudaInterface, OneWorkspaceServesEveryLengthAtAnyAlignment) {
  for (length_ = 1; length_ <= kKeys; length_ += 23) {
    std::vector<std::byte> shifted(workspace_.size() + length_);
    cuda::run(op_, std::span(shifted).subspan(length_), {});
    EXPECT_EQ(out_, static_cast<float>(length_ - 1) / 2);
  }
}

TEST_F(CudaInterface, ALatentBatchTakesAModestWorkspace) {
  // Only the shapes are read, so the tensors may lie anywhere that keeps them apart.
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto at = [](uintptr_t place) { return reinterpret_cast<void*>(place << 40); };
  const PagedAttention op{.query = {at(1), DType::kBFloat16, {4096, 128, 576}},
                          .key_cache = {at(2), DType::kBFloat16, {8192, 64, 1, 576}},
                          .value_cache = {at(3), DType::kBFloat16, {8192, 64, 1, 512}},
                          .block_tables = {at(4), DType::kInt32, {128, 64}},
                          .context_lens = {at(5), DType::kInt32, {128}},
                          .query_lens = Tensor{at(6), DType::kInt32, {128}},
                          .out = {at(7), DType::kBFloat16, {4096, 128, 512}}};
  EXPECT_LT(cuda::workspace_bytes(op, 0), 200 << 20);
}

TEST_F(CudaInterface, ASmallBatchLaunchesABlockForEachMultiprocessor) {
  constexpr int kMultiprocessors = 132;  // an H100's
  setenv("ATTNKIT_STAND_IN_MULTIPROCESSORS", std::to_string(kMultiprocessors).c_str(), 1);
  struct Case {
    int64_t batch, heads, kv_heads, key_size, value_size, length;
  };
  for (const Case c : {Case{4, 128, 1, 576, 512, 4096}, Case{1, 32, 8, 128, 128, 4096}}) {
    // The launch follows from the shapes alone, so the sequences may be empty, which is quick.
    std::vector<uint16_t> rows(c.batch * c.heads * c.key_size), out(rows.size());
    std::vector<int32_t> zeros(c.batch);
    const auto cache = [&](int64_t size) {
      return Tensor{rows.data(), DType::kBFloat16, {1, c.length, c.kv_heads, size}, {0, 0, c.key_size, 1}};
    };
    const PagedAttention op{.query = {rows.data(), DType::kBFloat16, {c.batch, c.heads, c.key_size}},
                            .key_cache = cache(c.key_size),
                            .value_cache = cache(c.value_size),
                            .block_tables = {zeros.data(), DType::kInt32, {c.batch, 1}},
                            .context_lens = {zeros.data(), DType::kInt32, {c.batch}},
                            .out = {out.data(), DType::kBFloat16, {c.batch, c.heads, c.value_size}}};
    workspace_.resize(cuda::workspace_bytes(op, 0));
    stand_in::calls = {};
    cuda::run(op, workspace_, {});
    EXPECT_GE(stand_in::calls.most_blocks, kMultiprocessors) << c.heads << " heads";
  }
  unsetenv("ATTNKIT_STAND_IN_MULTIPROCESSORS");
}

TEST_F(CudaInterface, RefusesBeforeAnyLaunch) {
  EXPECT_THROW(cuda::run(op_, std::span(workspace_).subspan(1), {}), Error);
  EXPECT_THROW(cuda::run(op_, workspace_, {7, nullptr}), std::runtime_error);
  op_.window = 0;
  EXPECT_THROW(cuda::run(op_, workspace_, {}), Error);
  EXPECT_EQ(stand_in::calls.launches, 0);
}

class CudaPlan : public CudaInterface {
 protected:
  // The lists lie at an odd address.
  Plan make_plan() {
    memory_.assign(cuda::plan_bytes(op_, 0) + 1, std::byte{0xff});
    Plan plan = cuda::plan(op_, std::span(memory_).subspan(1), {});
    workspace_.assign(plan.workspace_bytes(), std::byte{0xff});
    return plan;
  }

  std::vector<std::byte> memory_;
};

TEST_F(CudaPlan, ListsTheItemsOnceForAllRuns) {
  cuda::run(op_, workspace_, {});
  const int unplanned_launches = std::exchange(stand_in::calls.launches, 0);
  out_ = -1;
  const Plan plan = make_plan();
  EXPECT_EQ(std::exchange(stand_in::calls.launches, 0), 1);
  EXPECT_EQ(out_, -1);
  for (int layer = 0; layer < 3; ++layer) {
    cuda::run_planned(op_, plan, workspace_, {});
    EXPECT_EQ(std::exchange(out_, -1), 299.5F);
    EXPECT_EQ(std::exchange(stand_in::calls.launches, 0), unplanned_launches - 1);
  }
  EXPECT_EQ(stand_in::calls.waits, 0);
  EXPECT_NO_THROW(cuda::check_errors());
  EXPECT_TRUE(plan.describe().starts_with("paged_attention: GPU 0"));
}

TEST_F(CudaPlan, GivesTheRightResultForOtherContextLengths) {
  for (const int planned : {0, 1, 300, kKeys}) {
    length_ = planned;
    const Plan plan = make_plan();
    for (length_ = 1; length_ <= kKeys; length_ += 97) {
      cuda::run_planned(op_, plan, workspace_, {});
      EXPECT_EQ(out_, static_cast<float>(length_ - 1) / 2);
    }
  }
  EXPECT_NO_THROW(cuda::check_errors());
}

TEST_F(CudaPlan, ReportsOtherQueryLengths) {
  int32_t query_lens[] = {1, 0};
  op_.query_lens = Tensor{query_lens, DType::kInt32, {2}};
  op_.block_tables = {&page_, DType::kInt32, {2, 1}, {0, 0}};
  op_.context_lens = {&length_, DType::kInt32, {2}, {0}};
  const Plan plan = make_plan();
  cuda::run_planned(op_, plan, workspace_, {});
  EXPECT_NO_THROW(cuda::check_errors());
  std::swap(query_lens[0], query_lens[1]);
  cuda::run_planned(op_, plan, workspace_, {});
  EXPECT_THROW(cuda::check_errors(), Error);
}

TEST_F(CudaPlan, RefusesAnotherCallOrDeviceBeforeAnyLaunch) {
  const Plan plan = make_plan();
  stand_in::calls = {};
  EXPECT_THROW(cuda::plan(op_, std::span(memory_).subspan(2), {}), Error);
  EXPECT_THROW(cuda::run_planned(op_, plan, std::span(workspace_).subspan(1), {}), Error);
  EXPECT_THROW(cuda::run_planned(op_, plan, workspace_, {1, nullptr}), Error);
  EXPECT_THROW(cuda::run_planned(op_, attnkit::plan(op_), workspace_, {}), Error);
  EXPECT_THROW(attnkit::run(op_, plan, workspace_), Error);
  op_.window = 100;
  EXPECT_THROW(cuda::run_planned(op_, plan, workspace_, {}), Error);
  EXPECT_EQ(stand_in::calls.launches, 0);
  EXPECT_EQ(out_, -1);
}

// Two packed sequences, of 1 and 2 queries. All scores are 0, and value j is j.
class CudaPackedPlan : public ::testing::Test {
 protected:
  static constexpr int kQueries = 3;
  static constexpr int kKeys = 600;

  CudaPackedPlan() { std::iota(values_.begin(), values_.end(), 0.0F); }

  static Tensor rows(std::vector<float>& numbers) {
    return {numbers.data(), DType::kFloat32, {std::ssize(numbers), 1, 1}};
  }
  static MutableTensor written_rows(std::vector<float>& numbers) {
    return {numbers.data(), DType::kFloat32, {std::ssize(numbers), 1, 1}};
  }

  template <class Op>
  Plan make_plan(const Op& op) {
    memory_.assign(cuda::plan_bytes(op, 0), std::byte{0xff});
    Plan plan = cuda::plan(op, memory_, {});
    workspace_.assign(plan.workspace_bytes(), std::byte{0xff});
    return plan;
  }

  std::vector<float> queries_ = std::vector<float>(kQueries), out_ = queries_, max_ = queries_,
                     sum_ = queries_;
  std::vector<float> values_ = std::vector<float>(kKeys);
  int32_t query_starts_[3] = {0, 1, kQueries};
  int32_t key_starts_[3] = {0, 100, kKeys};
  Attention op_{.query = rows(queries_),
                .key = rows(values_),
                .value = rows(values_),
                .out = written_rows(out_),
                .softmax_max = MutableTensor{max_.data(), DType::kFloat32, {kQueries, 1}},
                .softmax_sum = MutableTensor{sum_.data(), DType::kFloat32, {kQueries, 1}},
                .cu_seqlens_q = Tensor{query_starts_, DType::kInt32, {3}},
                .cu_seqlens_k = Tensor{key_starts_, DType::kInt32, {3}}};
  std::vector<std::byte> memory_, workspace_;
};

TEST_F(CudaPackedPlan, ServesOtherKeyStartsAndReportsOtherQueryStarts) {
  const Plan plan = make_plan(op_);
  for (const int start : {100, 1, 300, kKeys - 1}) {
    key_starts_[1] = start;
    cuda::run_planned(op_, plan, workspace_, {});
    const float second = static_cast<float>(start + kKeys - 1) / 2;
    EXPECT_EQ(out_, (std::vector{static_cast<float>(start - 1) / 2, second, second}));
  }
  EXPECT_NO_THROW(cuda::check_errors());
  query_starts_[1] = 2;
  cuda::run_planned(op_, plan, workspace_, {});
  EXPECT_THROW(cuda::check_errors(), Error);
}

TEST_F(CudaPackedPlan, AGradientsPlanServesAnyStartsWithOrWithoutAMask) {
  std::vector<float> ones(kQueries, 1), grad_query(kQueries), grad_key(kKeys), grad_value(kKeys);
  AttentionGrad grad{.forward = op_,
                     .grad_out = rows(ones),
                     .grad_query = written_rows(grad_query),
                     .grad_key = written_rows(grad_key),
                     .grad_value = written_rows(grad_value)};
  const Plan plan = make_plan(grad);
  query_starts_[1] = 2;
  key_starts_[1] = 8;
  bool visible = true;
  for (const bool with_mask : {false, true}) {
    if (with_mask) grad.forward.mask = Tensor{&visible, DType::kBool, {1}};
    std::vector<std::byte> forward_workspace(cuda::workspace_bytes(grad.forward, 0));
    cuda::run(grad.forward, forward_workspace, {});
    cuda::run_planned(grad, plan, workspace_, {});
    EXPECT_EQ(std::exchange(grad_value[0], -1), 2.0F / 8);
    EXPECT_FLOAT_EQ(std::exchange(grad_value[8], -1), 1.0F / (kKeys - 8));
  }
  EXPECT_NO_THROW(cuda::check_errors());
}

TEST(CudaWorkspace, GrowsWithThePackedTokensAndNotWithTheSequencesOrTheScores) {
  constexpr int64_t kTokens = 1 << 16;
  constexpr int64_t kHeads = 8;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): only the shapes are read.
  const auto at = [](uintptr_t place) { return reinterpret_cast<void*>(place << 40); };
  const auto rows = [&](int place) {
    return MutableTensor{at(place), DType::kFloat16, {kTokens, kHeads, 64}};
  };
  const Tensor starts{at(1), DType::kInt32, {kTokens / 4}};
  const Attention op{.query = rows(2),
                     .key = rows(3),
                     .value = rows(4),
                     .mask = Tensor{at(5), DType::kFloat32, {kHeads, 1, 512}},
                     .out = rows(6),
                     .softmax_max = MutableTensor{at(7), DType::kFloat32, {kTokens, kHeads}},
                     .softmax_sum = MutableTensor{at(8), DType::kFloat32, {kTokens, kHeads}},
                     .cu_seqlens_q = starts,
                     .cu_seqlens_k = starts};
  const AttentionGrad grad{.forward = op,
                           .grad_out = rows(9),
                           .grad_query = rows(10),
                           .grad_key = rows(11),
                           .grad_value = rows(12),
                           .grad_mask = MutableTensor{at(13), DType::kFloat32, {kHeads, 1, 512}}};
  constexpr size_t kQueryBytes = kTokens * kHeads * 64 * 2;
  EXPECT_LT(cuda::workspace_bytes(op, 0), kQueryBytes / 2);
  EXPECT_LT(cuda::workspace_bytes(grad, 0), kQueryBytes / 2);
}

TEST_F(CudaInterface, ReportsABadValueOnce) {
  page_ = 1;
  cuda::run(op_, workspace_, {});
  EXPECT_THROW(cuda::check_errors(), Error);
  EXPECT_NO_THROW(cuda::check_errors());
}

}  // namespace
}  // namespace attnkit
