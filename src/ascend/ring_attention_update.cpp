#include <numeric>

#include "ascend/cann.h"

namespace attnkit::ascend {
namespace {

enum Mode : uint8_t { kSbh = 100, kTokenMajor = 110, kHeadMajor = 120 };  // the values are the tiling keys

Mode mode_of(const CannCall& in) {
  if (in.attribute<std::string>("input_layout", "SBH") != "TND") return kSbh;
  return in.attribute<std::string>("input_softmax_layout", "") == "TND" ? kTokenMajor : kHeadMajor;
}

// What one loop holds in the unified buffer.
struct Fit {
  int64_t rows;
  int64_t width;
};

Fit fit(int64_t d, int64_t bytes_a_channel, int64_t ub_bytes) {
  const int64_t widest =
      (ub_bytes - 3584) / (8 * bytes_a_channel) / 64 * 64;  // the most channels at which 8 rows fit
  if (d >= widest) return {8, widest};
  return {ub_bytes / (448 + bytes_a_channel * round_up(d, 64)), round_up(d, 64)};
}

TilingPlan tiling_on_910b(const CannCall& in, const Chip& chip) {
  const Description& out = in["prev_attn_out"];
  const Mode mode = mode_of(in);
  const int64_t cores = chip.vector_cores, n = in["prev_softmax_max"][1],
                d = mode == kSbh ? out[2] / n : out[2];
  in.apply({hardware("a tensor is empty", elements(out) == 0)});
  const int64_t bytes_a_channel = 6 * element_bytes(out) + 8;  // as on the 950, and two fp32 temporaries
  const uint64_t dtype = out.dtype == "float16" ? 0 : out.dtype == "bfloat16" ? 1 : 2;
  TilingPlan plan{.tiling_key = (mode == kSbh ? 0 : 10) + dtype,
                  .workspace = kLibraryWorkspace,
                  .fields = {{"headNum", n}, {"headDim", d}, {"softmaxTailSize", 8}},
                  .work_unit = "rows"};
  const auto add = [&](std::initializer_list<std::pair<std::string, Value>> fields) {
    plan.fields.insert(plan.fields.end(), fields);
  };

  if (mode == kSbh) {
    const int64_t groups = std::gcd(out[1] * n, cores), pairs = out[1] * n / groups;
    const Tiling tokens = shared_among(out[0], cores / groups);
    const Fit loop = fit(d, bytes_a_channel, chip.ub_bytes);
    plan.block_count = groups * used(tokens);
    plan.work.resize(cores);
    for (int64_t block = 0; block < plan.block_count; ++block)
      plan.work[block] = tokens.tile(block % used(tokens)).size() * pairs;
    add({{"batchSize", out[1]},
         {"seqNum", out[0]},
         {"coreNum", plan.block_count},
         {"coreNumGroup", used(tokens)},
         {"bnNumGroup", pairs},
         {"seqNumCoreEach", tokens.length},
         {"seqNumCoreTail", tail(tokens)},
         {"seqNumLoopEach", std::min<int64_t>(loop.rows, 255) / 8 * 8},
         {"headDimLoopEach", loop.width}});
    return plan;
  }

  const Tiling tokens = shared_among(out[0], cores);
  const int64_t most_heads = (196608 - 64 * bytes_a_channel - 3584) / (d * bytes_a_channel + 448);
  plan.block_count = used(tokens);
  plan.work = work_of(tokens, cores, n);
  add({{"batchSize", in["actual_seq_qlen"][0] - 1},
       {"tndSoftmaxLayout", mode == kTokenMajor ? 1 : 0},
       {"coreNum", plan.block_count},
       {"dimTCoreEach", tokens.length},
       {"dimTCoreTail", tail(tokens)},
       {"seqNumLoopEach", 1},
       {"headNumLoopEach", mode == kTokenMajor || n == 1 ? most_heads : std::min(n, most_heads)}});
  return plan;
}

}  // namespace

Shapes ring_shapes(CannCall& in) {
  in.expect({"prev_attn_out", "prev_softmax_max", "prev_softmax_sum", "cur_attn_out", "cur_softmax_max",
             "cur_softmax_sum"},
            {"actual_seq_qlen"}, {"input_layout", "input_softmax_layout"});
  const Description &out = in["prev_attn_out"], &cur = in["cur_attn_out"], &max = in["prev_softmax_max"],
                    &starts = in["actual_seq_qlen"];
  const auto differs = [&](std::string_view name) {
    return in[name].shape != max.shape || in[name].dtype != "float32";
  };
  const Mode mode = mode_of(in);
  const auto& cu = starts.values;
  in.apply({
      maths("input_layout is not SBH or TND",
            !is_one_of(in.attribute<std::string>("input_layout", "SBH"), {"SBH", "TND"})),
      maths("input_softmax_layout is not empty, SBH or TND",
            !is_one_of(in.attribute<std::string>("input_softmax_layout", ""), {"", "SBH", "TND"})),
      maths("the attention tensors do not have rank 3, one shape and one float dtype",
            out.rank() != 3 || out.shape != cur.shape || out.dtype != cur.dtype ||
                !(is_16_bit_float(out) || out.dtype == "float32")),
      maths("the four statistics are not float32 of one shape",
            std::ranges::any_of(
                CannCall::Names{"prev_softmax_max", "prev_softmax_sum", "cur_softmax_max", "cur_softmax_sum"},
                differs)),
      maths("under SBH the statistics are not [B, N, S, 8], with N dividing H",
            mode == kSbh &&
                (max.shape != Shape{out[1], max[1], out[0], max[3]} || max[1] == 0 || out[2] % max[1] != 0)),
      maths("under TND the statistics are not [T, N, 8]",
            mode != kSbh && max.shape != Shape{out[0], out[1], max[2]}),
      maths("under TND actual_seq_qlen is missing, or is not a vector of at least 2 entries",
            mode != kSbh && (starts.rank() != 1 || starts[0] < 2)),
      hardware("the statistics' last axis is not 8", max[-1] != 8),
      hardware("actual_seq_qlen is not int64", mode != kSbh && starts.dtype != "int64"),
      strictly("under TND, D is not 64, 128, ... or 768, or N is above 256",
               mode != kSbh && (out[2] % 64 != 0 || out[2] > 768 || out[1] > 256)),
  });
  in.apply({maths("for head-major statistics, actual_seq_qlen does not rise from 0 to T",
                  mode == kHeadMajor && cu &&
                      (cu->front() != 0 || cu->back() != out[0] || !std::ranges::is_sorted(*cu)))});
  return {{"attn_out", out.shape}, {"softmax_max", max.shape}, {"softmax_sum", max.shape}};
}

TilingPlan ring_tiling(const CannCall& in, const Chip& chip) {
  const Description& out = in["prev_attn_out"];
  const Mode mode = mode_of(in);
  const int64_t cores = chip.vector_cores, n = in["prev_softmax_max"][1],
                d = mode == kSbh ? out[2] / n : out[2];
  in.apply({hardware("ub_bytes is below 16384, where no row may fit", chip.ub_bytes < 16384),
            hardware("head-major statistics have no heads, which CANN would divide by",
                     mode == kHeadMajor && n == 0)});
  if (chip.is_910b) return tiling_on_910b(in, chip);
  const int64_t bytes_a_channel = 6 * element_bytes(out);  // three tensors, each double-buffered
  const Fit loop = fit(d, bytes_a_channel, chip.ub_bytes);
  TilingPlan plan{
      .tiling_key = mode, .workspace = kLibraryWorkspace, .work_unit = "rows", .inferred = {"workspace"}};
  const auto add = [&](std::initializer_list<std::pair<std::string, Value>> fields) {
    plan.fields.insert(plan.fields.end(), fields);
  };

  if (mode == kSbh) {
    const int64_t pairs = out[1] * n;
    int64_t groups = cores;
    while (pairs % groups != 0) --groups;
    const Tiling tokens = shared_among(out[0], cores / groups);
    plan.block_count = groups * used(tokens);
    plan.work.resize(cores);
    for (int64_t block = 0; block < plan.block_count; ++block)
      plan.work[block] = tokens.tile(block % used(tokens)).size() * (pairs / groups);
    add({{"dimB", out[1]},
         {"dimS", out[0]},
         {"dimN", n},
         {"dimD", d},
         {"softmaxTailSize", 8},
         {"usedVectorCoreNum", plan.block_count},
         {"coreNumGroup", used(tokens)},
         {"bnNumGroup", pairs / groups},
         {"seqNumCoreEach", tokens.length},
         {"seqNumCoreTail", tail(tokens)},
         {"seqNumLoopEach", loop.rows},
         {"headDimLoopEach", loop.width}});
    return plan;
  }

  const Tiling shares = shared_among(mode == kTokenMajor ? out[0] * n : out[0], cores);
  plan.block_count = used(shares);
  plan.work = work_of(shares, cores, mode == kTokenMajor ? 1 : n);
  add({{"dimT", out[0]},
       {"dimN", n},
       {"dimD", d},
       {"softmaxTailSize", 8},
       {"batchSize", in["actual_seq_qlen"][0] - 1},
       {"usedVectorCoreNum", plan.block_count}});
  if (mode == kTokenMajor) {
    add({{"tnNumCoreEach", shares.length},
         {"tnNumCoreTail", tail(shares)},
         {"tnNumLoopEach", loop.rows},
         {"headDimLoopEach", loop.width}});
    return plan;
  }
  const int64_t token_bytes = n * (512 + bytes_a_channel * round_up(d, 64));
  const bool whole = token_bytes < chip.ub_bytes;
  add({{"dimTCoreEach", shares.length},
       {"dimTCoreTail", tail(shares)},
       {"seqNumLoopEach", whole ? chip.ub_bytes / token_bytes : 1},
       {"headNumLoopEach", whole ? n : loop.rows},
       {"headDimLoopEach", whole ? round_up(d, 64) : loop.width}});
  return plan;
}

}  // namespace attnkit::ascend
