#pragma once

#include <memory>
#include <vector>

#include "attnkit/compress_kv_cache.h"
#include "core/arithmetic.h"
#include "cpu/schedule/schedule.h"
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

// A checked call.
struct CompressProblem : KvWrite {
  static std::string_view name() { return "compress_kv_cache"; }

  int64_t sequences = 0;
  View first_slots;
  View sequence_lens;
  View windows;
  View merge_starts;
  View context_lens;

  // In both, `rows` are the sequence's own.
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

  template <class Visit>
  void for_each_plan_key(Memory memory, Visit visit) const {
    visit(heads);
    visit(keys.cache.heads);
    visit(keys.cache.channels);
    visit(values.rows ? values.cache.channels : -1);
    if (memory == Memory::kDevice) return visit(sequences);
    for_each_head([&](int64_t sequence, int64_t head, Range rows) {
      const CompressItem i = item(sequence, head, rows);
      for (const int64_t fact : {i.tokens.begin, i.tokens.end, i.merged.begin, i.merged.end, i.first_slot}) {
        visit(fact);
      }
    });
  }
};

// One phase, of blocks.
struct CompressSchedule : Schedule {
  // The keys or the values of neighbouring heads of one sequence.
  struct Block {
    Range items;
    bool of_values;
  };
  static constexpr int64_t kMostHeads = 8;

  using Schedule::Schedule;

  std::vector<CompressItem> items;  // [sequence][head]
  std::vector<Block> blocks;
};

CompressProblem make_problem(const CompressKvCache& op, Memory memory = Memory::kHost);
// Also refuses heads whose slots collide, which takes a sort.
std::shared_ptr<CompressSchedule> make_schedule(const CompressProblem& problem, const Platform& platform);

}  // namespace attnkit::detail
