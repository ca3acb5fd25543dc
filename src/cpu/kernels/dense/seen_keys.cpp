#include "cpu/kernels/dense/seen_keys.h"

namespace attnkit::cpu::ATTNKIT_ISA {

SeenKeys::SeenKeys(const DenseHead& head, Range tokens, Range keys, const MaskSpan* spans,
                   const RowTerms* terms, Range* room)
    : head_(head), tokens_(tokens), keys_(keys), terms_(terms), rows_(room) {
  const ScoreRule& rule = head.p.rule;
  const Range seeing = tokens.intersect(rule.positions_seeing(keys).shifted(-head.first_position));
  MaskScanner scan(rule.mask, keys);
  Range seen;
  for (int64_t token = seeing.begin; token < seeing.end; ++token) {
    const Range in_band = rule.visible_keys(head.length, head.first_position + token).intersect(keys);
    for (int64_t member = 0; member < head.p.group; ++member) {
      const int64_t row = first_row({member, {token, token + 1}});
      Range own = in_band;
      // A row's own keys no longer matter once the mask is read for all that it could see.
      if (rule.mask && !own.empty() && !(reads_mask_ && seen.contains(own))) {
        const MaskSpan& span =
            spans != nullptr ? spans[token - tokens.begin] : scan(head.mask_row(token, member));
        const bool is_trimmed = may_leave_out(span, row);
        if (is_trimmed) own = own.intersect(span.keys);
        reads_mask_ |= !is_trimmed || !span.is_plain;
      }
      rows_[row] = own;
      seen = seen.hull(own);
    }
  }
  seen_ = seen;
}

bool SeenKeys::may_leave_out(const MaskSpan& span, int64_t row) {
  if (span.floor == -kInfinity) return true;
  if (score_bound_ < 0)
    score_bound_ = head_.score_bound({tokens_.begin * head_.p.group, tokens_.end * head_.p.group}, keys_);
  return (span.floor + score_bound_) - terms_[row].max < kUnderflow;
}

Range SeenKeys::tokens_seeing(Range keys) const {
  if (keys.empty()) return {};
  Range seeing = tokens_.intersect(head_.p.rule.positions_seeing(keys).shifted(-head_.first_position));
  const auto sees = [&](int64_t token) {
    for (int64_t member = 0; member < head_.p.group; ++member) {
      if (!of_rows({member, {token, token + 1}})->intersect(keys).empty()) return true;
    }
    return false;
  };
  while (!seeing.empty() && !sees(seeing.begin)) ++seeing.begin;
  while (!seeing.empty() && !sees(seeing.end - 1)) --seeing.end;
  return seeing;
}

Visibility SeenKeys::visibility(const Queries& queries, Range keys) {
  Visibility visible{{}, keys};
  const Range* rows = of_rows(queries);
  for (const Range* row = rows; row != rows + queries.tokens.size(); ++row) {
    visible = {visible.to_any.hull(row->intersect(keys)), visible.to_all.intersect(*row)};
  }
  return reads_mask_ && !visible.to_any.empty() && mask_hides(queries, visible.to_any) ? Visibility{}
                                                                                       : visible;
}

bool SeenKeys::mask_hides(const Queries& queries, Range keys) {
  MaskScanner scan(head_.p.rule.mask, keys);
  for (int64_t r = 0; r < queries.tokens.size(); ++r) {
    const MaskSpan& span = scan(head_.mask_row(queries.tokens.begin + r, queries.member));
    if (!span.keys.empty() || !may_leave_out(span, first_row(queries) + r)) return false;
  }
  return true;
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
