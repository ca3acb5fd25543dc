#include "ops/attention/problem.h"

namespace attnkit::detail {

Range AttentionProblem::visible_keys(const KvSequence& kv, Range tokens) const {
  Range visible;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    visible = visible.hull(rule.visible_keys(kv.length, position(kv, token)));
  }
  return visible;
}

}  // namespace attnkit::detail
