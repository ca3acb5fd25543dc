#pragma once

#include "attnkit/tensor.h"

namespace attnkit::detail {

bool is_empty(const Tensor& tensor);

// Whether two views share a byte. Views that only interleave, such as kv[:, 0] and kv[:, 1], do not.
// Strides too irregular to settle in a millisecond count as overlapping.
bool overlaps(const Tensor& a, const Tensor& b);

// Whether two indices of one view may name the same element, as in a broadcast.
bool overlaps_itself(const Tensor& tensor);

}  // namespace attnkit::detail
