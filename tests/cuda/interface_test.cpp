// What attnkit/cuda.h promises about devices, streams and workspaces. The Python tests check the numbers.

#include <cuda_runtime.h>
#include <gtest/gtest.h>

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

TEST_F(CudaInterface, RefusesBeforeAnyLaunch) {
  EXPECT_THROW(cuda::run(op_, std::span(workspace_).subspan(1), {}), Error);
  EXPECT_THROW(cuda::run(op_, workspace_, {7, nullptr}), std::runtime_error);
  op_.window = 0;
  EXPECT_THROW(cuda::run(op_, workspace_, {}), Error);
  EXPECT_EQ(stand_in::calls.launches, 0);
}

TEST_F(CudaInterface, ReportsABadValueOnce) {
  page_ = 1;
  cuda::run(op_, workspace_, {});
  EXPECT_THROW(cuda::check_errors(), Error);
  EXPECT_NO_THROW(cuda::check_errors());
}

}  // namespace
}  // namespace attnkit
