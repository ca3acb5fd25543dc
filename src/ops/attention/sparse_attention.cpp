// Sparse attention is paged attention in which each token and KV head has a KV sequence of its own: its
// indices.

#include "attnkit/sparse_attention.h"

#include <algorithm>
#include <atomic>

#include "ops/attention/paged_attention.h"

namespace attnkit::detail {
namespace {

// Says, without a message, whether lists of indices are valid. It takes them in the order of their sequences.
class IndexScreen {
 public:
  IndexScreen(const AttentionProblem& p, int parts) : p_(p), parts_(parts) {}

  bool passes(const KvSequence& list) {
    const KeyAddressing& keys = p_.addressing;
    const int64_t head = list.kv_heads.begin;
    const int64_t length = keys.length(list.sequence, head);
    const bool is_in_range = keys.indices.dtype == DType::kInt32 ? all_below<uint32_t>(list, length)
                                                                 : all_below<uint64_t>(list, length);
    if (!is_in_range || table_is_valid(list, length)) return is_in_range;
    for (int64_t rank = 0; rank < keys.index_count; ++rank) {
      const int64_t position = keys.indices.integer(list.tokens.begin, head, rank);
      if (position >= 0 && !is_page(keys.place_of(list.sequence, head, position).page)) return false;
    }
    return true;
  }

 private:
  bool is_page(int64_t page) const { return page >= 0 && page < p_.keys.pages; }

  // Adding 1 takes -1 to 0, and any other negative number above every length.
  template <class Unsigned>
  bool all_below(const KvSequence& list, int64_t length) const {
    const View& indices = p_.addressing.indices;
    const auto* first = reinterpret_cast<const Unsigned*>(indices.at(list.tokens.begin, list.kv_heads.begin));
    const int64_t step = indices.strides[2] / int64_t{sizeof(Unsigned)};
    const auto limit = static_cast<Unsigned>(length);
    Unsigned faults = 0;
    for (int64_t rank = 0; rank < p_.addressing.index_count; ++rank)
      faults |= static_cast<Unsigned>(first[rank * step] + 1 > limit);
    return faults == 0;
  }

  // A table is read whole, once, only if that is less work than looking up its sequence's indices. So the
  // time does not grow with the sequence's length.
  bool table_is_valid(const KvSequence& list, int64_t length) {
    const KeyAddressing& keys = p_.addressing;
    if (list.sequence == sequence_ && !keys.per_head) return table_is_valid_;
    sequence_ = list.sequence;
    const int64_t entries = length > 0 ? ceil_div(length, keys.page_size) : 0;
    table_is_valid_ =
        entries <= keys.index_count * (keys.per_head ? 1 : ceil_div(list.sequence_tokens, parts_));
    for (int64_t entry = 0; table_is_valid_ && entry < entries; ++entry)
      table_is_valid_ = is_page(keys.page_of(list.sequence, list.kv_heads.begin, entry));
    return table_is_valid_;
  }

  const AttentionProblem& p_;
  int parts_;
  int64_t sequence_ = -1;
  bool table_is_valid_ = false;
};

bool indices_are_valid(const AttentionProblem& p, const Workers& workers) {
  constexpr int64_t kLeastIndicesPerThread = 1 << 16;
  const int64_t lists = p.layout.tokens * p.kv_heads;
  const auto parts = static_cast<int>(std::max<int64_t>(
      std::min<int64_t>(lists * p.addressing.index_count / kLeastIndicesPerThread, workers.threads), 1));
  std::atomic<bool> are_valid = true;
  workers.share_out(parts, [&](int part) {
    const Range tokens = even_share(p.layout.tokens, parts, part);
    IndexScreen screen(p, parts);
    p.for_each_kv_sequence([&](const KvSequence& list) {
      if (tokens.contains(list.tokens) && !screen.passes(list)) are_valid = false;
    });
  });
  return are_valid;
}

// Names the list's first fault, if it has one.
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

AttentionProblem make_problem(const SparseAttention& op, Memory memory, const Workers& workers) {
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
  if (checker.reads_values() && !indices_are_valid(p, workers))
    p.for_each_kv_sequence([&](const KvSequence& list) { check_indices(checker, p, list); });
  check_outputs(checker, paged, p);
  return p;
}

}  // namespace attnkit::detail
