#include "cpu/shortlist.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace attnkit::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Ordered as the scores are, with NaN below all.
uint32_t rank_of(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // which makes -0 into 0
  const uint32_t flip = (bits >> 31) != 0 ? 0xffffffff : 0x80000000;
  return std::isnan(score) ? 0 : bits ^ flip;
}

// An infinite error leaves even NaN possible.
float least_of(const Candidate& c) { return c.error < kInfinity ? c.score - c.error : NAN; }
bool may_reach(const Candidate& c, float bar) { return !(c.score + c.error < bar); }

constexpr auto kRanksBefore = [](const Candidate& a, const Candidate& b) {
  const auto key = [](const Candidate& c) {
    return uint64_t{rank_of(c.score)} << 32 | ~static_cast<uint32_t>(c.position);
  };
  return key(a) > key(b);
};

}  // namespace

Shortlist::Shortlist(std::byte* memory, int64_t capacity, int64_t top_k)
    : count_(reinterpret_cast<int64_t*>(memory)),
      candidates_(reinterpret_cast<Candidate*>(count_ + 1)),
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

// Each time frees a fixed share of the list, so the time stays in proportion to the keys offered.
void Shortlist::make_room(Rescorer rescorer) {
  if (*count_ + detail::kTileKeys <= capacity_) return;
  drop_the_beaten();
  if (*count_ > top_k_ + top_k_ / 2) keep_the_best(rescorer);
}

void Shortlist::drop_the_beaten() {
  if (*count_ <= top_k_) return;
  Candidate* last = candidates_ + top_k_ - 1;
  Candidate* end = candidates_ + *count_;
  std::nth_element(candidates_, last, end, [](const Candidate& a, const Candidate& b) {
    return rank_of(least_of(a)) > rank_of(least_of(b));
  });
  bar_ = std::fmax(bar_, least_of(*last));
  *count_ =
      std::remove_if(last + 1, end, [&](const Candidate& c) { return !may_reach(c, bar_); }) - candidates_;
}

void Shortlist::keep_the_best(Rescorer rescorer) {
  Candidate* end = candidates_ + *count_;
  const Candidate* exact = std::partition(candidates_, end, [](const Candidate& c) { return c.error != 0; });
  rescorer.rescore(rescorer.context, candidates_, exact - candidates_);
  if (*count_ <= top_k_) return;
  std::nth_element(candidates_, candidates_ + top_k_ - 1, end, kRanksBefore);
  bar_ = std::fmax(bar_, candidates_[top_k_ - 1].score);
  *count_ = top_k_;
}

void Shortlist::finish(const detail::IndexerProblem& p, int64_t token, int64_t head, Rescorer rescorer) {
  drop_the_beaten();
  keep_the_best(rescorer);
  std::sort(candidates_, candidates_ + *count_, kRanksBefore);
  for (int64_t rank = 0; rank < top_k_; ++rank) {
    const Candidate best = rank < *count_ ? candidates_[rank] : Candidate{-kInfinity, 0, -1};
    *reinterpret_cast<int32_t*>(p.best_positions.at(token, head, rank)) = best.position;
    if (p.best_scores) *reinterpret_cast<float*>(p.best_scores.at(token, head, rank)) = best.score;
  }
}

}  // namespace attnkit::cpu
