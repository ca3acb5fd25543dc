#pragma once

#include <memory>

#include "cpu/schedule/training/latin_order.h"
#include "cpu/schedule/training/mask_gradient.h"
#include "ops/attention/problem.h"

namespace attnkit::cpu {

using detail::AttentionGradProblem;

// A sequence, and the blocks into which its heads' scores are cut.
struct GradSequence {
  int64_t index;
  Range tokens;  // along the query's axis
  Tiling queries;
  Tiling keys;
  LatinOrder order{{queries.count(), 1, keys.count()}};
  double head_cost = 0;  // in multiply-adds
  int64_t first_span = -1;

  // Of the scanned rows of the mask, or -1 if they are not scanned ahead.
  constexpr int64_t span_at(int64_t key_block, int64_t token) const {
    return first_span < 0 ? -1 : first_span + key_block * queries.size + token;
  }
};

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

// Where the blocks are too few for the threads, a wave takes three phases instead. The first finds the rows'
// terms. In the second an item takes a *strip* of keys through all the tokens, and keeps the scores'
// gradients. The third multiplies those by the keys. Every sum gets its terms in the blocks' order, so no bit
// changes.
struct StripItem {
  enum class Kind : uint8_t { kRowTerms, kKeys, kQueries };

  Kind kind;
  const GradSequence* sequence;
  int64_t kv_head;
  Range members;  // of the head's group
  Range tokens;   // all of them, or some within a tile of kTileKeys
  Range keys;     // likewise
  // The head's place among its wave's rows, and among their kept gradients, which have a row for each tile of
  // keys.
  int64_t first_row;
  int64_t first_kept_row;
  double cost;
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

  double cost(int phase, int64_t item) const override;

  std::vector<GradSequence> sequences;
  std::vector<AttentionGradItem> items;  // phase after phase
  std::vector<StripItem> strips;         // likewise; a plan has these or the items
  int64_t strip_rows = 0;                // the most that a wave has, of both kinds
  int64_t kept_rows = 0;
  std::vector<int64_t> first_items;  // by phase
  std::vector<MaskScanItem> scans;
  int64_t spans = 0;
  Rows shared_rows;
  Rows scratch_rows;            // for the sums that belong to one item
  int64_t most_query_rows = 0;  // of any item's head
};

std::shared_ptr<AttentionGradSchedule> make_schedule(const AttentionGradProblem& problem,
                                                     const Platform& platform);

}  // namespace attnkit::cpu
