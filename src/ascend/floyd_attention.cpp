// FusedFloydAttention and its gradient, which alone has a plan here.

#include "ascend/cann.h"

namespace attnkit::ascend {
namespace {

// Aligns to 512 bytes as CANN does, which adds a whole 512 to an offset that is already aligned.
int64_t next_region(int64_t end) { return (end / 512 + 1) * 512; }

class FloydPlanner {
 public:
  FloydPlanner(const CannCall& in, const Chip& chip) : in_(in), chip_(chip) {}

  TilingPlan plan() {
    in_.apply(
        {hardware("more than 50 cores would work, which CANN's block tables cannot hold",
                  used(shares_) > kTableEntries),
         hardware("ub_bytes is below 8960, which leaves the last step no buffer", chip_.ub_bytes < 8960)});
    offsets_[0] = 16384;
    for (int i = 0; i < 5; ++i) offsets_[i + 1] = next_region(offsets_[i] + 4 * sizes_[(i + 1) / 2]);
    add_base();
    add_split();
    add_pre();
    add_post();
    add_requests();
    const int64_t scratch = chip_.vector_cores * 16 * 131072;
    const uint64_t dtype = query_.dtype == "bfloat16" ? 2 : query_.dtype == "float16" ? 3 : 1;
    return {.tiling_key = 10'000'000'000'000'000'000U + 100'000'000 * mask_ + 1000 * dtype + 20434,
            .block_count = blocks_for(used(shares_), chip_),
            .workspace = next_region(next_region(next_region(offsets_[5] + 8 * scratch) + 2 * e_ * scratch) +
                                     2 * e_ * scratch) +
                         (20 << 20),
            .fields = fields_,
            .work = work_of(shares_, chip_.vector_cores),
            .work_unit = "tiles of 16 x 64 x 128"};
  }

 private:
  static constexpr int64_t kTableEntries = 50;
  static constexpr std::string_view kSums[] = {"q", "kv", "k1v1"};  // the last belongs to key2 and value2
  using Fields = std::initializer_list<std::pair<std::string_view, Value>>;

  void add(const std::string& prefix, Fields fields) {
    for (const auto& [name, value] : fields) fields_.emplace_back(prefix + std::string(name), value);
  }

  void add_counts(const std::string& prefix, Fields fields) {
    const auto overflows = [](const auto& field) { return std::get<int64_t>(field.second) > UINT32_MAX; };
    in_.apply({hardware("a count would overflow CANN's 32 bits", std::ranges::any_of(fields, overflows))});
    add(prefix, fields);
  }

  void add_shape(const std::string& group) {
    add(group, {{"b", query_[0]},
                {"n2", query_[1]},
                {"g", n_.size},
                {"s1", m_.size},
                {"s2", k_.size},
                {"d", d_.size},
                {"scaleValue", in_.attribute<double>("scale_value", 1)},
                {"coreNum", chip_.vector_cores}});
  }

  void add_base() {
    add_shape("base.");
    add("base.", {{"keepProb", 1.0},
                  {"s1Token", 65536},
                  {"s2Token", 65536},
                  {"pseType", 1},
                  {"attenMaskOptional", mask_},
                  {"attenMaskDtype", mask_}});
    for (const std::string_view name : {"sparseMode", "isSparse", "attenMaskS2Size", "attenMaskCompressMode",
                                        "qStartIdx", "kvStartIdx", "pseAlibiBaseS1", "pseAlibiBaseS2",
                                        "pseOptional", "pseShapeType", "pseDtype", "attenMaskShapeType"}) {
      add("base.", {{name, 0}});
    }
  }

  void add_split() {
    add("split.", {{"gInner", n_.length},
                   {"gOuter", n_.count()},
                   {"gTail", tail(n_)},
                   {"s1Inner", m_.length},
                   {"s1CvInner", m_.length},
                   {"s1Outer", m_.count()},
                   {"s1Tail", tail(m_)},
                   {"s1CvTail", tail(m_)},
                   {"s2Inner", k_.length},
                   {"s2Outer", k_.count()},
                   {"s2Tail", tail(k_)},
                   {"sfmgdFactor", d_.length},
                   {"sfmgdOuter", d_.count()},
                   {"sfmgdTail", tail(d_)},
                   {"s1CvRatio", 1},
                   {"s2CvRatio", 1},
                   {"baseMN", 131072},
                   {"bandIdx", 0},
                   {"bmmS1base", d_.size == 32 ? 16 : 8},
                   {"blockOuter", used(shares_)}});
    Shape starts(kTableEntries), ends(kTableEntries);
    for (int64_t core = 0; core < used(shares_); ++core) {
      starts[core] = shares_.tile(core).begin;
      ends[core] = shares_.tile(core).end;
    }
    add("blocks.", {{"blockStarts", starts}, {"blockEnds", ends}});
  }

