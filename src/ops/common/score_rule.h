#pragma once

// The score rule says how a dot product becomes a weight. Every attention problem has one, forward and
// backward:
//
//   1. The dot product is multiplied by the scale.
//   2. Each ScoreEdit that the rule has changes the score, in the enum's order.
//   3. A key outside the band gets the score -inf.
//   4. The softmax takes in the sinks, and dropout follows it.
//
// Each back end implements steps 1 to 3 once, in its score_edits.h. A fast path asks the rule what it may
// skip.

#include <optional>
#include <string_view>

#include "core/enumeration.h"
#include "ops/common/checker.h"
#include "ops/common/dropout.h"

namespace attnkit::detail {

// The mask stays last, so that a key which it hides stays hidden.
enum class ScoreEdit : uint8_t { kSlotBias, kSoftcap, kExclusion, kAlibi, kMask };

struct ScoreEditTraits {
  std::string_view name;
  bool may_raise_score;  // above |scale * q . k| plus the mask's entry
};

constexpr ScoreEditTraits traits_of(ScoreEdit edit) {
  switch (edit) {
    case ScoreEdit::kSlotBias: return {"slot_bias", true};
    case ScoreEdit::kSoftcap: return {"softcap", false};
    case ScoreEdit::kExclusion: return {"excluded_score", true};
    case ScoreEdit::kAlibi: return {"alibi_slopes", true};
    case ScoreEdit::kMask: return {"mask", false};
  }
  return {};
}

inline constexpr DTypes kMaskTypes = {DType::kBool, DType::kFloat32, DType::kFloat16, DType::kBFloat16};

// A float entry is added to its score. A boolean one hides its key if it is false, unless the mask
// `excludes`.
struct Mask {
  View rows;  // its first four axes are those of the problem's query rows
  int64_t key_stride = 0;
  int64_t width = kMaxLength;   // the keys that it covers
  int64_t height = kMaxLength;  // the tokens of a sequence that it covers
  // If set, a true entry replaces its score with `excluded_score`, and a false one changes nothing.
  bool excludes = false;
  float excluded_score = 0;

  constexpr explicit operator bool() const { return rows.given; }
  constexpr bool is_additive() const { return rows.dtype != DType::kBool; }
};

// The gradient of a float mask, in fp32. Along an axis of size 1 it is the sum over all that the mask serves.
// An entry that meets no visible score gets 0.
struct MaskGradient {
  View entries;  // [batch, head, n, m, key]; dense attention's tokens are n, and its m has size 1
  std::array<int64_t, View::kAxes> sizes = {};

  constexpr explicit operator bool() const { return entries.given; }
};

// What the band leaves visible to some rows.
struct Visibility {
  Range to_any;
  Range to_all;
};

// What a tile of scores needs.
enum class TileKind : uint8_t {
  kHidden,  // nothing, as no row sees any of its keys
  kPlain,   // only the scale
  kMixed,   // the whole rule
};

struct ScoreRule {
  // Farther than any key lies from any query.
  static constexpr int64_t kUnbounded = int64_t{1} << 40;

  float scale = 1;
  View sequence_scale = {};  // [sequence]; multiplies `scale`
  View slot_bias = {};       // [page, slot]; is added to the dot product
  float softcap = 0;         // 0 for none
  float inverse_softcap = 0;
  View alibi_slopes = {};  // [sequence, head]
  Mask mask = {};
  // Causality, the window and the lookahead: the query at position p sees key j only if j - p lies in this
  // range.
  Range band = {-kUnbounded, kUnbounded};
  View sinks = {};  // [head]
  Dropout dropout = {};

  [[gnu::always_inline]] constexpr bool has(ScoreEdit edit) const {
    switch (edit) {
      case ScoreEdit::kSlotBias: return slot_bias.given;
      case ScoreEdit::kSoftcap: return softcap != 0;
      case ScoreEdit::kExclusion: return mask.excludes;
      case ScoreEdit::kAlibi: return alibi_slopes.given;
      case ScoreEdit::kMask: return mask && !mask.excludes;
    }
    return false;
  }

  // Calls apply(the edit as a Constant) for each edit that the rule has. It compiles `apply` for every edit,
  // so a back end that lacks one fails to build.
  template <class Apply>
  [[gnu::always_inline]] constexpr void for_each_edit(Apply&& apply) const {
    for_each_constant<ScoreEdit>([&](auto edit) __attribute__((always_inline)) {
      if (has(edit)) apply(edit);
    });
  }

  [[gnu::always_inline]] constexpr bool edits_scores() const {
    bool any = false;
    for_each_edit([&](ScoreEdit) { any = true; });
    return any;
  }

  // Whether no score exceeds |scale * q . k| plus its mask's entry. Only then can a finite mask prove a
  // weight to be 0.
  [[gnu::always_inline]] constexpr bool scores_are_bounded_by_dots() const {
    bool bounded = true;
    for_each_edit([&](ScoreEdit edit) { bounded = bounded && !traits_of(edit).may_raise_score; });
    return bounded;
  }

  // The rule for scores that the mask is known not to change.
  [[gnu::always_inline]] constexpr ScoreRule without_mask() const {
    ScoreRule rule = *this;
    rule.mask.rows.given = false;
    return rule;
  }

  // Of a KV sequence of this length, the keys that the band leaves to the query at this position.
  constexpr Range visible_keys(int64_t length, int64_t position) const {
    return band.shifted(position).intersect({0, length});
  }

  // The same for the queries at several neighbouring positions.
  constexpr Visibility visibility(int64_t length, Range positions) const {
    const int64_t last = positions.end - 1;
    return {Range{positions.begin + band.begin, last + band.end}.intersect({0, length}),
            Range{last + band.begin, positions.begin + band.end}.intersect({0, length})};
  }

  // The positions of the queries that see any of these keys.
  constexpr Range positions_seeing(Range keys) const {
    return {keys.begin - band.end + 1, keys.end - band.begin};
  }

  // Classifies a tile by whether any of its scores is visible, and whether all are.
  [[gnu::always_inline]] constexpr TileKind classify(bool any_visible, bool all_visible) const {
    if (!any_visible) return TileKind::kHidden;
    return all_visible && !edits_scores() ? TileKind::kPlain : TileKind::kMixed;
  }

  [[gnu::always_inline]] constexpr TileKind classify(const Visibility& visible, Range keys) const {
    return classify(!visible.to_any.intersect(keys).empty(), visible.to_all.contains(keys));
  }
};

// The options that are plain numbers, as the operators' structs have them.
struct ScoreOptions {
  std::optional<double> scale = {};
  int64_t default_scale_channels = 1;  // the scale is 1 / sqrt of this unless it is given
  bool causal = false;
  std::optional<int64_t> window = {};
  std::optional<double> softcap = {};
  std::optional<int64_t> lookahead = {};
};

ScoreRule check_score_options(const Checker& checker, const ScoreOptions& options);
View check_alibi_slopes(Checker& checker, const std::optional<Tensor>& slopes, Axis sequences, Axis heads);
Dropout check_dropout(Checker& checker, double chance, const std::optional<Tensor>& seed);
// `axes` are those that the mask broadcasts to, as indices into a MaskGradient's.
MaskGradient check_mask_gradient(Checker& checker, const Tensor& gradient, const std::optional<Tensor>& mask,
                                 std::initializer_list<int> axes);

}  // namespace attnkit::detail
