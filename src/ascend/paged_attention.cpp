// ATB's rules keep their letters: C for creation, G general, I for inferring the shape, S for setup and K for
// the kernel layer. Rules X check what ATB leaves unchecked.

#include <functional>

#include "ascend/rules.h"
#include "attnkit/ascend/atb.h"

namespace attnkit::ascend {
namespace {

constexpr Status kParam = Status::kInvalidParam;
constexpr Status kDim = Status::kInvalidTensorDim;
constexpr Status kRank = Status::kInvalidTensorDimNum;
constexpr Status kFail = Status::kRtFail;

// The parameters, as the conditions that the rules test.
struct Features : Judge {
  Features(const PagedAttentionParam& param, Profile profile)
      : Judge("PagedAttentionOperation", profile), p(param) {}

  const PagedAttentionParam& p;
  const bool nz = on(kOnNz);
  const bool masked = p.maskType != 0, norm = p.maskType == 1, alibi = p.maskType == 2,
             spec = p.maskType == 3;
  // These two masks are fixed triangles that stand for causality.
  const bool mask_free = p.maskType == 4, norm_compress = p.maskType == 5,
             triangle = mask_free || norm_compress;
  const bool dynamic = p.batchRunStatusEnable;
  const bool quantised = p.quantType >= 1 && p.quantType <= 3, dequant = p.quantType == 1,
             qkv = quantised && !dequant;
  const bool compressed = p.compressType == 1 || p.compressType == 2, razor = p.compressType == 2;
  const bool multi = p.calcType != 0, log_n = p.scaleType == 1, bnsd = p.inputLayout == 1,
             mla = p.mlaVHeadSize > 0;
  const int64_t hq = p.headNum, hkv = p.kvHeadNum != 0 ? p.kvHeadNum : p.headNum;

  std::string out_dtype() const { return p.outDataType == 1 ? "float16" : "bfloat16"; }

  std::vector<std::string_view> input_names() const {
    const bool offsets = dequant && p.hasQuantOffset;
    const std::pair<std::string_view, bool> rows[] = {{"query", true},
                                                      {"keyCache", true},
                                                      {"valueCache", !mla},
                                                      {"blockTables", true},
                                                      {"contextLens", true},
                                                      {"mask", masked},
                                                      {"batchRunStatus", dynamic},
                                                      {"kDescale", quantised},
                                                      {"kOffset", offsets},
                                                      {"vDescale", quantised},
                                                      {"vOffset", offsets},
                                                      {"qSeqLens", multi},
                                                      {"razorOffset", razor},
                                                      {"pScale", p.quantType == 2},
                                                      {"logN", log_n}};
    std::vector<std::string_view> names;
    for (const auto& [name, present] : rows) {
      if (present) names.push_back(name);
    }
    return names;
  }

