// The Ascend contracts from C++ alone. The Python tests cover each rule and plan.

#include <gtest/gtest.h>

#include <numeric>

#include "attnkit/ascend/atb.h"
#include "attnkit/ascend/cann.h"

namespace attnkit::ascend {
namespace {

using Shape = std::vector<int64_t>;

std::vector<Description> decode_inputs(int64_t value_blocks) {
  return {{"float16", {2, 32, 128}},
          {"float16", {4, 16, 8, 128}},
          {"float16", {value_blocks, 16, 8, 128}},
          {"int32", {2, 2}},
          {"int32", {2}}};
}

TEST(Ascend, InfersTheOutputOfPagedAttention) {
  const PagedAttentionOperation operation({.headNum = 32, .kvHeadNum = 8});
  const Description out = operation.infer_shape(decode_inputs(4));
  EXPECT_EQ(out.shape, (Shape{2, 32, 128}));
  EXPECT_EQ(out.dtype, "float16");
}

TEST(Ascend, ARefusalCarriesItsRuleAndStatus) {
  const PagedAttentionOperation operation({.headNum = 32, .kvHeadNum = 8});
  try {
    operation.infer_shape(decode_inputs(5));
    FAIL() << "caches of different sizes were accepted";
  } catch (const AscendError& error) {
    EXPECT_EQ(error.rule, "I4");
    EXPECT_EQ(name_of(error.status), "ERROR_INVALID_TENSOR_DIM");
  }
}

TEST(Ascend, TheRingPlanGivesEachRowToOneCore) {
  Call call{.op = "ring_attention_update", .inputs = {}};
  for (const std::string side : {"prev", "cur"}) {
    call.inputs[side + "_attn_out"] = {"float16", {1024, 2, 1536}};
    call.inputs[side + "_softmax_max"] = {"float32", {2, 12, 1024, 8}};
    call.inputs[side + "_softmax_sum"] = {"float32", {2, 12, 1024, 8}};
  }
  const TilingPlan plan = tiling(call, {.vector_cores = 48, .cube_cores = 24, .ub_bytes = 196608});
  EXPECT_EQ(plan.block_count, 48);
  EXPECT_EQ(std::accumulate(plan.work.begin(), plan.work.end(), int64_t{0}), 2 * 12 * 1024);
}

}  // namespace
}  // namespace attnkit::ascend
