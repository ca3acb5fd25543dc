#pragma once

#include "cpu/kernels/dense/head.h"
#include "cpu/kernels/softmax/tile_softmax.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Some neighbouring tokens of one query head.
struct Queries {
  int64_t member;  // which of the KV head's query heads
  Range tokens;
};

// Which keys of a block each of its rows sees in the backward pass. The others have weights of exactly 0.
class SeenKeys {
 public:
  // `spans` has each token's row of the mask if that was scanned ahead, and is otherwise null.
  // `terms` and `room` have an element for each row of the block, as [member][token].
  SeenKeys(const DenseHead& head, Range tokens, Range keys, const MaskSpan* spans, const RowTerms* terms,
           Range* room);

  // The smallest range that holds the keys that any row sees.
  Range keys() const { return seen_; }
  // The same for the tokens that see any of these keys.
  Range tokens_seeing(Range keys) const;

  const Range* of_rows(const Queries& queries) const { return rows_ + first_row(queries); }
  // What these rows see of some keys.
  Visibility visibility(const Queries& queries, Range keys);
  // Whether the mask has to be applied to the keys that are seen.
  bool reads_mask() const { return reads_mask_; }

 private:
  int64_t first_row(const Queries& queries) const {
    return queries.member * tokens_.size() + queries.tokens.begin - tokens_.begin;
  }
  // Whether a row's weights are 0 for the keys that its mask leaves out of this span.
  bool may_leave_out(const MaskSpan& span, int64_t row);
  bool mask_hides(const Queries& queries, Range keys);

  const DenseHead& head_;
  Range tokens_;
  Range keys_;
  const RowTerms* terms_;
  Range* rows_;
  Range seen_;
  bool reads_mask_ = false;
  float score_bound_ = -1;  // until it is needed
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
