// RopeQuantKvcache, and the wider operator that torch_npu calls by that name. CANN checks almost nothing
// for the first, so its rules are inferred from what it computes.

#include "ascend/cann.h"

namespace attnkit::ascend {
namespace {

void apply_limits_of_wider_kernel(const CannCall& in, int64_t query_heads, int64_t rows) {
  const Description &qkv = in["qkv"], &cos = in["cos"];
  const int64_t heads = in["k_cache"][2], d = in["k_cache"][3];
  const auto is_not_float32 = [&](std::string_view name) {
    return in.has(name) && in[name].dtype != "float32";
  };
  // The unified buffer holds the scales and the offsets, and at least one token. bfloat16 is widened there.
  const int64_t row = d * (qkv.dtype == "bfloat16" ? 4 : 2);
  const int64_t scales = 8 * heads * d * (in.has("offset_k") && in.has("offset_v") ? 2 : 1);
  const int64_t token = (2 * query_heads + 2 * heads + 2) * row + heads * (2 * round_up(d, 32) + 4 * d);
  in.apply({
      strictly("x, cos and sin are not all float16 or all bfloat16",
               !is_16_bit_float(qkv) || cos.dtype != qkv.dtype || in["sin"].dtype != qkv.dtype),
      strictly(
          "a scale or an offset is not float32",
          std::ranges::any_of(CannCall::Names{"scale_k", "scale_v", "offset_k", "offset_v"}, is_not_float32)),
      strictly("the indices are not an int32 vector",
               in["indice"].dtype != "int32" || in["indice"].shape != Shape{rows}),
      strictly("cos and sin do not have two axes although x has", qkv.rank() == 2 && cos.rank() != 2),
      strictly("the head size is not a multiple of 16", d % 16 != 0),
      strictly("one token does not fit the unified buffer", 548 + scales + token > 196608),
  });
}

}  // namespace

Shapes rope_shapes(CannCall& in) {
  const bool npu = in.is("npu_rope_quant_kvcache");
  if (npu) {
    in.expect({"qkv", "cos", "sin", "k_cache", "v_cache", "indice", "scale_k", "scale_v"},
              {"offset_k", "offset_v"}, {"size_splits", "layout", "cache_mode", "quant_mode"});
  } else {
    in.expect({"qkv", "cos", "sin", "quant_scale", "quant_offset", "k_cache", "v_cache", "indice"}, {},
              {"size_splits", "layout", "kv_output"});
  }
  const Description &qkv = in["qkv"], &cache = in["k_cache"], &cos = in["cos"], &indice = in["indice"];
  const auto splits = in.attribute<Shape>("size_splits", {});
  const auto mode = in.attribute<std::string>("cache_mode", "contiguous");
  const bool flat = npu && qkv.rank() == 2, paged = mode == "page";
  const int64_t b = qkv[0], s = flat ? 1 : qkv[1], heads = cache[2], d = cache[3];
  in.apply({
      maths("qkv is not [B, S, width], or the caches are not both int8 [B, L, Nkv, D]",
            (qkv.rank() != 3 && !flat) || cache.rank() != 4 || cache.shape != in["v_cache"].shape ||
                cache.dtype != "int8" || in["v_cache"].dtype != "int8"),
      maths("the head size is 0 or odd, or there are no KV heads", d == 0 || d % 2 != 0 || heads == 0),
      maths("size_splits does not have three entries", splits.size() != 3),
  });
  const auto wrong_size = [&](std::string_view name) {
    return in.has(name) && (elements(in[name]) != static_cast<double>(npu ? heads * d : d));
  };
  const int64_t rows = paged ? b * s : b;
  in.apply({
      maths("size_splits is not [Nq * D, Nkv * D, Nkv * D], adding up to the width of qkv",
            splits[1] != heads * d || splits[2] != splits[1] || splits[0] != qkv[-1] - 2 * splits[1] ||
                splits[0] < d || splits[0] % d != 0),
      maths("cos and sin are not both [B, S, 1, D]",
            cos.shape != in["sin"].shape ||
                (cos.shape != Shape{b, s, 1, d} && !(flat && cos.shape == Shape{b, d}))),
      maths(npu ? "a scale or an offset does not have Nkv * D elements"
                : "quant_scale or quant_offset does not have D elements",
            std::ranges::any_of(
                CannCall::Names{"quant_scale", "quant_offset", "scale_k", "scale_v", "offset_k", "offset_v"},
                wrong_size)),
      maths("cache_mode is not contiguous or page", !paged && mode != "contiguous"),
      maths("only static quantisation in the BSND layout is described",
            npu && (in.attribute<int64_t>("quant_mode", 0) == 1 ||
                    in.attribute<std::string>("layout", "BSND") != "BSND")),
      maths("the caches have fewer sequences than qkv, or for CANN's own operator more",
            !paged && (npu ? cache[0] < b : cache[0] != b)),
      maths("the indices are not one integer for each sequence, or in page mode for each token",
            !is_index(indice) || elements(indice) != static_cast<double>(rows) || (!paged && indice[0] != b)),
      maths("an index leaves its sequence's cache",
            !paged && any_value(indice, [&](int64_t row) { return row < 0 || row + s > cache[1]; })),
  });
  if (npu) apply_limits_of_wider_kernel(in, splits[0] / d, rows);
  const auto heads_of = [&](int64_t count) { return flat ? Shape{b, count, d} : Shape{b, s, count, d}; };
  return {{"q", heads_of(splits[0] / d)},
          {"k", heads_of(heads)},
          {"v", heads_of(heads)},
          {"k_cache", cache.shape},
          {"v_cache", cache.shape}};
}

TilingPlan rope_tiling(const CannCall& in, const Chip& chip) {
  const Description& cache = in["k_cache"];
  const auto splits = in.attribute<Shape>("size_splits", {});
  const int64_t b = cache[0], heads = cache[2], d = cache[3], query_heads = splits[0] / d;
  in.apply({
      hardware("the kernel takes only float16, and one token a sequence",
               in["qkv"].dtype != "float16" || in["qkv"][1] != 1),
      hardware("the head size is not a multiple of 32", d % 32 != 0),
      hardware("a head size up to 128 comes with more than 255 heads",
               d <= 128 && std::max(query_heads, heads) > 255),
      hardware("one token does not fit the unified buffer",
               (4 * query_heads + 6 * heads + 12) * d > chip.ub_bytes),
  });
  // Even blocks rotate and store K. Odd ones rotate Q and store V. Blocks beyond the cores wait their turn.
  const int64_t cores = chip.vector_cores;
  std::vector<int64_t> work(cores);
  for (int64_t block = 0; block < std::min(2 * b, 2 * cores); ++block) {
    work[block % cores] +=
        ceil_div(2 * b - block, 2 * cores) * (block % 2 == 0 ? heads : query_heads + heads);
  }
  return {.block_count = 2 * b,
          .workspace = kLibraryWorkspace,
          .fields = {{"qHeadNum", query_heads},
                     {"kvHeadNum", heads},
                     {"hiddenSize", d},
                     {"cacheSeqlen", cache[1]},
                     {"qHiddenSize", splits[0]},
                     {"kHiddenSize", splits[1]},
                     {"vHiddenSize", splits[2]}},
          .work = work,
          .work_unit = "heads",
          .inferred = {"work"}};
}

}  // namespace attnkit::ascend
