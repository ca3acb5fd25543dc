#include "ops/attention/problem.h"

namespace attnkit::detail {

Range AttentionProblem::visible_keys(const KvSequence& kv, Range tokens) const {
  if (!layout.positions && !tokens.empty()) {
    const int64_t first = position(kv, tokens.begin);
    return rule.visibility(kv.length, {first, first + tokens.size()}).to_any;
  }
  Range visible;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    visible = visible.hull(rule.visible_keys(kv.length, position(kv, token)));
  }
  return visible;
}

}  // namespace attnkit::detail
