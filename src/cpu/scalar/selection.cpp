#include "cpu/scalar/selection.h"

#include <algorithm>
#include <cmath>

namespace attnkit::cpu {
namespace {

// The order of the results.
bool comes_before(const Candidate& a, const Candidate& b) {
  const auto place = [](const Candidate& c) {
    return uint64_t{~detail::rank_of(c.score)} << 32 | static_cast<uint32_t>(c.position);
  };
  return place(a) < place(b);
}

// Returns a score that top_k of the token's keys are certain to reach, or NaN.
float find_bar(const Selection& s) {
  const AttentionItem& item = s.token.item;
  const auto samples_of = [&](int64_t split) {
    const std::byte* first = s.shared + s.schedule.split_samples(item.first_state + split);
    return std::span(reinterpret_cast<const uint32_t*>(first), s.schedule.samples);
  };
  const int64_t wanted = ceil_div(s.p.top_k, kCandidatesPerSample);
  const int64_t each = ceil_div(wanted, item.splits);
  if (each > s.schedule.samples) return NAN;
  // Every split has its share of the wanted samples above this, so few of the others need to be read.
  uint32_t low = UINT32_MAX;
  for (int64_t split = 0; split < item.splits; ++split) low = std::min(low, samples_of(split)[each - 1]);
  const std::span ranks(reinterpret_cast<uint32_t*>(s.spare),
                        s.schedule.list_capacity * sizeof(Candidate) / 4);
  size_t count = 0;
  for (int64_t split = 0; split < item.splits; ++split) {
    for (const uint32_t sample : samples_of(split)) {
      if (sample <= low) break;
      if (count == ranks.size()) {
        // Only the best are wanted, so the others make room.
        std::ranges::nth_element(ranks, ranks.begin() + wanted, std::greater{});
        count = wanted;
      }
      ranks[count++] = sample;
    }
  }
  return detail::score_of_rank(
      count < static_cast<size_t>(wanted) ? low : rank_reached_by(ranks.first(count), wanted));
}

void merge_splits(const Selection& s, Range splits, Shortlist& shortlist) {
  for (int64_t split = splits.begin; split < splits.end; ++split)
    shortlist.merge(candidates_in(s.shared + s.schedule.split_list(s.token.item.first_state + split)),
                    s.rescorer);
}

}  // namespace

void write_ranks(const detail::IndexerProblem& p, int64_t token, int64_t head, Range ranks,
                 std::span<const Candidate> best) {
  for (int64_t i = 0; i < ranks.size(); ++i) {
    const Candidate key = i < std::ssize(best) ? best[i] : Candidate{-INFINITY, 0, -1};
    *reinterpret_cast<int32_t*>(p.best_positions.at(token, head, ranks.begin + i)) = key.position;
    if (p.best_scores) *reinterpret_cast<float*>(p.best_scores.at(token, head, ranks.begin + i)) = key.score;
  }
}

void Selection::merge() const {
  Shortlist shortlist(list, spare, schedule.list_capacity, p.top_k);
  merge_splits(*this, {0, token.item.splits}, shortlist);
  write_ranks(p, first_token(p, token.item), token.item.kv_heads.begin, {0, p.top_k},
              shortlist.finish(rescorer));
}

void Selection::rescore(int64_t part) const {
  Shortlist shortlist(shared + schedule.part_list(token.first_part + part), spare, schedule.list_capacity,
                      p.top_k);
  shortlist.raise_bar(find_bar(*this));
  merge_splits(*this, even_share(token.item.splits, token.parts, part), shortlist);
  shortlist.finish(rescorer);
}

// The longest list is cut evenly, and its keys at the cuts bound the parts' ranges in all the lists.
void Selection::rank(int64_t part) const {
  const auto finalists = [&](int64_t index) {
    return candidates_in(shared + schedule.part_list(token.first_part + index));
  };
  std::span<const Candidate> longest;
  for (int64_t index = 0; index < token.parts; ++index) {
    if (finalists(index).size() > longest.size()) longest = finalists(index);
  }
  const auto keys_before = [&](int64_t cut, std::span<const Candidate> keys) -> int64_t {
    if (cut == 0) return 0;
    if (cut == token.parts || keys.empty()) return std::ssize(keys);
    return std::ranges::lower_bound(keys, longest[longest.size() * cut / token.parts], comes_before) -
           keys.begin();
  };
  Shortlist shortlist(list, spare, schedule.list_capacity, p.top_k);
  Range ranks;
  for (int64_t index = 0; index < token.parts; ++index) {
    const std::span keys = finalists(index);
    const Range own{keys_before(part, keys), keys_before(part + 1, keys)};
    shortlist.merge(keys.subspan(own.begin, own.size()), rescorer);
    ranks = {ranks.begin + own.begin, ranks.end + own.end};
  }
  if (part + 1 == token.parts) ranks.end = p.top_k;
  write_ranks(p, first_token(p, token.item), token.item.kv_heads.begin, ranks.intersect({0, p.top_k}),
              shortlist.finish(rescorer));
}

}  // namespace attnkit::cpu
