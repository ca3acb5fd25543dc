#include "cpu/schedule/shared_prefixes.h"

#include <algorithm>
#include <tuple>

#include "cpu/schedule/schedule.h"

namespace attnkit::cpu {
namespace {

constexpr int64_t kLeastSharedKeys = 2 * int64_t{kTileKeys};
// A sequence with more rows a head spends so long on each key that reading it costs next to nothing.
constexpr int64_t kMostSharingRows = 128;
// Each stretch takes a partial state for each row, so a sequence has at most this many.
constexpr int kMostStretches = 8;

struct Table {
  int64_t head;
  std::vector<int64_t> pages;
  int64_t keys;
  int64_t sequence;
};

// The tables that may share, sorted so that those with a common start are neighbours. A window that has left
// the first keys behind rules a sequence out, as its first entries may hold anything.
std::vector<Table> sorted_tables(const detail::AttentionProblem& p,
                                 const std::vector<detail::KvSequence>& sequences) {
  std::vector<Table> tables;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const detail::KvSequence& kv = sequences[index];
    if (kv.keys.begin > 0 || kv.keys.end < kLeastSharedKeys || kv.tokens.size() * p.group > kMostSharingRows)
      continue;
    std::vector<int64_t> pages(ceil_div(kv.keys.end, p.addressing.page_size));
    for (int64_t entry = 0; entry < std::ssize(pages); ++entry)
      pages[entry] = p.addressing.page_of(kv.sequence, kv.kv_heads.begin, entry);
    tables.push_back({kv.kv_heads.begin, std::move(pages), kv.keys.end, index});
  }
  std::ranges::stable_sort(tables, {}, [](const Table& x) { return std::tie(x.head, x.pages, x.keys); });
  return tables;
}

int64_t common_keys(const Table& a, const Table& b, int64_t page_size) {
  if (a.head != b.head) return 0;
  const int64_t pages = std::ranges::mismatch(a.pages, b.pages).in1 - a.pages.begin();
  return std::min({pages * page_size, a.keys, b.keys}) / kTileKeys * kTileKeys;
}

}  // namespace

std::vector<SharedPrefix> find_shared_prefixes(const detail::AttentionProblem& p,
                                               const std::vector<detail::KvSequence>& sequences) {
  const std::vector<Table> tables = sorted_tables(p, sequences);
  std::vector<int64_t> with_previous(tables.size());
  for (size_t i = 1; i < tables.size(); ++i)
    with_previous[i] = common_keys(tables[i - 1], tables[i], p.addressing.page_size);

  // Neighbouring tables, whose keys up to `first_key` are in this many stretches already.
  struct Group {
    Range tables;
    int64_t first_key;
    int stretches;
  };
  std::vector<SharedPrefix> prefixes;
  std::vector<Group> pending{{{0, std::ssize(tables)}, 0, 0}};
  while (!pending.empty()) {
    auto [members, first_key, stretches] = pending.back();
    pending.pop_back();
    if (members.size() < 2 || stretches == kMostStretches) continue;
    const int64_t common =
        *std::min_element(with_previous.begin() + members.begin + 1, with_previous.begin() + members.end);
    if (common - first_key >= kLeastSharedKeys) {
      SharedPrefix& prefix = prefixes.emplace_back(SharedPrefix{{}, {first_key, common}});
      for (int64_t i = members.begin; i < members.end; ++i) prefix.sequences.push_back(tables[i].sequence);
      first_key = common;
      ++stretches;
    }
    for (int64_t begin = members.begin, end = begin + 1; end <= members.end; ++end) {
      if (end < members.end && with_previous[end] > common) continue;
      pending.push_back({{begin, end}, first_key, stretches});
      begin = end;
    }
  }
  return prefixes;
}

}  // namespace attnkit::cpu