  void apply_creation_rules() const {
    const auto outside = [](int value, int most) { return value < 0 || value > most; };
    // clang-format off
    apply({
      {"C1", kOnChips, kParam, "an rsv byte is not 0", std::ranges::any_of(p.rsv, std::identity())},
      {"C2", kAlways, kParam, "headNum " + std::to_string(hq) + " is not positive, or kvHeadNum " +
       std::to_string(hkv) + " is negative or does not divide it",
       hq <= 0 || hkv < 0 || hq % hkv != 0},
      {"C3", kOnNz, kParam, "this chip has no dynamic batch, compression, MLA or quantisation",
       dynamic || compressed || mla || quantised},
      {"C3", kOn910B | kOn910A, kParam, "only the 310P has the NORM_COMPRESS mask", norm_compress},
      {"C4", kOn910A, kParam, "this chip has no SPEC or MASK_FREE mask, calcType, scaleType or inputLayout",
       spec || mask_free || multi || p.scaleType != 0 || p.inputLayout != 0},
      {"C5", kAlways, kParam, "compressType is outside 0 to 2, or scaleType outside 0 to 1",
       outside(p.compressType, 2) || outside(p.scaleType, 1)},
      {"C6", kOn910B, kParam, "KVHEAD_ROPE comes with a mask or dynamic batch", razor && (masked || dynamic)},
      {"C7", kOn910B, kParam, "multi-token comes with dynamic batch or compression", multi && (dynamic || compressed)},
      {"C8", kOn910B, kParam, "multi-token without MLA has no NORM or SPEC mask", multi && !mla && !norm && !spec},
      {"C8", kOn310P, kParam, "multi-token has a NORM or ALIBI mask", multi && (norm || alibi)},
      {"C9", kOn910B, kParam, "multi-token comes with quantisation", multi && quantised},
      {"C10", kOnNd, kParam, "QKV quantisation has an outDataType other than float16 (1) or bfloat16 (27)",
       qkv && !is_one_of(p.outDataType, {1, 27})},
      {"C11", kOn910B, kParam, "QKV quantisation comes with hasQuantOffset or compression",
       qkv && (p.hasQuantOffset || compressed)},
      {"C12", kOn910B | kOn310P, kParam, "logN comes with quantisation, multi-token or compression",
       log_n && (quantised || multi || compressed)},
      {"C13", kOn910B | kOn310P, kParam, "BNSD comes with multi-token, compression, quantisation or logN",
       bnsd && (multi || compressed || quantised || log_n)},
      {"C14", kOn910B, kParam, "MLA comes with ALIBI, compression, DEQUANT, logN or an inputLayout",
       mla && (alibi || compressed || dequant || log_n || p.inputLayout != 0)},
      {"C15", kOn910B, kParam, "multi-token MLA comes with a NORM mask, quantisation or dynamic batch",
       mla && multi && (norm || quantised || dynamic)},
      {"C16", kOn910B, kParam, "MLA has a kvHeadNum other than 1", mla && p.kvHeadNum != 1},
      {"C17", kOn910B, kParam, "mlaVHeadSize is above 576", p.mlaVHeadSize > 576},
      {"X3", kAlways, kParam, "maskType, quantType, calcType or inputLayout is none of its values",
       outside(p.maskType, 5) || outside(p.quantType, 3) || outside(p.calcType, 1) || outside(p.inputLayout, 1)},
    });
    // clang-format on
  }
};

Features with_tensors(Features f, std::span<const Description> inputs, std::span<const Description> outputs,
                      size_t output_count) {
  const std::vector names = f.input_names();
  if (inputs.size() != names.size() || outputs.size() != output_count) {
    std::string reason = "it needs one output and " + std::to_string(names.size()) + " inputs:";
    for (const std::string_view name : names) reason.append(" ").append(name);
    f.refuse("G1", Status::kInvalidInTensorNum, reason);
  }
  for (size_t index = 0; index < names.size(); ++index) f.show(names[index], inputs[index]);
  for (const Description& output : outputs) f.show("output", output);
  return f;
}

// The tensors, as the sizes and conditions that the rules test.
struct Pack : Features {
  explicit Pack(Features features) : Features(std::move(features)) {}

  const Judge& in = *this;
  const Description &query = in["query"], &key = in["keyCache"], &value = mla ? key : in["valueCache"];
  const Description &tables = in["blockTables"], &lengths = in["contextLens"], &mask = in["mask"],
                    &out = in["output"];
  const bool head_major = bnsd && !nz;
  const int64_t t = query[0], bs = key[nz || head_major ? 2 : 1], entries = lengths[0],
                b = compressed ? entries / hkv : entries;
  const int64_t dk = nz ? key[1] * 16 / hkv : key[3], dv = mla ? p.mlaVHeadSize : nz ? query[2] : value[3];

  template <class Predicate>
  bool any_tensor(Predicate predicate) const {
    return std::ranges::any_of(shown(), [&](const auto& named) { return predicate(*named.second); });
  }

