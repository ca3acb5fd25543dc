#pragma once

#include <memory>

#include "cpu/schedule/latin_order.h"
#include "cpu/schedule/mask_gradient.h"
#include "ops/attention/problem.h"

namespace attnkit::cpu {

using detail::AttentionGradProblem;

// A block of some KV heads' scores, with all their query heads. Only heads that are one block come several to
// an item.
struct AttentionGradItem {
  int64_t sequence;
  Range sequence_tokens;  // along the query's axis
  Range kv_heads;
  Range tokens;  // counted from the start of the sequence, as are the keys
  Range keys;
  Turn along_tokens;
  Turn along_keys;
  // Where several blocks add to a gradient, its fp32 sums lie in the shared workspace from these rows on.
  int64_t first_query_row;
  int64_t first_key_row;
  int64_t first_plane;  // of the mask's gradient, for the first of the heads
  int64_t first_span;   // of its tokens' scanned rows of the mask, or -1 if they are not scanned ahead
};

// Some tokens whose rows of the mask are scanned ahead, for each of their sequence's tiles of keys.
struct MaskScanItem {
  int64_t sequence;
  int64_t sequence_tokens;
  Range tokens;
  Tiling keys;
  int64_t first_span;  // of the sequence, whose spans lie as [tile of keys][token]
};

// The heads run in waves, so that the workspace holds the sums of only a few. If they share a mask with a
// row for each token, the first phase scans it once for all. The last may be for the sinks' gradient, with an
// item for each head.
struct AttentionGradSchedule : BackwardSchedule {
  using BackwardSchedule::BackwardSchedule;

  // Rows of sums.
  struct Rows {
    int64_t queries = 0;
    int64_t keys = 0;
  };

  std::vector<AttentionGradItem> items;  // phase after phase
  std::vector<int64_t> first_items;      // by phase
  std::vector<MaskScanItem> scans;
  int64_t spans = 0;
  Rows shared_rows;
  Rows scratch_rows;            // for the sums that belong to one item
  int64_t most_query_rows = 0;  // of any item's head
};

std::shared_ptr<AttentionGradSchedule> make_schedule(const AttentionGradProblem& problem,
                                                     const Platform& platform);

}  // namespace attnkit::cpu
