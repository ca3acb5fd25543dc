// The rest of the interface of version 0.1, beside its operators: enumerators, tensors, platforms, plans and
// the Ascend contracts. It has to compile and pass unchanged.

#include <gtest/gtest.h>

#include <algorithm>
#include <concepts>
#include <tuple>
#include <type_traits>
#include <utility>

#include "attnkit/ascend/atb.h"
#include "attnkit/ascend/cann.h"
#include "attnkit/ascend/description.h"
#include "attnkit/cuda.h"
#include "attnkit/error.h"
#include "attnkit/export.h"
#include "attnkit/merge_attention.h"
#include "attnkit/plan.h"
#include "attnkit/platform.h"
#include "attnkit/tensor.h"

#ifndef ATTNKIT_API
#error "attnkit/export.h has to define ATTNKIT_API"
#endif

namespace attnkit {
namespace {

using std::same_as;
using Shape = std::vector<int64_t>;
using Names = std::vector<std::string_view>;

template <class Type, class... Members>
constexpr bool kAllAre = (same_as<Members, Type> && ...);

// The enumerators are one byte wide, and have these values.
template <class Enum>
constexpr bool have_values(std::initializer_list<Enum> enumerators, std::initializer_list<int> values) {
  return same_as<std::underlying_type_t<Enum>, uint8_t> &&
         std::ranges::equal(enumerators, values, {}, [](Enum e) { return static_cast<int>(e); });
}

static_assert(have_values({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8, DType::kInt32,
                           DType::kInt64, DType::kBool},
                          {0, 1, 2, 3, 4, 5, 6}));
static_assert(have_values({Isa::kPortable, Isa::kAvx2, Isa::kAvx512, Isa::kAvx512Bf16, Isa::kNeon,
                           Isa::kNeonDot, Isa::kNeonBf16},
                          {0, 1, 2, 3, 4, 5, 6}));
static_assert(have_values({RingLayout::kSbh, RingLayout::kTndTokenMajor, RingLayout::kTndHeadMajor},
                          {0, 1, 2}));

static_assert(std::derived_from<Error, std::invalid_argument> && std::constructible_from<Error, std::string>);

static_assert(same_as<decltype(&Plan::workspace_bytes), size_t (Plan::*)() const>);
static_assert(same_as<decltype(&Plan::threads), int (Plan::*)() const>);
static_assert(same_as<decltype(&Plan::describe), std::string (Plan::*)() const>);
static_assert(std::copyable<Plan>);

static_assert(same_as<decltype(cuda::check_errors), void()>);
static_assert(same_as<decltype(cuda::Stream::device), int> && same_as<decltype(cuda::Stream::handle), void*>);
static_assert(cuda::Stream{}.device == 0 && cuda::Stream{}.handle == nullptr);
static_assert(cuda::Stream{.device = 1, .handle = nullptr}.device == 1);

TEST(Released, DTypes) {
  std::string_view (*const name)(DType) = name_of;
  int (*const size)(DType) = size_of;
  static_assert(size_of(DType::kInt64) == 8);
  Names names;
  std::vector<int> sizes;
  for (int value = 0; value < 7; ++value) {
    names.push_back(name(static_cast<DType>(value)));
    sizes.push_back(size(static_cast<DType>(value)));
  }
  EXPECT_EQ(names, (Names{"float32", "float16", "bfloat16", "int8", "int32", "int64", "bool"}));
  EXPECT_EQ(sizes, (std::vector{4, 2, 2, 1, 4, 8, 1}));
}

TEST(Released, Dims) {
  static_assert(same_as<decltype(Dims::kMaxRank), const int> && Dims::kMaxRank >= 6);
  static_assert(same_as<decltype(&Dims::rank), int (Dims::*)() const>);
  static_assert(kAllAre<const int64_t* (Dims::*)() const, decltype(&Dims::begin), decltype(&Dims::end)>);
  const Shape values{2, 3};
  Dims dims{2, 4};
  static_assert(same_as<decltype(dims[0]), int64_t&> && same_as<decltype(std::as_const(dims)[0]), int64_t>);
  dims[1] = 3;
  EXPECT_TRUE(dims == Dims(std::span<const int64_t>(values)));
  EXPECT_EQ(Shape(dims.begin(), dims.end()), values);
  EXPECT_EQ(Dims().rank(), 0);
}

TEST(Released, Tensors) {
  static_assert(same_as<decltype(Tensor::data), const void*> && same_as<decltype(Tensor::dtype), DType>);
  static_assert(kAllAre<Dims, decltype(Tensor::shape), decltype(Tensor::strides)>);
  static_assert(std::derived_from<MutableTensor, Tensor>);
  int32_t data[6] = {};
  const void* read_only = data;
  for (const Tensor& dense : std::initializer_list<Tensor>{{read_only, DType::kInt32, {2, 3}},
                                                           MutableTensor(data, DType::kInt32, {2, 3})}) {
    EXPECT_TRUE(dense.data == data && dense.dtype == DType::kInt32);
    EXPECT_TRUE(dense.shape == Dims({2, 3}) && dense.strides == Dims({3, 1}));
  }
  EXPECT_EQ(Tensor(read_only, DType::kInt32, {2, 3}, {1, 2}).strides[1], 2);
  EXPECT_EQ(MutableTensor(data, DType::kInt32, {2, 3}, {1, 2}).strides[1], 2);
  EXPECT_TRUE(Tensor().data == nullptr && MutableTensor().dtype == DType::kFloat32);
}

TEST(Released, Platforms) {
  static_assert(same_as<decltype(supported_isas), std::vector<Isa>()> && same_as<decltype(best_isa), Isa()>);
  static_assert(same_as<decltype(version), std::string_view()> &&
                same_as<decltype(Platform::host), Platform(int)>);
  static_assert(same_as<decltype(Platform::isa), Isa> && same_as<decltype(Platform::threads), int> &&
                same_as<decltype(Platform::fast_memory_bytes), int64_t>);
  std::string_view (*const name)(Isa) = name_of;
  Names names;
  for (int value = 0; value < 7; ++value) names.push_back(name(static_cast<Isa>(value)));
  EXPECT_EQ(names, (Names{"portable", "avx2", "avx512", "avx512bf16", "neon", "neondot", "neonbf16"}));
  EXPECT_EQ(supported_isas().front(), Isa::kPortable);
  EXPECT_EQ(std::ranges::count(version(), '.'), 2);
  EXPECT_EQ(Platform::host(3).threads, 3);
  EXPECT_EQ(Platform::host().isa, best_isa());

  const Platform named{.isa = best_isa(), .threads = 1, .fast_memory_bytes = 1 << 20}, unnamed;
  EXPECT_EQ(std::tie(named.isa, named.threads, named.fast_memory_bytes),
            std::tie(unnamed.isa, unnamed.threads, unnamed.fast_memory_bytes));
}

}  // namespace

namespace ascend {
namespace {

using Descriptions = std::span<const Description>;

static_assert(have_values({Profile::k910B, Profile::k310P, Profile::k910A, Profile::kAny}, {0, 1, 2, 3}));
static_assert(have_values({Status::kInvalidParam, Status::kRtFail, Status::kInvalidInTensorNum,
                           Status::kInvalidTensorDtype, Status::kInvalidTensorDim, Status::kInvalidTensorSize,
                           Status::kInvalidTensorIniMatch, Status::kInvalidTensorDimNum},
                          {1, 4, 5, 6, 8, 9, 13, 16}));

TEST(Released, AscendErrors) {
  static_assert(std::derived_from<AscendError, Error>);
  static_assert(same_as<decltype(AscendError::status), Status> &&
                same_as<decltype(AscendError::rule), std::string_view>);
  std::string_view (*const name)(Status) = name_of;
  const AscendError error("message", Status::kInvalidParam, "C1");
  EXPECT_STREQ(error.what(), "message");
  EXPECT_EQ(name(error.status), "ERROR_INVALID_PARAM");
  EXPECT_EQ(error.rule, "C1");
}

TEST(Released, AscendDescriptions) {
  const Description named{.dtype = "int32", .shape = {2, 3}, .is_nz = false, .values = std::nullopt}, d{};
  static_assert(same_as<decltype(std::tuple(d.dtype, d.shape, d.is_nz, d.values, d.rank(), d[0])),
                        std::tuple<std::string, Shape, bool, std::optional<Shape>, int64_t, int64_t>>);
  EXPECT_EQ((Shape{named.rank(), named[0], named[-1], named[2]}), (Shape{2, 2, 3, 0}));
  EXPECT_FALSE(d.is_nz || d.values);
}

TEST(Released, AtbPagedAttention) {
  using Operation = PagedAttentionOperation;
  static_assert(std::constructible_from<Operation, PagedAttentionParam, Profile>);
  static_assert(same_as<decltype(&Operation::input_names), Names (Operation::*)() const>);
  static_assert(same_as<decltype(&Operation::infer_shape), Description (Operation::*)(Descriptions) const>);
  static_assert(same_as<decltype(&Operation::setup), void (Operation::*)(Descriptions, Descriptions) const>);
  const auto members = [](const PagedAttentionParam& p) {
    return std::tuple(p.headNum, p.qkScale, p.kvHeadNum, p.maskType, p.batchRunStatusEnable, p.quantType,
                      p.outDataType, p.hasQuantOffset, p.compressType, p.calcType, p.scaleType, p.inputLayout,
                      p.mlaVHeadSize, p.rsv);
  };
  PagedAttentionParam param{.headNum = 0,
                            .qkScale = 1,
                            .kvHeadNum = 0,
                            .maskType = 0,
                            .batchRunStatusEnable = false,
                            .quantType = 0,
                            .outDataType = -1,
                            .hasQuantOffset = false,
                            .compressType = 0,
                            .calcType = 0,
                            .scaleType = 0,
                            .inputLayout = 0,
                            .mlaVHeadSize = 0,
                            .rsv = {}};
  static_assert(
      same_as<decltype(members(param)), std::tuple<int32_t, float, int32_t, int, bool, int, int, bool, int,
                                                   int, int, int, uint32_t, std::vector<uint8_t>>>);
  EXPECT_EQ(members(param), members({}));

  param.headNum = 4;
  const Operation operation(param);
  const Description cache{"bfloat16", {4, 16, 4, 64}};  // of the chips, only the default 910B takes bfloat16
  const std::vector<Description> inputs{
      {"bfloat16", {2, 4, 64}}, cache, cache, {"int32", {2, 2}}, {"int32", {2}}};
  EXPECT_EQ(operation.input_names(),
            (Names{"query", "keyCache", "valueCache", "blockTables", "contextLens"}));
  const std::vector outputs{operation.infer_shape(inputs)};
  EXPECT_EQ(outputs[0].shape, (Shape{2, 4, 64}));
  EXPECT_NO_THROW(operation.setup(inputs, outputs));
}

TEST(Released, AtbReshapeAndCache) {
  using Operation = ReshapeAndCacheOperation;
  static_assert(same_as<decltype(&Operation::input_names), Names (Operation::*)() const>);
  static_assert(same_as<decltype(&Operation::setup), void (Operation::*)(Descriptions) const>);
  constexpr ReshapeAndCacheParam kDefaults, kKeysOnly{.compressType = 0, .kvCacheCfg = 1};
  static_assert(kAllAre<int, decltype(kDefaults.compressType), decltype(kDefaults.kvCacheCfg)>);
  static_assert(kDefaults.compressType == 0 && kDefaults.kvCacheCfg == 0);
  const Operation operation(kKeysOnly);
  EXPECT_EQ(operation.input_names(), (Names{"key", "keyCache", "slotMapping"}));
  EXPECT_NO_THROW(operation.setup(
      std::vector<Description>{{"float16", {2, 4, 64}}, {"float16", {4, 16, 4, 64}}, {"int32", {2}}}));
  EXPECT_THROW(Operation(kKeysOnly, Profile::k310P), AscendError);
}

TEST(Released, CannShapesAndTiling) {
  using Outputs = std::vector<std::pair<std::string, Shape>>;
  static_assert(same_as<Value, std::variant<int64_t, double, std::string, Shape>>);
  static_assert(same_as<decltype(infer_shape), Outputs(const Call&, Profile)>);
  static_assert(same_as<decltype(tiling), TilingPlan(const Call&, const Chip&)>);
  static_assert(same_as<decltype(Call::op), std::string> &&
                same_as<decltype(Call::inputs), std::map<std::string, Description, std::less<>>> &&
                same_as<decltype(Call::attributes), std::map<std::string, Value, std::less<>>>);
  constexpr Chip kNoChip;
  static_assert(
      kAllAre<int64_t, decltype(Chip::vector_cores), decltype(Chip::cube_cores), decltype(Chip::ub_bytes)>);
  static_assert(kNoChip.vector_cores == 0 && kNoChip.cube_cores == 0 && kNoChip.ub_bytes == 0);
  const auto members = [](const TilingPlan& p) {
    return std::tuple(p.tiling_key, p.block_count, p.workspace, p.fields, p.work, p.work_unit, p.inferred);
  };
  const TilingPlan named{.tiling_key = std::nullopt,
                         .block_count = 0,
                         .workspace = 0,
                         .fields = {},
                         .work = {},
                         .work_unit = "",
                         .inferred = {}};
  static_assert(same_as<decltype(members(named)), std::tuple<std::optional<uint64_t>, int64_t, int64_t,
                                                             std::vector<std::pair<std::string, Value>>,
                                                             Shape, std::string, std::vector<std::string>>>);
  EXPECT_TRUE(members(named) == members({}));

  Call call{.op = "ring_attention_update", .inputs = {}, .attributes = {{"input_layout", "SBH"}}};
  for (const std::string side : {"prev", "cur"}) {
    call.inputs[side + "_attn_out"] = {"float16", {1024, 2, 1536}};
    call.inputs[side + "_softmax_max"] = call.inputs[side + "_softmax_sum"] = {"float32", {2, 12, 1024, 8}};
  }
  EXPECT_EQ(infer_shape(call).front(), Outputs::value_type("attn_out", {1024, 2, 1536}));
  EXPECT_EQ(tiling(call, {.vector_cores = 48, .cube_cores = 24, .ub_bytes = 196608}).block_count, 48);
}

}  // namespace
}  // namespace ascend
}  // namespace attnkit