  // CANN has its own library tile six matrix products and the softmax. These are its requests, with sizes as
  // (rows, columns, depth). The library's answers are not public.
  void add_requests() {
    const int64_t n = n_.size, m = m_.size, k = k_.size, d = d_.size, batch = d == 32 ? 16 : 8;
    const auto product = [&](const std::string& name, Shape tile, Shape whole,
                             const std::string& transposed) {
      add("requests." + name + ".",
          {{"tile", std::move(tile)},
           {"whole", std::move(whole)},
           {"transposed", transposed},
           {"batch", name.starts_with("bmm") ? batch : 1},
           {"operands", std::string(query_.dtype == "float32" ? "float32" : "bfloat16")},
           {"result", std::string("float32")}});
    };
    product("mm1", {64, 128, d}, {m, k, d}, "right");
    product("mm2", {128, d, 64}, {k, d, m}, "left");
    product("mm3", {64, d, 128}, {m, d, k}, "neither");
    product("bmm1", {16, 128, d}, {n, k, d}, "right");
    product("bmm2", {16, d, 128}, {n, d, k}, "neither");
    product("bmm3", {128, d, 16}, {k, d, n}, "left");
    add("requests.softmax.", {{"shape", Shape{64, 128}}});
    add("requests.softmaxGrad.", {{"shape", Shape{64, 128}}});
  }

  // Tiles CANN's first stage, which clears the accumulators.
  void add_pre() {
    constexpr int64_t kLoop = 30720;
    const int64_t scores = sizes_[0] / d_.size * k_.size;
    const Tiling mask{round_up(scores, 32), round_up(ceil_div(round_up(scores, 32), used(shares_)), 32)};
    const Tiling each{mask.length, kLoop}, last{tail(mask), kLoop};
    add_counts("pre.", {{"maskPreBlockTotal", scores},
                        {"maskSingleCoreNum", mask.length},
                        {"maskCoreNum", mask.count()},
                        {"maskSingleCoreLoop", each.count()},
                        {"maskLastLoopNum", tail(each)},
                        {"maskTailCoreLoop", last.count()},
                        {"maskTailCoreLastLoopNum", tail(last)},
                        {"castBufferLen", 2 * kLoop},
                        {"outputBufferLen", kLoop},
                        {"singleUBProcessNum", kLoop},
                        {"inputBufferLen", 4096},
                        {"dropoutIsDivisibleBy8", 1}});
    add("pre.", {{"dropBeginAddr", offsets_[3]}});
    for (int i = 0; i < 3; ++i) {
      const Tiling parts = shared_among(sizes_[i], mask.count());
      add_counts("pre." + std::string(kSums[i]), {{"PreBlockFactor", parts.length},
                                                  {"PreBlockTotal", parts.count()},
                                                  {"PreBlockTail", tail(parts)}});
    }
  }

  // Tiles CANN's last stage, which converts the accumulators to the outputs.
  void add_post() {
    const int64_t buffer = (chip_.ub_bytes - 8192) / 3 / 256 * 256;
    add_shape("post.");
    add("post.", {{"postUbBaseSize", buffer},
                  {"nzReservedSize", 0},
                  {"postMaxDataSize", 0},
                  {"dqWorkSpaceOffset", offsets_[0]},
                  {"dkWorkSpaceOffset", offsets_[1]},
                  {"dvWorkSpaceOffset", offsets_[2]},
                  {"dk1WorkSpaceOffset", offsets_[3]},
                  {"dv1WorkSpaceOffset", offsets_[4]}});
    for (int i = 0; i < 3; ++i) {
      const Tiling chunks{sizes_[i], buffer / e_};
      add_counts("post." + std::string(kSums[i]),
                 {{"PostBaseNum", chunks.length},
                  {"PostBlockTotal", chunks.size},
                  {"SizeAlign", chunks.size},
                  {"PostTailNum", tail(chunks)},
                  {"PostBlockFactor", ceil_div(chunks.count(), used(shares_))}});
    }
  }