  // The first tensor whose dtype or format these features do not take, if any.
  std::string_view misfit() const {
    const Description& floats = !qkv || query.dtype != "int8" ? query : masked ? mask : out;
    const bool int8_cache = dequant || (qkv && (mla || query.dtype == "int8"));
    const auto fits = [&](std::string_view name, const Description& tensor) {
      if (name == "keyCache" || name == "valueCache")
        return tensor.dtype == (int8_cache ? "int8" : floats.dtype) && tensor.is_nz == key.is_nz;
      if (name == "mask")
        return tensor.dtype == floats.dtype && (tensor.is_nz == key.is_nz || (multi && key.is_nz));
      if (tensor.is_nz) return false;
      if (name == "query") return !(qkv && mla) || tensor.dtype == "int8";
      if (name == "output") return tensor.dtype == floats.dtype;
      if (name == "logN") return tensor.dtype == (key.is_nz ? "float16" : "float32");
      if (name.ends_with("Descale") && dequant && in["kDescale"].dtype == "int64")
        return tensor.dtype == "int64";
      return tensor.dtype ==
             (name.ends_with("Descale") || name == "pScale" || name == "razorOffset" ? "float32" : "int32");
    };
    const bool may_be_nz = !quantised && !dynamic && !mla && (!multi || floats.dtype == "float16");
    if (!floats.dtype.empty() && !is_16_bit_float(floats))
      return &floats == &query ? "query" : masked ? "mask" : "output";
    if (key.is_nz && !may_be_nz) return "keyCache";
    for (const auto& [name, tensor] : shown()) {
      if (!fits(name, *tensor)) return name;
    }
    return {};
  }

  // clang-format off
  void apply_general_rules() const {
    const auto bad_size = [](const Description& x) {
      return elements(x) == 0 || elements(x) * static_cast<double>(element_bytes(x)) > 0x1p38;
    };
    const std::string_view unfit = misfit();
    apply({
      {"G2", kOnChips, kDim, "a rank is outside 1 to 8",
       any_tensor([](const Description& x) { return x.rank() < 1 || x.rank() > 8; })},
      {"G3", kOnChips, Status::kInvalidTensorSize, "a tensor is empty or above 256 GiB", any_tensor(bad_size)},
      {"G4", kOnChips, Status::kInvalidTensorIniMatch,
       unfit.empty() ? "" : "these features do not take the dtype or format of " + std::string(unfit) +
       "; a plain call has all its floats in float16 or all in bfloat16, and its indices in int32", !unfit.empty()},
      {"G5", kOnNz, Status::kInvalidTensorDtype, "this chip has no bfloat16",
       any_tensor([](const Description& x) { return x.dtype == "bfloat16"; })},
    });
  }

