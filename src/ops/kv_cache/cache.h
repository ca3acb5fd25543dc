#pragma once

#include "ops/common/views.h"
#include "ops/kv_cache/kv_format.h"

namespace attnkit::detail {

// Where a token lies in a paged cache.
struct Place {
  int64_t page;
  int64_t slot;
};

// Rows of channels, addressed by (page, slot, head). Channel d of a row lies
// (d / group) * group_stride + (d % group / values_per_element) * channel_stride bytes from its start.
struct PagedView {
  View rows;
  int64_t pages = 0;
  int64_t slots = 0;
  int64_t heads = 0;  // a single head serves every head
  int channels = 0;
  int group = 0;  // equals `channels` unless the groups really lie apart
  int64_t group_stride = 0;
  int64_t channel_stride = 0;
  int values_per_element = 1;

  constexpr int group_elements() const { return group / values_per_element; }
  bool groups_are_dense() const { return channel_stride == size_of(rows.dtype); }
  bool rows_are_dense() const { return group == channels && groups_are_dense(); }
};

// Keys or values, and what their elements stand for.
struct Cache : PagedView {
  KvFormat format;
  // The axes of these two follow from the format's groupings.
  View scale;
  View zero;
};

}  // namespace attnkit::detail
