// Sparse attention is paged attention in which each token and KV head has a KV sequence of its own: its
// indices.

#include "attnkit/sparse_attention.h"

#include "ops/attention/paged_attention.h"

namespace attnkit::detail {
namespace {

// It looks only at the positions listed, so its time does not depend on the KV sequence's length.
void check_indices(const Checker& checker, const AttentionProblem& p, const KvSequence& list) {
  const int64_t head = list.kv_heads.begin;
  const int64_t length = p.addressing.length(list.sequence, head);
  for (int64_t rank = 0; rank < p.addressing.index_count; ++rank) {
    const int64_t position = p.addressing.indices.integer(list.tokens.begin, head, rank);
    if (position < -1 || position >= length) {
      checker.fail("indices", Dims{list.tokens.begin, head, rank}, " is ", position,
                   ", but needs to be one of the ", length, " positions of sequence ", list.sequence,
                   ", or -1");
    }
    if (position >= 0) check_block_ids(checker, p, list, {position, position + 1});
  }
}

}  // namespace

AttentionProblem make_problem(const SparseAttention& op, Memory memory) {
  Checker checker("sparse_attention", memory);
  checker.admit("query", op.query, kFloatTypes);
  const PagedAttention paged{.query = op.query,
                             .key_cache = op.key_cache,
                             .value_cache = op.value_cache,
                             .block_tables = op.block_tables,
                             .context_lens = op.context_lens,
                             .query_lens = op.query_lens,
                             .scale = op.scale,
                             .causal = false,
                             .key_scale = op.key_scale,
                             .key_zero = op.key_zero,
                             .value_scale = op.value_scale,
                             .value_zero = op.value_zero,
                             .out = op.out,
                             .lse = op.lse};
  AttentionProblem p = check_all_but_pages(checker, paged);
  p.addressing.kind = KeyAddressing::Kind::kIndexed;
  p.addressing.indices =
      checker.exact("indices", op.indices, kIndexTypes, {{"T", p.layout.tokens}, {"Hkv", p.kv_heads}, {"K"}});
  p.addressing.index_count = op.indices.shape[2];
  checker.check_count("indices", "positions a row", p.addressing.index_count, 0, kMaxLength);
  if (checker.reads_values())
    p.for_each_kv_sequence([&](const KvSequence& list) { check_indices(checker, p, list); });
  check_outputs(checker, paged, p);
  return p;
}

}  // namespace attnkit::detail