  void apply_shape_rules() const {
    apply({{"I1", kAlways, kRank, "the ranks of query, the caches, blockTables and contextLens are not 3, 4, 2 and 1",
            query.rank() != 3 || key.rank() != 4 || value.rank() != 4 || tables.rank() != 2 || lengths.rank() != 1}});
    const bool is_square = elements(mask) == 2048 * 2048 && mask[-1] == 2048 && mask[-2] == 2048;
    apply({
      {"I16", kOn910B, kDim, "only the 310P has the MASK_FREE mask", mask_free},
      {"I17", kAlways, kDim, "a MASK_FREE mask is not [1, 8, 128, 16], or a NORM_COMPRESS mask 2048 x 2048",
       mask_free ? mask.shape != Shape{1, 8, 128, 16} : norm_compress && !is_square && mask.shape != Shape{1, 128, 2048, 16}},
      {"I18", kOn310P, kParam, "MASK_FREE comes with a block size other than 128", mask_free && (bs != 128 || value[2] != 128)},
    });
    if (head_major) {
      return apply({
        {"I2", kOnNd, kDim, "query and keyCache differ in head size, or the caches in blocks or block size",
         query[2] != dk || key[0] != value[0] || bs != value[2]},
        {"I2", kOn910B, kDim, "the BNSD caches differ in head size", dk != value[3]},
      });
    }
    const bool narrow = dequant || log_n || compressed || (!mla && (multi || qkv));
    const bool exempt = mla && !multi && bs == 256 && dk == 576 && dv == 512 && is_one_of(hq, {16, 32});
    apply({
      {"I3", kOnNd, kDim, "under dynamic batch, query has more rows than blockTables or contextLens",
       dynamic && !multi && (t > tables[0] || t > entries)},
      {"I4", kAlways, kDim, "the caches differ in their first three axes",
       key[0] != value[0] || key[1] != value[1] || key[2] != value[2]},
      {"I5", kOnNz, kDim, "an NZ cache's last axis is not 16", key[3] != 16 || value[3] != 16},
      {"I6", kOnNz, kDim, "the cache's head size is not a multiple of 16", dk % 16 != 0},
      {"I7", kOnNz, kDim, "the head size is above 256, or times the block size above 16384", dk > 256 || dk * bs > 16384},
      {"I8", kOnNz, kDim, "keyCache and query differ in head size", dk != query[2]},
      {"I9", kOnNd, kDim, "keyCache and query differ in head size", dk != query[2]},
      {"I10", kOn910B, kDim, "these features need keys and values of one head size", narrow && dk != dv},
      {"I11", kOn910B, kDim, "with these features the head size is above 256, or times the block size above 16384",
       narrow && (dk > 256 || dk * bs > 16384)},
      {"I12", kOnNd, kDim, "mlaVHeadSize is above the head size", mla && dv > dk},
      {"I13", kOn910B, kDim, "a head size is above 576", !narrow && std::max(dk, dv) > 576},
      {"I14", kOn910B, kDim, "MLA has more than 8192 sequences", mla && std::max(tables[0], b) > 8192},
      {"I15", kOn910B, kDim, "a head size above 256 comes with a block size above 128",
       !narrow && std::max(dk, dv) > 256 && bs > 128 && !exempt},
    });
  }

  void apply_setup_rules() const {
    const Description &factors = in["logN"], &status = in["batchRunStatus"];
    apply({
      {"S2", kOnNd, kDim, "under dynamic batch, the output and query differ in rows", !head_major && dynamic && out[0] != t},
      {"S3", kAlways, kDim, "the output's head size is not the values'", out[2] != dv},
      {"S4", kAlways, kDim, "the output and query differ in heads", !head_major && out[1] != query[1]},
      {"S5", kOnNd, kDim, "razorOffset is not [blocks, block size]", razor && in["razorOffset"].shape != Shape{key[0], bs}},
      {"S6", kAlways, kDim, "logN is not a vector as long as contextLens and batchRunStatus",
       log_n && (factors.shape != Shape{b} || (dynamic && status[0] != entries))},
    });
  }
  // clang-format on

  // These follow from the lengths' values, if those are known.
  struct Lengths {
    bool known = false;
    int64_t rows = 0, most_queries = 0, longest = 0;
    bool negative = false, any_empty = false, queries_exceed = false, stopped_with_keys = false,
         unaligned_past = false;
  };

  Lengths read_lengths() const {
    const Description &queries = in["qSeqLens"], &status = in["batchRunStatus"];
    const auto has_values = [](const Description& x, int64_t count) {
      return x.values && x.shape == Shape{count};
    };
    Lengths l{.known = lengths.values && (!multi || has_values(queries, b))};
    const int64_t each = compressed ? hkv : 1;
    for (int64_t entry = 0; l.known && entry < b * each; ++entry) {
      const int64_t length = (*lengths.values)[entry];
      const int64_t count = length == 0 && !nz ? 0 : multi ? (*queries.values)[entry / each] : 1;
      if (entry % each == 0) l.rows += count;
      l.most_queries = std::max(l.most_queries, count);
      l.longest = std::max(l.longest, length);
      l.negative |= length < 0 || count < 0;
      l.any_empty |= length == 0;
      l.queries_exceed |= multi && count > length;
      l.unaligned_past |= (length - count) % 128 != 0;
      l.stopped_with_keys |= has_values(status, entries) && (*status.values)[entry] == 0 && length != 0;
    }
    return l;
  }

