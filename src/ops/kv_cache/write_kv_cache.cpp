#include "ops/kv_cache/write_kv_cache.h"

namespace attnkit::detail {
namespace {

WriteProblem check_write(Checker& checker, std::string_view name, const WriteKvCache& op) {
  WriteProblem p{check_kv_write(checker, KvArguments(op), CacheHeads::kAll), name, {}, {}};
  p.slots = checker.exact("slots", op.slots, kIndexTypes, {{"T", p.tokens}});
  for (int64_t token = 0; checker.reads_values() && token < p.tokens; ++token) {
    if (const int64_t slot = p.slots.integer(token); slot >= p.slot_count()) {
      checker.fail("slots[", token, "] is ", slot, ", but needs to be below ", p.slot_count(), " (",
                   p.keys.cache.pages, " pages of ", p.keys.cache.slots, " slots), or negative to skip");
    }
  }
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
  check_kv_outputs(checker, KvArguments(op));
  return p;
}

WriteProblem make_problem(const RopeQuantKvCache& op, Memory memory) {
  constexpr std::string_view kName = "rope_quant_kvcache";
  Checker checker(kName, memory);
  WriteProblem p = check_write(checker, kName, op.write);
  p.rotation = check_rotation(checker, op, p);
  check_kv_outputs(checker, KvArguments(op.write));
  checker.check_output(op.query_out, {&op.query});
  checker.check_output(op.key_out, {&op.write.key});
  return p;
}

}  // namespace attnkit::detail
