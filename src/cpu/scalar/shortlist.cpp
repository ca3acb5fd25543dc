#include "cpu/scalar/shortlist.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

namespace attnkit::cpu {
namespace {

using detail::rank_of;
using detail::score_of_rank;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The lowest that the exact score can be. With an infinite error it could even be NaN, which ranks last.
float least_of(const Candidate& c) { return c.error < kInfinity ? c.score - c.error : NAN; }
bool may_reach(const Candidate& c, float bar) { return !(c.score + c.error < bar); }

// The two functions below count where std::nth_element and std::sort would compare, and mispredict every
// other branch.

// Returns a rank that at least `wanted` of `ranks` reach. Unless many are equal, hardly more of them do.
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

// Sorts by descending score, and keeps equal ones in order.
void radix_sort(std::span<Candidate> candidates, Candidate* spare) {
  const auto digit = [](const Candidate& c, int place) { return ~rank_of(c.score) >> 8 * place & 0xff; };
  std::array<std::array<int32_t, 256>, 4> starts{};
  for (const Candidate& candidate : candidates) {
    for (int place = 0; place < 4; ++place) ++starts[place][digit(candidate, place)];
  }
  std::span other(spare, candidates.size());
  for (int place = 0; place < 4; ++place, std::swap(candidates, other)) {
    std::exclusive_scan(starts[place].begin(), starts[place].end(), starts[place].begin(), 0);
    for (const Candidate& candidate : candidates) other[starts[place][digit(candidate, place)]++] = candidate;
  }
}

}  // namespace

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

void Shortlist::merge(const std::byte* memory, Rescorer rescorer) {
  const auto* count = reinterpret_cast<const int64_t*>(memory);
  for (const Candidate& candidate : std::span(reinterpret_cast<const Candidate*>(count + 1), *count)) {
    make_room(rescorer);
    if (may_reach(candidate, bar_)) candidates_[(*count_)++] = candidate;
  }
}

// Each compaction frees a fixed share of the list, so the time stays in proportion to the keys offered.
void Shortlist::make_room(Rescorer rescorer) {
  if (*count_ + kTileKeys <= capacity_) return;
  drop_beaten();
  if (*count_ > top_k_ + top_k_ / 2) keep_best(rescorer);
}

void Shortlist::drop_beaten() {
  if (*count_ <= top_k_) return;
  const std::span candidates(candidates_, *count_);
  const std::span ranks(reinterpret_cast<uint32_t*>(spare_), *count_);
  std::ranges::transform(candidates, ranks.begin(), [](const Candidate& c) { return rank_of(least_of(c)); });
  const float bar = bar_ = std::fmax(bar_, score_of_rank(rank_reached_by(ranks, top_k_)));
  Candidate* end = candidates_;
  for (const Candidate candidate : candidates) {
    *end = candidate;
    end += static_cast<int>(may_reach(candidate, bar));
  }
  *count_ = end - candidates_;
}

void Shortlist::keep_best(Rescorer rescorer) {
  const auto is_exact = [](const Candidate& c) { return c.error == 0; };
  for (Candidate *run = candidates_, *end = run + *count_; run != end;) {
    Candidate* first = std::find_if_not(run, end, is_exact);
    run = std::find_if(first, end, is_exact);
    rescorer.rescore(rescorer.context, first, run - first);
  }
  radix_sort({candidates_, static_cast<size_t>(*count_)}, spare_);
  if (*count_ <= top_k_) return;
  bar_ = std::fmax(bar_, candidates_[top_k_ - 1].score);
  *count_ = top_k_;
}

void Shortlist::finish(const detail::IndexerProblem& p, int64_t token, int64_t head, Rescorer rescorer) {
  drop_beaten();
  keep_best(rescorer);
  for (int64_t rank = 0; rank < top_k_; ++rank) {
    const Candidate best = rank < *count_ ? candidates_[rank] : Candidate{-kInfinity, 0, -1};
    *reinterpret_cast<int32_t*>(p.best_positions.at(token, head, rank)) = best.position;
    if (p.best_scores) *reinterpret_cast<float*>(p.best_scores.at(token, head, rank)) = best.score;
  }
}

}  // namespace attnkit::cpu