  bool mask_passes_atb(const Lengths& l) const {
    if (nz)
      return mask.rank() == 4 && is_one_of(mask[0], {1, hq, b, b * hq}) && mask[2] >= 16 && mask[3] == 16;
    const bool leads = mask.rank() == 2 || (mask.rank() == 4 && mask[0] == b && mask[1] == hq) ||
                       (mask.rank() == 3 && (alibi ? mask[0] == hq : is_one_of(mask[0], {b, entries})));
    return leads && mask[-2] >= l.most_queries && mask[-1] >= l.longest;
  }

  bool mask_has_a_meaning(const Lengths& l) const {
    if (!nz)
      return mask_passes_atb(l) && (spec ? mask.rank() == 2 && mask[0] >= l.rows : !alibi || mask.rank() > 2);
    const bool leads = spec ? mask[0] == 1 && mask[2] >= l.rows
                            : mask[2] == 16 && (norm || is_one_of(mask[0], {hq, b * hq}));
    return leads && mask[1] * 16 >= l.longest;
  }

  // clang-format off
  void apply_kernel_rules(const Lengths& l) const {
    const auto wrong_length = [&](std::string_view name, int64_t channels) {
      return has(name) && in[name].shape != Shape{dequant ? hkv * channels : hq};
    };
    const bool bad_lengths = l.negative || l.longest < l.most_queries || l.longest == 0;
    apply({
      {"K1", kOnNd, kFail, "query does not have headNum heads", query[1] != hq},
      {"K2", kOnNd, kFail, "the cache does not have kvHeadNum heads",
       !compressed && key[head_major ? 1 : 2] != hkv},
      {"K2", kOnNd, kFail, "a compressed cache has more than one head, or contextLens lacks one entry for each KV head",
       compressed && (key[head_major ? 1 : 2] != 1 || (!multi && entries != t * p.kvHeadNum) || entries % hkv != 0)},
      {"K3", kAlways, kFail, "the mask fits no form of its type or is too small, or the lengths are negative or all 0",
       l.known && masked && !triangle && !mla && (!mask_passes_atb(l) || (!nz && bad_lengths))},
      {"K4", kOnNd, kFail, "a descale, an offset or pScale has the wrong length",
       wrong_length("kDescale", dk) || wrong_length("kOffset", dk) || wrong_length("vDescale", dv) ||
       wrong_length("vOffset", dv) || wrong_length("pScale", 0)},
      {"K5", kOnChips, kFail, "int64 descales come with a head size above 128 or below the block size",
       in["kDescale"].dtype == "int64" && (dk > 128 || bs > dk)},
      {"K5", kOnChips, kFail, "DEQUANT with compression has a bfloat16 query, or logN has another chip's dtype",
       (dequant && compressed && query.dtype == "bfloat16") || (log_n && in["logN"].dtype != (nz ? "float16" : "float32"))},
      {"K6", kOn310P, kParam, "an entry of qSeqLens is not positive", any_value(in["qSeqLens"], [](int64_t q) { return q <= 0; })},
      {"K7", kOnChips, kParam, "the block size is not a multiple of 16, or is too large for the head size",
       bs % 16 != 0 || (dk == dv && dk <= 256 && dk * bs > 16384 && !(dk == 256 && bs % 128 == 0)) || (bnsd && dk > 256)},
      {"K8", kOnChips, kParam, "several query tokens or a SPEC mask come with sizes or features beyond that kernel",
       (l.most_queries > 1 || spec) &&
       (b > 2000 || hq > 256 || bs > 128 || key.dtype == "int8" || bnsd || (!mla && (hq * dk > 16384 || dk != dv)))},
      {"K9", kOn310P, kParam, "under MASK_FREE, the keys before a sequence's queries are not a multiple of 128",
       mask_free && l.unaligned_past},
    });
  }

