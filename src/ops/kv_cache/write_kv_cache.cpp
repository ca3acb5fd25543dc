#include "ops/kv_cache/write_kv_cache.h"

#include "ops/kv_cache/code_range.h"

namespace attnkit::detail {
namespace {

void check_residuals(Checker& checker, const WriteKvCache& op, WriteProblem& p) {
  if (!op.key_residuals && !op.residual_pages) return;
  if (!op.key_residuals || !op.residual_pages) {
    checker.fail(op.key_residuals ? "residual_pages" : "key_residuals", " is missing, but ",
                 op.key_residuals ? "key_residuals" : "residual_pages", " needs it: give both or neither");
  }
  if (!p.keys.by_pages()) checker.fail("key_residuals is given, but needs a key_scale [P, 1, Hkv, 2, D]");
  const Cache& keys = p.keys.cache;
  p.key_residuals = checker.exact("key_residuals", *op.key_residuals, {kResidualType},
                                  {{"N"}, {"S", keys.slots}, {"Hkv", keys.heads}, {"D", keys.channels}});
  p.residual_count = op.key_residuals->shape[0];
  p.residual_pages = checker.exact("residual_pages", op.residual_pages, kIndexTypes, {{"P", keys.pages}});
  for (int64_t token = 0; checker.reads_values() && token < p.tokens; ++token) {
    const int64_t slot = p.slots.integer(token);
    const int64_t index = slot < 0 ? -1 : p.residuals_of(slot / keys.slots);
    if (index < -1 || index >= p.residual_count) {
      checker.fail("residual_pages[", slot / keys.slots, "] is ", index, ", but needs to be one of the ",
                   p.residual_count, " pages of key_residuals, or -1");
    }
  }
}

void check_write_outputs(const Checker& checker, const WriteKvCache& op) {
  check_kv_outputs(checker, KvArguments(op));
  if (op.key_residuals) checker.check_output(*op.key_residuals);
}

WriteProblem check_write(Checker& checker, std::string_view name, const WriteKvCache& op) {
  WriteProblem p{check_kv_write(checker, KvArguments(op), CacheHeads::kAll), name, {}, {}, {}, 0, {}};
  p.slots = checker.exact("slots", op.slots, kIndexTypes, {{"T", p.tokens}});
  for (int64_t token = 0; checker.reads_values() && token < p.tokens; ++token) {
    if (const int64_t slot = p.slots.integer(token); slot >= p.slot_count()) {
      checker.fail("slots[", token, "] is ", slot, ", but needs to be below ", p.slot_count(), " (",
                   p.keys.cache.pages, " pages of ", p.keys.cache.slots, " slots), or negative to skip");
    }
  }
  check_residuals(checker, op, p);
  return p;
}

Rotation check_rotation(Checker& checker, const RopeQuantKvCache& op, const WriteProblem& p) {
  const Axis tokens{"T", p.tokens};
  const Axis channels{"D", p.keys.cache.channels};
  Rotation r;
  r.query = checker.exact("query", op.query, kFloatTypes, {tokens, {"Hq"}, channels});
  if (p.keys.rows.dtype != r.query.dtype) {
    checker.fail("key has dtype ", p.keys.rows.dtype, ", but needs the query's ", r.query.dtype);
  }
  r.query_heads = op.query.shape[1];
  checker.check_count("query", "heads", r.query_heads, 1, kMaxHeads);
  r.cos = checker.exact("cos", op.cos, kFloatTypes, {tokens, {"R"}});
  const int64_t rotated = op.cos.shape[1];
  if (rotated % 2 != 0 || rotated > channels.size) {
    checker.fail("cos has ", rotated, " channels, but needs an even number, at most the head size ",
                 channels.size);
  }
  r.sin = checker.exact("sin", op.sin, kFloatTypes, {tokens, {"R", rotated}});
  r.channels = static_cast<int>(rotated);
  r.interleaved = op.interleaved;
  r.query_out =
      checker.exact("query_out", op.query_out, {r.query.dtype}, {tokens, {"Hq", r.query_heads}, channels});
  r.key_out = checker.exact("key_out", op.key_out, {r.query.dtype}, {tokens, {"Hkv", p.heads}, channels});
  return r;
}

}  // namespace

WriteProblem make_problem(const WriteKvCache& op, Memory memory) {
  constexpr std::string_view kName = "write_kv_cache";
  Checker checker(kName, memory);
  const WriteProblem p = check_write(checker, kName, op);
  check_write_outputs(checker, op);
  return p;
}

WriteProblem make_problem(const RopeQuantKvCache& op, Memory memory) {
  constexpr std::string_view kName = "rope_quant_kvcache";
  Checker checker(kName, memory);
  WriteProblem p = check_write(checker, kName, op.write);
  p.rotation = check_rotation(checker, op, p);
  check_write_outputs(checker, op.write);
  checker.check_output(op.query_out, {&op.query});
  checker.check_output(op.key_out, {&op.write.key});
  return p;
}

}  // namespace attnkit::detail
