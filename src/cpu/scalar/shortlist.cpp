#include "cpu/scalar/shortlist.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

namespace attnkit::cpu {
namespace {

using detail::rank_of;
using detail::score_of_rank;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The lowest that the exact score can be. With an infinite error it could even be NaN, which ranks last.
float least_of(const Candidate& c) { return c.error < kInfinity ? c.score - c.error : NAN; }
bool may_reach(const Candidate& c, float bar) { return !(c.score + c.error < bar); }

// Returns the end of the copies. It has no branch on the scores.
Candidate* copy_reaching(std::span<const Candidate> candidates, float bar, Candidate* end) {
  for (const Candidate candidate : candidates) {
    *end = candidate;
    end += static_cast<int>(may_reach(candidate, bar));
  }
  return end;
}

// Sorts by descending rank, and keeps equal ones in order. It counts where std::sort would compare, and
// mispredict every other branch.
template <class Element, class RankOf>
void radix_sort(std::span<Element> elements, Element* spare, RankOf rank) {
  const auto digit = [&](const Element& element, int place) { return ~rank(element) >> 8 * place & 0xff; };
  std::array<std::array<int32_t, 256>, 4> starts{};
  for (const Element& element : elements) {
    for (int place = 0; place < 4; ++place) ++starts[place][digit(element, place)];
  }
  std::span other(spare, elements.size());
  for (int place = 0; place < 4; ++place, std::swap(elements, other)) {
    std::exclusive_scan(starts[place].begin(), starts[place].end(), starts[place].begin(), 0);
    for (const Element& element : elements) other[starts[place][digit(element, place)]++] = element;
  }
}

}  // namespace

std::span<const Candidate> candidates_in(const std::byte* memory) {
  const auto* count = reinterpret_cast<const int64_t*>(memory);
  return {reinterpret_cast<const Candidate*>(count + 1), static_cast<size_t>(*count)};
}

// This too counts, where std::nth_element would compare.
uint32_t rank_reached_by(std::span<const uint32_t> ranks, int64_t wanted) {
  constexpr int kBits = 9;
  const int64_t slack = wanted / 64 + 1;
  uint32_t low = UINT32_MAX;
  uint32_t high = 0;
  for (const uint32_t rank : ranks) {
    low = std::min(low, rank);
    high = std::max(high, rank);
  }
  for (int bits = static_cast<int>(std::bit_width(high - low)); bits > 0;) {
    const int shift = std::max(bits - kBits, 0);
    const uint32_t buckets = 1U << (bits - shift);
    std::array<int32_t, (1 << kBits) + 1> counts{};  // the last is for those outside
    for (const uint32_t rank : ranks) ++counts[std::min<uint64_t>((uint64_t{rank} - low) >> shift, buckets)];
    uint32_t bucket = buckets - 1;
    for (; counts[bucket] < wanted; --bucket) wanted -= counts[bucket];
    low += bucket << shift;
    bits = counts[bucket] - wanted < slack ? 0 : shift;
  }
  return low;
}

Shortlist::Shortlist(std::byte* memory, Candidate* spare, int64_t capacity, int64_t top_k)
    : count_(reinterpret_cast<int64_t*>(memory)),
      candidates_(reinterpret_cast<Candidate*>(count_ + 1)),
      spare_(spare),
      capacity_(capacity),
      top_k_(top_k),
      bar_(-kInfinity) {
  *count_ = 0;
}

void Shortlist::offer(const float* scores, detail::Range positions, float error, Rescorer rescorer) {
  make_room(rescorer);
  const float bar = bar_;
  Candidate* end = candidates_ + *count_;
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    const float score = *scores++;
    const Candidate candidate{score, std::isfinite(score + error) ? error : +kInfinity,
                              static_cast<int32_t>(position)};
    *end = candidate;
    end += static_cast<int>(may_reach(candidate, bar));
  }
  *count_ = end - candidates_;
}

void Shortlist::merge(std::span<const Candidate> candidates, Rescorer rescorer) {
  for (size_t first = 0; first < candidates.size(); first += kTileKeys) {
    make_room(rescorer);
    const size_t count = std::min<size_t>(kTileKeys, candidates.size() - first);
    *count_ = copy_reaching(candidates.subspan(first, count), bar_, candidates_ + *count_) - candidates_;
  }
}

void Shortlist::raise_bar(float bar) { bar_ = std::fmax(bar_, bar); }

void Shortlist::take_samples(std::span<uint32_t> samples) {
  drop_beaten();
  const std::span ranks = least_ranks();
  radix_sort(ranks, ranks.data() + ranks.size(), std::identity{});
  for (size_t i = 0; i < samples.size(); ++i) {
    const size_t count = (i + 1) * kCandidatesPerSample;
    samples[i] = count <= ranks.size() ? ranks[count - 1] : 0;
  }
}

std::span<uint32_t> Shortlist::least_ranks() const {
  const std::span ranks(reinterpret_cast<uint32_t*>(spare_), *count_);
  std::ranges::transform(std::span(candidates_, *count_), ranks.begin(),
                         [](const Candidate& c) { return rank_of(least_of(c)); });
  return ranks;
}

// Each compaction frees a fixed share of the list, so the time stays in proportion to the keys offered.
void Shortlist::make_room(Rescorer rescorer) {
  if (*count_ + kTileKeys <= capacity_) return;
  drop_beaten();
  if (*count_ > top_k_ + top_k_ / 2) keep_best(rescorer);
}

void Shortlist::drop_beaten() {
  if (*count_ <= top_k_) return;
  raise_bar(score_of_rank(rank_reached_by(least_ranks(), top_k_)));
  *count_ = copy_reaching(std::span(candidates_, *count_), bar_, candidates_) - candidates_;
}

void Shortlist::keep_best(Rescorer rescorer) {
  const auto is_exact = [](const Candidate& c) { return c.error == 0; };
  for (Candidate *run = candidates_, *end = run + *count_; run != end;) {
    Candidate* first = std::find_if_not(run, end, is_exact);
    run = std::find_if(first, end, is_exact);
    rescorer.rescore(rescorer.context, first, run - first);
  }
  radix_sort(std::span(candidates_, *count_), spare_, [](const Candidate& c) { return rank_of(c.score); });
  if (*count_ <= top_k_) return;
  raise_bar(candidates_[top_k_ - 1].score);
  *count_ = top_k_;
}

std::span<const Candidate> Shortlist::finish(Rescorer rescorer) {
  drop_beaten();
  keep_best(rescorer);
  return {candidates_, static_cast<size_t>(*count_)};
}

}  // namespace attnkit::cpu