  const CannCall& in_;
  const Chip& chip_;
  const Description& query_ = in_["query"];
  const int64_t heads_ = query_[0] * query_[1], e_ = element_bytes(query_),
                mask_ = in_.has("atten_mask") ? 1 : 0;
  const Tiling n_{query_[2], 16}, m_{query_[3], 64}, k_{in_["key1"][3], 128}, d_{query_[4], 128};
  const Tiling shares_ = shared_among(heads_ * n_.count() * m_.count() * k_.count(), chip_.vector_cores);
  const int64_t sizes_[3] = {heads_ * n_.size * m_.size * d_.size, heads_* n_.size* k_.size* d_.size,
                             heads_* k_.size* m_.size* d_.size};
  int64_t offsets_[6] = {};
  std::vector<std::pair<std::string, Value>> fields_;
};

}  // namespace

Shapes floyd_shapes(CannCall& in) {
  const bool grad = in.is("fused_floyd_attention_grad");
  if (grad) {
    in.expect(
        {"query", "key1", "value1", "key2", "value2", "dy", "softmax_max", "softmax_sum", "attention_in"},
        {"atten_mask"}, {"scale_value"});
  } else {
    in.expect({"query", "key1", "value1", "key2", "value2"}, {"atten_mask"}, {"scale_value"});
  }
  const Description &query = in["query"], &mask = in["atten_mask"];
  const int64_t b = query[0], h = query[1], n = query[2], m = query[3], d = query[4], k = in["key1"][3];
  const Shape first{b, h, n, k, d}, second{b, h, k, m, d},
      statistics{b, h, n, m, grad ? in["softmax_max"][4] : 8};
  const auto differ = [&](CannCall::Names names, const Shape& shape, const std::string& dtype) {
    return std::ranges::any_of(names, [&](auto name) {
      return in.has(name) && (in[name].shape != shape || in[name].dtype != dtype);
    });
  };
  in.apply({
      maths("query is not a float [B, H, N, M, D], or an axis is empty",
            query.rank() != 5 || elements(query) == 0 || elements(in["key1"]) == 0 ||
                !(is_16_bit_float(query) || query.dtype == "float32")),
      maths("key1 or value1 is not [B, H, N, K, D] in query's dtype",
            differ({"key1", "value1"}, first, query.dtype)),
      maths("key2 or value2 is not [B, H, K, M, D] in query's dtype",
            differ({"key2", "value2"}, second, query.dtype)),
      maths("dy or attention_in is not like query", differ({"dy", "attention_in"}, query.shape, query.dtype)),
      maths("softmax_max or softmax_sum is not float32 [B, H, N, M, 8]",
            differ({"softmax_max", "softmax_sum"}, statistics, "float32") || statistics[4] == 0),
      maths("atten_mask is not bool or uint8", !is_one_of(mask.dtype, {"", "bool", "uint8"})),
      hardware("there is no kernel for float32", query.dtype == "float32"),
      hardware("N is not a multiple of 16, or M or K of 128", n % 16 != 0 || m % 128 != 0 || k % 128 != 0),
      hardware("D is not 32, 64 or 128", !is_one_of(d, {32, 64, 128})),
      hardware("the statistics' last axis is not 8", statistics[4] != 8),
      hardware("atten_mask is not [B, 1, N, 1, K]",
               in.has("atten_mask") && mask.shape != Shape{b, 1, n, 1, k}),
      hardware("B is above 2048, H above 256, N, M or K above 2^20, or there are 2^62 scores",
               b > 2048 || h > 256 || std::max({n, m, k}) > 1 << 20 ||
                   elements(query) * static_cast<double>(k) >= 0x1p62 * static_cast<double>(d)),
  });
  if (!grad)
    return {{"softmax_max", statistics}, {"softmax_sum", statistics}, {"attention_out", query.shape}};
  return {{"dq", query.shape}, {"dk_1", first}, {"dv_1", first}, {"dk_2", second}, {"dv_2", second}};
}

TilingPlan floyd_grad_tiling(const CannCall& call, const Chip& chip) {
  return FloydPlanner(call, chip).plan();
}

}  // namespace attnkit::ascend
