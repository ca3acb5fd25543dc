#pragma once

// Reads a call's lengths and tables on the device, with the checks that the CPU makes beforehand.

#include "cuda/common/faults.h"
#include "cuda/common/tiles.h"
#include "ops/attention/paged_attention.h"

namespace attnkit::cuda {

using Place = detail::PagedView::Place;

inline constexpr Place kNowhere{-1, 0};

// One KV head of one sequence.
struct HeadHistory {
  int64_t sequence;
  int64_t kv_head;
  Range tokens;
  int64_t length;
};

struct Histories {
  detail::AttentionProblem p;
  Faults faults;
  int64_t* token_starts;  // [sequences + 1]

  // One block of the plan's kernel calls it.
  ATTNKIT_DEVICE void list_token_starts(int64_t* scratch) const {
    if (!p.dense()) find_token_starts(p.query_lens, p.sequences, p.tokens, token_starts, scratch, faults);
  }

  // One block of each run calls it, for the values that may differ between the layers that share a plan.
  ATTNKIT_DEVICE void check_values() const {
    faults.check_quantization(p.keys, p.kv_heads);
    faults.check_quantization(p.values, p.value_scale_per_query_head ? p.query_heads : p.kv_heads);
    for (int64_t head = thread_index(); p.query_scale_is_constant && head < p.query_heads;
         head += block_threads()) {
      if (!is_finite(number(p.query_scale, 0, head))) faults.report(Fault::kQueryScale, head, 0);
    }
    for (int64_t head = thread_index(); p.probability_scale && head < p.query_heads;
         head += block_threads()) {
      const float levels = number(p.probability_scale, head);
      if (!(levels >= FLT_MIN && levels <= 127)) faults.report(Fault::kProbabilityScale, head, 0);
    }
    for (int64_t sequence = thread_index(); p.query_lens && sequence < p.sequences;
         sequence += block_threads()) {
      const int64_t length = p.query_lens.integer(sequence);
      if (length != tokens_of(sequence).size()) faults.report(Fault::kPlannedLength, sequence, length);
    }
  }

  ATTNKIT_DEVICE Range tokens_of(int64_t sequence) const {
    return p.dense() ? Range{0, p.tokens} : Range{token_starts[sequence], token_starts[sequence + 1]};
  }

  // A bad length leaves it empty.
  ATTNKIT_DEVICE HeadHistory history(int64_t sequence, int64_t kv_head) const {
    HeadHistory h{sequence, kv_head, tokens_of(sequence), p.keys.slots};
    if (p.dense()) return h;
    h.length = p.context_lens.integer(sequence, kv_head);
    const bool fits = h.length >= 0 && h.length <= p.capacity;
    if (fits && (h.length <= p.mask_width || h.tokens.empty())) return h;
    faults.report(fits ? Fault::kMaskWidth : Fault::kContextLength, sequence, h.length);
    h.length = 0;
    return h;
  }

  ATTNKIT_DEVICE int64_t position(const HeadHistory& h, int64_t token) const {
    if (!p.query_positions) return h.length - (h.tokens.end - token);
    const int64_t given = p.query_positions.integer(token);
    if (given >= -detail::kMaxLength && given <= detail::kMaxLength) return given;
    faults.report(Fault::kQueryPosition, token, given);
    return -1;
  }

  // In sparse attention they are the entries of its indices.
  ATTNKIT_DEVICE Range visible_keys(const HeadHistory& h, int64_t token) const {
    return p.indices ? Range{0, p.index_count} : p.visible_keys(h.length, position(h, token));
  }

  // kNowhere for a key that is left out.
  ATTNKIT_DEVICE Place place_of(const HeadHistory& h, int64_t token, int64_t key) const {
    if (p.indices) {
      key = p.indices.integer(token, h.kv_head, key);
      if (key < -1 || key >= h.length) faults.report(Fault::kIndex, token, key);
      if (key < 0 || key >= h.length) return kNowhere;
    }
    const Place place = p.place_of(h.sequence, h.kv_head, key);
    if (place.page >= 0 && place.page < p.keys.pages) return place;
    faults.report(Fault::kBlockId, h.sequence, place.page);
    return kNowhere;
  }
};

// One key's or value's row in a cache.
struct CacheRow {
  const std::byte* data = nullptr;
  Affine affine{0, 0};

  CacheRow() = default;
  ATTNKIT_DEVICE CacheRow(const detail::Cache& cache, Place place, int64_t head) {
    if (place.page < 0) return;
    data = cache.rows.at(place.page, place.slot, head);
    affine.scale = cache.scale.per_token() ? number(cache.scale.values, place.page, place.slot, head) : 1;
    affine.zero = cache.zero.per_token() ? number(cache.zero.values, place.page, place.slot, head) : 0;
  }
};

}  // namespace attnkit::cuda
