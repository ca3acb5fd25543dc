#pragma once

// The CUDA kernels' one implementation of the score rule.
//
// A kernel gives its scores as a function `each(visit)`, which calls visit(site, score, slope) for every one.
// The slope is the score's derivative by its dot product. The *site* says where the score stands, and has the
// members that DirectSite has. Each edit takes all the scores in turn, so the test for it stays outside the
// unrolled code.

#include "cuda/common/numbers.h"
#include "ops/common/score_rule.h"

namespace attnkit::cuda {

using detail::ScoreEdit;
using detail::ScoreRule;
using detail::TileKind;

// The rule as it applies to one row.
struct RowRule {
  float scale;
  float alibi_slope;
  int64_t position;
  const std::byte* mask;  // the entry of key 0

  // The rule of the query that comes `queries` later in the same head.
  ATTNKIT_DEVICE RowRule later(const ScoreRule& rule, int queries) const {
    return {scale, alibi_slope, position + queries, mask + queries * rule.mask.rows.strides[1]};
  }

  ATTNKIT_DEVICE float mask_entry(const ScoreRule& rule, int64_t key) const {
    return load_number(mask + key * rule.mask.key_stride, rule.mask.rows.dtype);
  }
};

ATTNKIT_DEVICE float scale_for(const ScoreRule& rule, int64_t sequence) {
  return rule.scale * (rule.sequence_scale ? number(rule.sequence_scale, sequence) : 1);
}

ATTNKIT_DEVICE RowRule rule_for_row(const ScoreRule& rule, int64_t sequence, int64_t mask_row, int64_t head,
                                    int64_t position) {
  return {scale_for(rule, sequence), rule.alibi_slopes ? number(rule.alibi_slopes, sequence, head) : 0,
          position, rule.mask.rows.at(sequence, mask_row, head)};
}

// Each edit has one of two overloads. `bias` is for a term that is added to the score and does not depend on
// it. Those are summed first, so a kernel can load them ahead of time, and come after all other edits. -inf
// hides the key.
namespace edits {

ATTNKIT_DEVICE float bias(Constant<ScoreEdit::kAlibi>, const ScoreRule& /*rule*/, const RowRule& row,
                          int64_t key) {
  return -row.alibi_slope * fabsf(static_cast<float>(row.position - key));
}

ATTNKIT_DEVICE float bias(Constant<ScoreEdit::kMask>, const ScoreRule& rule, const RowRule& row,
                          int64_t key) {
  const float entry = row.mask_entry(rule, key);
  return rule.mask.is_additive() ? entry : entry != 0 ? 0 : -INFINITY;
}

template <class Each>
ATTNKIT_DEVICE void apply(Constant<ScoreEdit::kSlotBias>, const ScoreRule& /*rule*/, Each each) {
  each([](auto site, float& x, float&) { x = fmaf(site.slot_bias(), site.slot_bias_scale(), x); });
}

template <class Each>
ATTNKIT_DEVICE void apply(Constant<ScoreEdit::kSoftcap>, const ScoreRule& rule, Each each) {
  each([&](auto, float& x, float& slope) {
    const float capped = tanhf(x * rule.inverse_softcap);
    x = capped * rule.softcap;
    slope *= fmaf(-capped, capped, 1);
  });
}

template <class Each>
ATTNKIT_DEVICE void apply(Constant<ScoreEdit::kExclusion>, const ScoreRule& rule, Each each) {
  each([&](auto site, float& x, float& slope) {
    if (!site.is_excluded()) return;
    x = rule.mask.excluded_score;
    slope = 0;
  });
}

template <ScoreEdit Edit>
inline constexpr bool kIsBias = requires(const ScoreRule& rule, const RowRule& row) {
  bias(Constant<Edit>{}, rule, row, 0);
};

constexpr bool biases_come_last() {
  bool after_bias = false;
  bool in_order = true;
  detail::for_each_constant<ScoreEdit>([&]<ScoreEdit Edit>(Constant<Edit>) {
    in_order = in_order && (kIsBias<Edit> || !after_bias);
    after_bias = after_bias || kIsBias<Edit>;
  });
  return in_order;
}
static_assert(biases_come_last(), "the edits would run in another order than ScoreEdit gives");

}  // namespace edits

constexpr bool has_bias(const ScoreRule& rule) {
  bool any = false;
  rule.for_each_edit([&]<ScoreEdit Edit>(Constant<Edit>) { any = any || edits::kIsBias<Edit>; });
  return any;
}

// The sum of a score's biases. The key has to be one that the mask covers.
ATTNKIT_DEVICE float bias_of(const ScoreRule& rule, const RowRule& row, int64_t key) {
  float sum = -0.0F;
  rule.for_each_edit([&]<ScoreEdit Edit>(Constant<Edit> edit) {
    if constexpr (edits::kIsBias<Edit>) sum += edits::bias(edit, rule, row, key);
  });
  return sum;
}

// Turns dot products into scores. The caller hides the keys that lie outside the band.
template <class Each>
ATTNKIT_DEVICE void edit_scores(const ScoreRule& rule, TileKind kind, Each each) {
  each([](auto site, float& x, float& slope) {
    slope = site.scale();
    x *= slope;
  });
  if (kind == TileKind::kPlain) return;
  rule.for_each_edit([&]<ScoreEdit Edit>(Constant<Edit> edit) {
    if constexpr (!edits::kIsBias<Edit>) edits::apply(edit, rule, each);
  });
  if (!has_bias(rule)) return;
  each([](auto site, float& x, float&) {
    // A hidden score is replaced, never added to, so a NaN behind the mask stays there.
    const float bias = site.bias();
    x = bias == -INFINITY ? bias : x + bias;
  });
}

// For a term that no problem of a site has. A rule that had it would stop the kernel, rather than be ignored.
ATTNKIT_DEVICE float unsupported() {
  __trap();
  return 0;
}

// The site of a score whose terms are read from global memory as they are needed. Its keys lie in no pages,
// and so have no slot bias.
struct DirectSite {
  const ScoreRule& rule;
  const RowRule& row;
  int64_t key;

  ATTNKIT_DEVICE float scale() const { return row.scale; }
  static ATTNKIT_DEVICE float slot_bias() { return unsupported(); }
  static ATTNKIT_DEVICE float slot_bias_scale() { return unsupported(); }
  ATTNKIT_DEVICE bool is_excluded() const { return row.mask_entry(rule, key) != 0; }
  ATTNKIT_DEVICE float bias() const { return bias_of(rule, row, key); }
};

struct Score {
  float value;
  float slope;
};

// One visible key's score.
template <class Site>
ATTNKIT_DEVICE Score score_of(const ScoreRule& rule, TileKind kind, Site site, float dot) {
  Score score{dot, 0};
  edit_scores(rule, kind, [&](auto visit) { visit(site, score.value, score.slope); });
  return score;
}

}  // namespace attnkit::cuda
