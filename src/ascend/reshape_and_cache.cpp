#include "ascend/rules.h"
#include "attnkit/ascend/atb.h"

namespace attnkit::ascend {
namespace {

constexpr std::string_view kName = "ReshapeAndCacheOperation";
constexpr Status kParam = Status::kInvalidParam;
constexpr Status kDim = Status::kInvalidTensorDim;

}  // namespace

ReshapeAndCacheOperation::ReshapeAndCacheOperation(ReshapeAndCacheParam param, Profile profile)
    : param_(param), profile_(profile) {
  // clang-format off
  Judge(kName, profile).apply({
    {"R1", kAlways, kParam, "compressType or kvCacheCfg is outside 0 to 2",
     !is_one_of(param.compressType, {0, 1, 2}) || !is_one_of(param.kvCacheCfg, {0, 1, 2})},
    {"R2", kOnNz, kParam, "this chip has no compression or BYPASS", param.compressType != 0 || param.kvCacheCfg == 1},
    {"R3", kAlways, kParam, "compression comes with a kvCacheCfg", param.compressType != 0 && param.kvCacheCfg != 0},
  });
  // clang-format on
}

std::vector<std::string_view> ReshapeAndCacheOperation::input_names() const {
  if (param_.kvCacheCfg == 1) return {"key", "keyCache", "slotMapping"};
  std::vector<std::string_view> names{"key",         "value", "keyCache", "valueCache",
                                      "slotMapping", "wins",  "seqLen",   "offsetIndex"};
  names.resize(param_.compressType == 0 ? 5 : 6 + param_.compressType);
  return names;
}

void ReshapeAndCacheOperation::setup(std::span<const Description> inputs) const { check(inputs, false); }

void ReshapeAndCacheOperation::setup_strictly(std::span<const Description> inputs,
                                              std::span<const Description> outputs) const {
  const std::vector caches = infer_shape(inputs);
  Judge out(kName, profile_);
  for (const Description& output : outputs) out.show("output", output);
  const auto differ = [&](auto Description::*member) {
    return !std::ranges::equal(caches, outputs, {}, member, member);
  };
  // clang-format off
  out.apply({
    {"G1", kAlways, Status::kInvalidInTensorNum, "there is not one output for each cache", outputs.size() != caches.size()},
    {"R10", kAlways, Status::kInvalidTensorIniMatch, "an output differs from its cache in dtype or format",
     differ(&Description::dtype) || differ(&Description::is_nz)},
    {"R10", kAlways, kDim, "an output differs from its cache in shape", differ(&Description::shape)},
  });
  // clang-format on
}

std::vector<Description> ReshapeAndCacheOperation::infer_shape(std::span<const Description> inputs) const {
  return check(inputs, true);
}

std::vector<Description> ReshapeAndCacheOperation::check(std::span<const Description> inputs,
                                                         bool strict) const {
  Judge in(kName, profile_, strict);
  const std::vector names = input_names();
  if (inputs.size() != names.size()) {
    in.refuse("G1", Status::kInvalidInTensorNum, "it needs " + std::to_string(names.size()) + " inputs");
  }
  for (size_t index = 0; index < names.size(); ++index) in.show(names[index], inputs[index]);

  const bool bypass = param_.kvCacheCfg == 1, nz = in.on(kOnNz) || param_.kvCacheCfg == 2,
             compressed = param_.compressType != 0;
  const Description &key = in["key"], &key_cache = in["keyCache"], &slots = in["slotMapping"];
  const Description &value = bypass ? key : in["value"], &value_cache = bypass ? key_cache : in["valueCache"];
  const std::span indices = inputs.subspan(bypass ? 2 : 4);
  const auto typed = [&](const Description& rows, const Description& cache) {
    return rows.dtype == cache.dtype &&
           (rows.dtype == "int8" || (is_16_bit_float(rows) && !(in.on(kOnNz) && rows.dtype == "bfloat16")));
  };
  const int64_t bs = key_cache[nz ? 2 : 1];
  const auto holds = [&](const Description& cache, const Description& rows, int64_t group) {
    if (!nz) return cache.shape == Shape{key_cache[0], bs, compressed ? 1 : rows[1], rows[2]};
    return rows[2] % group == 0 && cache.shape == Shape{key_cache[0], rows[1] * rows[2] / group, bs, group};
  };
  const Shape entries{compressed ? in["seqLen"][0] * key[1] : key[0]};
  const auto wrong_length = [&](std::string_view name) { return in.has(name) && in[name].shape != entries; };
  const auto has_wrong_format = [&](const auto& named) {
    return named.second->is_nz != (nz && named.first.ends_with("Cache"));
  };
  // clang-format off
  in.apply({
    {"R4", kOnChips | kStrictly, Status::kInvalidTensorIniMatch, "a cache is not in this chip's format, or another tensor is not in ND",
     std::ranges::any_of(in.shown(), has_wrong_format)},
    {"R4", kOnChips | kStrictly, Status::kInvalidTensorIniMatch, "the values are int8 under KVHEAD_ROPE or K_CACHE_V_CACHE_NZ",
     value.dtype == "int8" && (param_.compressType == 2 || (param_.kvCacheCfg == 2 && !in.on(kOnNz)))},
    {"R4", kOnChips, Status::kInvalidTensorIniMatch, "rows and their cache are not both float16, bfloat16 or int8, or an index is not int32",
     !typed(key, key_cache) || !typed(value, value_cache) || (key.dtype != value.dtype && param_.kvCacheCfg != 2) ||
     std::ranges::any_of(indices, [](const Description& x) { return x.dtype != "int32"; })},
    {"R5", kAlways, Status::kInvalidTensorDimNum, "the ranks of the rows, the caches and the indices are not 3, 4 and 1",
     key.rank() != 3 || value.rank() != 3 || key_cache.rank() != 4 || value_cache.rank() != 4 ||
     std::ranges::any_of(indices, [](const Description& x) { return x.rank() != 1; })},
    {"R6", kAlways, kDim, "key and value differ in tokens or heads, or a cache does not have its rows' heads and head size",
     key[0] != value[0] || key[1] != value[1] || !holds(value_cache, value, 16) ||
     !holds(key_cache, key, param_.kvCacheCfg == 2 && key.dtype == "int8" ? 32 : 16)},
    {"R7", kAlways, kDim, "an index lacks one entry for each token, or under compression for each sequence's heads",
     slots.shape != entries || wrong_length("wins") || wrong_length("offsetIndex")},
    {"R8", kOnChips, kDim, "an NZ block size is not a multiple of 16", nz && bs % 16 != 0},
    {"R9", kOnChips, kDim, "compression needs keys and values of one head size, a multiple of 32",
     compressed && (key[2] != value[2] || key[2] % 32 != 0)},
    {"R9", kOnNz | kStrictly, kDim, "this chip needs keys and values of one head size", key[2] != value[2]},
  });
  // clang-format on
  return bypass ? std::vector{key_cache} : std::vector{key_cache, value_cache};
}

}  // namespace attnkit::ascend