  void apply_own_rules(const Lengths& l) const {
    const Description& status = in["batchRunStatus"];
    apply({
      {"X4", kAlways, kDim, "the output is not [query rows, headNum, the values' head size]", out.shape != Shape{t, hq, dv} || query[1] != hq},
      {"X5", kAlways, Status::kInvalidTensorDtype, "QKV quantisation needs an int8 query and an output of outDataType",
       qkv && (query.dtype != "int8" || out.dtype != out_dtype())},
      {"X6", kAlways, kDim, "the caches differ in heads, or an NZ cache is wider than its heads",
       key[1] != value[1] || (nz && key[1] * 16 != hkv * dk)},
      {"X7", kAlways, kDim, "blockTables has fewer rows than contextLens", tables[0] < entries},
      {"X8", kAlways, kDim, "qSeqLens or batchRunStatus is not as long as contextLens",
       (multi && in["qSeqLens"].shape != Shape{b}) || (dynamic && status.shape != lengths.shape)},
      {"X9", kAlways, kParam, "a length is negative or beyond its row of blockTables", l.negative || l.longest > tables[1] * bs},
      {"X10", kAlways, kParam, "a sequence has more query tokens than keys", l.queries_exceed},
      {"X11", kAlways, kParam, "a status is not 0 or 1, or is 0 beside a length that is not",
       l.stopped_with_keys || any_value(status, [](int64_t x) { return x != 0 && x != 1; })},
      {"X12", kAlways, kParam, "a compressed head has length 0", compressed && l.any_empty},
      {"X13", kAlways, kDim, "the active sequences' query tokens do not add up to the rows of query",
       l.known && (l.rows > t || (l.rows < t && (nz || (multi && !l.any_empty))))},
      {"X14", kAlways, kDim, "the mask's shape has no meaning for its type, or is too small",
       l.known && masked && !triangle && !mask_has_a_meaning(l)},
      {"X15", kAlways, Status::kInvalidTensorDtype, "contextLens, qSeqLens or batchRunStatus does not hold integers",
       !is_index(lengths) || !is_index(in["qSeqLens"]) || !is_index(status)},
    });
  }
  // clang-format on
};

}  // namespace

PagedAttentionOperation::PagedAttentionOperation(PagedAttentionParam param, Profile profile)
    : param_(std::move(param)), profile_(profile) {
  Features(param_, profile_).apply_creation_rules();
}

std::vector<std::string_view> PagedAttentionOperation::input_names() const {
  return Features(param_, profile_).input_names();
}

Description PagedAttentionOperation::infer_shape(std::span<const Description> inputs) const {
  const Pack pack(with_tensors({param_, profile_}, inputs, {}, 0));
  pack.apply_general_rules();
  pack.apply_shape_rules();
  return {pack.qkv ? pack.out_dtype() : pack.query.dtype, {pack.t, pack.query[1], pack.dv}};
}

void PagedAttentionOperation::setup(std::span<const Description> inputs,
                                    std::span<const Description> outputs) const {
  const Pack pack(with_tensors({param_, profile_}, inputs, outputs, 1));
  pack.apply_general_rules();
  pack.apply({{"S1", kAlways, kRank, "keyCache's rank is not 4", pack.key.rank() != 4}});
  pack.apply_shape_rules();
  pack.apply_setup_rules();
  const Pack::Lengths lengths = pack.read_lengths();
  pack.apply_kernel_rules(lengths);
  pack.apply_own_rules(lengths);
}

}  // namespace attnkit::ascend
