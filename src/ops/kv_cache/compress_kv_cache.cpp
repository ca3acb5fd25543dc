#include "ops/kv_cache/compress_kv_cache.h"

#include <algorithm>
#include <utility>

#include "ops/kv_cache/cache_check.h"

namespace attnkit::detail {
namespace {

// Of the rows that are codes already, only those of whole bytes have a mean.
void check_can_merge(const Checker& checker, const CacheNames& names, const View& rows) {
  const EncodingTraits traits = traits_of(encoding_of(rows.dtype).value());
  if (traits.quantized && (!traits.is_integer || traits.bits != 8)) {
    checker.fail(names.rows, " has dtype ", rows.dtype,
                 ", but merge_starts needs rows that are not yet codes");
  }
}

void check_head(const Checker& checker, const CompressProblem& p, int64_t sequence, int64_t head,
                Range rows) {
  const int64_t first_slot = p.first_slots.integer(sequence, head);
  if (first_slot < 0) return;
  const Dims index{sequence, head};
  const int64_t window = p.windows.integer(sequence, head);
  if (window < 0) checker.fail("windows", index, " is ", window, ", but needs to be at least 0");
  const int64_t start = p.merge_starts ? p.merge_starts.integer(sequence, head) : -1;
  if (!CompressProblem::merge_fits(start, window, rows)) {
    checker.fail("merge_starts", index, " is ", start, " with a window of ", window,
                 ", but needs to keep the window within the sequence's ", rows.size(), " tokens, or be -1");
  }
  const int64_t stored = p.item(sequence, head, rows).stored();
  if (first_slot > p.slot_count() - stored) {
    checker.fail("first_slots", index, " is ", first_slot, ", but needs to leave room for ", stored,
                 " tokens in the cache's ", p.slot_count(), " slots");
  }
}

}  // namespace

std::vector<CompressItem> CompressProblem::items() const {
  std::vector<CompressItem> all;
  for_each_head(
      [&](int64_t sequence, int64_t head, Range rows) { all.push_back(item(sequence, head, rows)); });
  return all;
}

void CompressProblem::check_with_allocation() const {
  std::vector<CompressItem> items = this->items();
  std::erase_if(items, [](const CompressItem& item) { return item.tokens.empty(); });
  const auto place = [&](const CompressItem& item) {
    return std::pair(keys.cache.heads == 1 ? 0 : item.head, item.first_slot);
  };
  std::sort(items.begin(), items.end(), [&](const auto& a, const auto& b) { return place(a) < place(b); });
  const auto collision = std::adjacent_find(items.begin(), items.end(), [&](const auto& a, const auto& b) {
    return place(a).first == place(b).first && a.first_slot + a.stored() > b.first_slot;
  });
  if (collision == items.end()) return;
  const CompressItem& a = collision[0];
  const CompressItem& b = collision[1];
  Checker(name()).fail("first_slots", Dims{b.sequence, b.head}, " is ", b.first_slot,
                       ", but needs to lie outside the ", a.stored(), " slots from first_slots",
                       Dims{a.sequence, a.head}, " = ", a.first_slot);
}

CompressProblem make_problem(const CompressKvCache& op, Memory memory) {
  Checker checker(CompressProblem::name(), memory);
  CompressProblem p;
  static_cast<KvWrite&>(p) = check_kv_write(checker, KvArguments(op), CacheHeads::kAllOrOne);
  p.sequence_lens = checker.exact("sequence_lens", op.sequence_lens, kIndexTypes, {{"B"}});
  p.sequences = op.sequence_lens.shape[0];
  checker.check_count("sequence_lens", "sequences", p.sequences, 0, kMaxLength);
  checker.check_packing("sequence_lens", p.sequence_lens, p.sequences, "key", p.tokens);
  const std::initializer_list<Axis> per_head = {{"B", p.sequences}, {"Hkv", p.heads}};
  p.first_slots = checker.exact("first_slots", op.first_slots, kIndexTypes, per_head);
  p.windows = checker.exact("windows", op.windows, kIndexTypes, per_head);
  p.merge_starts = checker.exact("merge_starts", op.merge_starts, kIndexTypes, per_head);
  if (p.merge_starts) {
    check_can_merge(checker, kKeyNames, p.keys.rows);
    check_can_merge(checker, kValueNames, p.values.rows);
  }
  if (checker.reads_values()) {
    p.for_each_head(
        [&](int64_t sequence, int64_t head, Range rows) { check_head(checker, p, sequence, head, rows); });
  }
  if (op.context_lens) {
    p.context_lens = checker.exact("context_lens", *op.context_lens, {DType::kInt32}, per_head);
    checker.check_output(*op.context_lens);
  }
  check_kv_outputs(checker, KvArguments(op));
  return p;
}

}  // namespace attnkit::detail
