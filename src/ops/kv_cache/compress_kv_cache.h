#pragma once

#include <vector>

#include "attnkit/compress_kv_cache.h"
#include "core/arithmetic.h"
#include "ops/kv_cache/cache_write.h"

namespace attnkit::detail {

// What one head of one sequence stores.
struct CompressItem {
  int64_t sequence = 0;
  int64_t head = 0;
  Range tokens;  // rows of the input; empty for a head that is skipped
  Range merged;  // those of them that become one
  int64_t first_slot = 0;

  constexpr int64_t stored() const { return tokens.size() - (merged.empty() ? 0 : merged.size() - 1); }
  constexpr Range slots() const { return {first_slot, first_slot + stored()}; }
};

struct CompressProblem : KvWrite {
  static std::string_view name() { return "compress_kv_cache"; }

  int64_t sequences = 0;
  View first_slots;
  View sequence_lens;
  View windows;
  View merge_starts;
  View context_lens;

  // Here and in `item`, `rows` are the sequence's rows of the input.
  static constexpr bool merge_fits(int64_t start, int64_t window, Range rows) {
    return start == -1 || (start >= 0 && window <= rows.size() - start);
  }

  ATTNKIT_HOST_DEVICE CompressItem item(int64_t sequence, int64_t head, Range rows) const {
    CompressItem item{sequence, head, {}, {}, first_slots.integer(sequence, head)};
    if (item.first_slot < 0) return item;
    const int64_t window = windows.integer(sequence, head);
    item.tokens = rows;
    if (!merge_starts) {
      if (window < rows.size()) item.tokens.begin = rows.end - window;
    } else if (const int64_t start = merge_starts.integer(sequence, head); start >= 0 && window > 1) {
      item.merged = {rows.begin + start, rows.begin + start + window};
    }
    return item;
  }

  template <class Visit>
  void for_each_head(Visit visit) const {
    Range rows;
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      rows = {rows.end, rows.end + sequence_lens.integer(sequence)};
      for (int64_t head = 0; head < heads; ++head) visit(sequence, head, rows);
    }
  }

  // What every head stores, as [sequence][head].
  std::vector<CompressItem> items() const;
  // Refuses heads whose slots collide, which takes a sort.
  void check_with_allocation() const;

  template <class Visit>
  void for_each_plan_key(Memory memory, Visit visit) const {
    for_each_page_key(visit);
    visit(heads);
    visit(keys.cache.heads);
    visit(keys.cache.channels);
    visit(values.rows ? values.cache.channels : -1);
    if (memory == Memory::kDevice) return visit(sequences);
    for_each_head([&](int64_t sequence, int64_t head, Range rows) {
      const CompressItem i = item(sequence, head, rows);
      for (const int64_t number :
           {i.tokens.begin, i.tokens.end, i.merged.begin, i.merged.end, i.first_slot}) {
        visit(number);
      }
    });
  }
};

CompressProblem make_problem(const CompressKvCache& op, Memory memory = Memory::kHost);

}  // namespace attnkit::detail
