#include "ops/indexer/lightning_indexer.h"

#include "ops/attention/paged_attention.h"

namespace attnkit::detail {
namespace {}  // namespace

IndexerProblem make_problem(const LightningIndexer& op, Memory memory) {
  Checker checker("lightning_indexer", memory);
  checker.admit("query", op.query, kFloatTypes);
  if (op.top_k < 1 || op.top_k > kMaxTopK) {
    checker.fail("top_k is ", op.top_k, ", but needs to be from 1 to ", kMaxTopK);
  }
  const PagedAttention walk{.query = op.query,
                            .key_cache = op.key_cache,
                            .value_cache = op.key_cache,
                            .block_tables = op.block_tables,
                            .context_lens = op.context_lens,
                            .query_lens = op.query_lens,
                            .scale = 1,
                            .causal = op.causal,
                            .key_scale = op.key_scale,
                            .value_scale = op.key_scale,
                            .max_context_len = op.max_context_len};
  IndexerProblem p;
  static_cast<AttentionProblem&>(p) = check_inputs(checker, walk);
  p.values.scale = p.values.zero = {};
  p.values.format = {p.keys.format.encoding};
  p.top_k = op.top_k;
  const Axis tokens{"T", p.layout.tokens};
  p.weights = checker.exact("weights", op.weights, kFloatTypes, {tokens, {"Hq", p.query_heads}});
  const std::initializer_list<Axis> ranks = {tokens, {"Hkv", p.kv_heads}, {"top_k", p.top_k}};
  p.best_positions = checker.exact("indices", op.indices, {DType::kInt32}, ranks);
  if (op.scores) {
    p.best_scores = checker.exact("scores", *op.scores, {DType::kFloat32}, ranks);
    checker.check_output(*op.scores);
  }
  checker.check_output(op.indices);
  return p;
}

}  // namespace attnkit::detail
