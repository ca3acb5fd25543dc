#pragma once

// The CUDA kernels' one implementation of the score rule.
//
// A kernel gives its scores as a function `each(visit)`, which calls visit(site, score, slope) for every one.
// The slope starts at 1, and is the score's derivative by the scaled dot product.
// Each edit takes all the scores in turn, so the
// tests for it and for its dtypes stay outside the unrolled code.

#include "cuda/common/numbers.h"
#include "ops/attention/problem.h"

namespace attnkit::cuda {

using detail::ScoreEdit;
using detail::ScoreRule;
using detail::TileKind;

// The rule as it applies to one row, or to the corner of a tile.
struct RowRule {
  float scale = 1;
  float alibi_slope = 0;
  int64_t position = 0;
  const std::byte* mask = nullptr;  // the entry of key 0

  // The rule of the query that comes `queries` later in the same head.
  ATTNKIT_DEVICE RowRule later(const ScoreRule& rule, int queries) const {
    return {scale, alibi_slope, position + queries, mask + queries * rule.mask.rows.strides[1]};
  }

  // The same rule, with the keys counted from this one.
  ATTNKIT_DEVICE RowRule from_key(const ScoreRule& rule, int64_t key) const {
    return {scale, alibi_slope, position - key, mask + key * rule.mask.key_stride};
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

// Most rules only multiply every dot product by one positive number. A 16-bit kernel then takes the dot
// products as its scores, and leaves that number to the exponential, which multiplies anyway.
struct ScoreUnit {
  bool is_dot = false;
  float size = 1;
  float exponent = kLog2OfE;  // `size` times log2(e)

  template <class T>
  static constexpr ScoreUnit of(const detail::AttentionProblem& p) {
    const ScoreRule& rule = p.rule;
    const bool is_dot = !kIsFloat32<T> && rule.classify(true, true) == TileKind::kPlain &&
                        !rule.sequence_scale && !p.int8_query && rule.scale > 1e-30F && rule.scale < 1e30F;
    return is_dot ? ScoreUnit{true, rule.scale, rule.scale * kLog2OfE} : ScoreUnit{};
  }
};

// The way in which a thread's scores of one slot follow one another.
enum class Along : uint8_t {
  kKeys,
  kDenseKeys,  // the same, in a call whose mask has its entries side by side
  kQueries,
};

constexpr bool has_dense_mask_rows(const ScoreRule& rule) {
  return !rule.mask || rule.mask.key_stride == size_of(rule.mask.rows.dtype);
}

// Where a score stands: `steps` from key 0 of `first`. In unrolled code the steps are a constant.
template <Along Axis>
struct Site {
  RowRule first;
  int steps;
  const float* slot_bias = nullptr;  // times the sequence's scale
  bool is_inside = true;             // whether a mask that excludes has an entry for it

  ATTNKIT_DEVICE float distance() const {
    return fabsf(static_cast<float>(first.position) +
                 static_cast<float>(Axis == Along::kQueries ? steps : -steps));
  }

  template <class Entry>
  ATTNKIT_DEVICE Entry mask_entry(const detail::Mask& mask, bool is_there) const {
    const int64_t stride = Axis == Along::kDenseKeys ? int64_t{sizeof(Entry)}
                           : Axis == Along::kKeys    ? mask.key_stride
                                                     : mask.rows.strides[1];
    return is_there ? element<Entry>(first.mask + steps * stride) : Entry{};
  }
};

// Only paged attention has slots, and only Floyd attention a mask that excludes. A kernel names the edits
// that its problems lack, and they cost it no code.
template <ScoreEdit... Edits>
struct Lacking {
  static constexpr bool lacks(ScoreEdit edit) { return ((edit == Edits) || ...); }
};

namespace edits {

template <class Each>
ATTNKIT_DEVICE void apply(Constant<ScoreEdit::kSlotBias>, const ScoreRule& /*rule*/, Each each) {
  each([](auto site, float& x, float&) { x += *site.slot_bias; });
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
    if (site.template mask_entry<uint8_t>(rule.mask, site.is_inside) == 0) return;
    x = rule.mask.excluded_score;
    slope = 0;
  });
}

template <class Each>
ATTNKIT_DEVICE void apply(Constant<ScoreEdit::kAlibi>, const ScoreRule& /*rule*/, Each each) {
  each([](auto site, float& x, float&) { x = fmaf(-site.first.alibi_slope, site.distance(), x); });
}

// A hidden score is replaced, never added to, so a NaN behind the mask stays there. The mask may have no
// entry for a score that is already hidden.
template <class Each>
ATTNKIT_DEVICE void apply(Constant<ScoreEdit::kMask>, const ScoreRule& rule, Each each) {
  const auto add = [&]<class Entry>(Entry) {
    each([&](auto site, float& x, float& slope) {
      const float bias = widen(site.template mask_entry<Entry>(rule.mask, x != -INFINITY));
      x = bias == -INFINITY ? bias : x + bias;
      slope = bias == -INFINITY ? 0 : slope;
    });
  };
  if (rule.mask.rows.dtype == DType::kFloat32) return add(float{});
  if (rule.mask.rows.dtype == DType::kBFloat16) return add(BFloat16{});
  if (rule.mask.rows.dtype == DType::kFloat16) return add(Half{});
  each([&](auto site, float& x, float& slope) {
    if (site.template mask_entry<uint8_t>(rule.mask, x != -INFINITY) != 0) return;
    x = -INFINITY;
    slope = 0;
  });
}

}  // namespace edits

// Applies the edits to scores that have been scaled. `hide` sets those that lie outside the band or the
// sequence to -inf.
template <class Lacks, class Each, class Hide>
ATTNKIT_DEVICE void edit_scores(const ScoreRule& rule, Each each, Hide hide) {
  detail::for_each_constant<ScoreEdit>([&]<ScoreEdit Edit>(Constant<Edit> edit) {
    if constexpr (Edit == ScoreEdit::kMask) hide();
    if (!rule.has(Edit)) return;
    if constexpr (Lacks::lacks(Edit)) {
      __trap();
    } else {
      edits::apply(edit, rule, each);
    }
  });
}

// The bits from `begin` up to `end`, of 64. Either may lie outside those.
ATTNKIT_DEVICE uint64_t bits_between(int64_t begin, int64_t end) {
  const auto from = [](int64_t bit) {
    return bit >= 64 ? 0 : ~uint64_t{0} << static_cast<int>(larger(bit, 0));
  };
  return from(begin) & ~from(end);
}

}  // namespace attnkit::cuda
