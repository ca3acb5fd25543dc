#pragma once

// Reads a call's lengths and tables on the device, with the checks that the CPU makes beforehand.

#include "cuda/common/packed_sequences.h"
#include "cuda/common/tile_copy.h"
#include "ops/attention/problem.h"

namespace attnkit::cuda {

using detail::Place;

inline constexpr Place kNowhere{-1, 0};

// The keys of one KV head of one sequence, and the tokens that attend to them.
struct KvSequence {
  int64_t sequence;
  int64_t kv_head;
  Range tokens;
  int64_t length;
};

struct KvSequences {
  detail::AttentionProblem p;
  Faults faults;
  int64_t* token_starts;  // [sequences + 1]

  // One block of the plan's kernel calls it.
  ATTNKIT_DEVICE void list_token_starts(int64_t* scratch) const {
    const detail::QueryLayout& layout = p.layout;
    if (layout.starts) {
      // After a bad start all the sequences are left empty.
      const bool good =
          check_starts(layout.starts, layout.sequences, layout.tokens, Fault::kQueryStart, faults);
      for (int64_t i = thread_index(); i <= layout.sequences; i += block_threads())
        token_starts[i] = good ? layout.starts.integer(i) : 0;
      __syncthreads();
    } else if (layout.packed()) {
      find_token_starts(layout.lengths, layout.sequences, layout.tokens, token_starts, scratch, faults);
    }
  }

  bool has_values_to_check() const {
    return p.keys.format.quantized() || p.values.format.quantized() || p.layout.lengths || p.layout.starts;
  }

  // One block of each run calls it, for the values that may differ between the layers that share a plan.
  ATTNKIT_DEVICE void check_values() const {
    faults.check_quantization(p.keys, p.kv_heads);
    faults.check_quantization(p.values, p.quirks.value_scale_per_query_head ? p.query_heads : p.kv_heads);
    for (int64_t head = thread_index(); p.int8_query.scale_is_constant && head < p.query_heads;
         head += block_threads()) {
      if (!is_finite(number(p.int8_query.scale, 0, head))) faults.report(Fault::kQueryScale, head, 0);
    }
    for (int64_t head = thread_index(); p.int8_query.probability_scale && head < p.query_heads;
         head += block_threads()) {
      const float levels = number(p.int8_query.probability_scale, head);
      if (!(levels >= FLT_MIN && levels <= 127)) faults.report(Fault::kProbabilityScale, head, 0);
    }
    for (int64_t sequence = thread_index(); p.layout.lengths && sequence < p.layout.sequences;
         sequence += block_threads()) {
      const int64_t length = p.layout.lengths.integer(sequence);
      if (length != tokens_of(sequence).size()) faults.report(Fault::kPlannedLength, sequence, length);
    }
    // A call without queries has no sequences to check.
    if (!p.layout.starts || p.layout.sequences == 0 || !check_packing(p, faults)) return;
    for (int64_t i = thread_index(); i <= p.layout.sequences; i += block_threads()) {
      const int64_t start = p.layout.starts.integer(i);
      if (start != token_starts[i]) faults.report(Fault::kPlannedStart, i, start);
    }
  }

  ATTNKIT_DEVICE Range tokens_of(int64_t sequence) const {
    return !p.layout.packed() ? Range{0, p.layout.tokens}
                              : Range{token_starts[sequence], token_starts[sequence + 1]};
  }

  // A bad length leaves the KV sequence empty.
  ATTNKIT_DEVICE KvSequence kv_sequence(int64_t sequence, int64_t kv_head) const {
    KvSequence h{sequence, kv_head, tokens_of(sequence), 0};
    if (p.addressing.packed()) {
      // check_values says what is wrong here.
      const Range keys{p.addressing.starts.integer(sequence), p.addressing.starts.integer(sequence + 1)};
      const bool inside = !keys.empty() && Range{0, p.addressing.capacity}.contains(keys);
      if (inside && keys.size() <= p.rule.mask.width && h.tokens.size() <= p.rule.mask.height)
        h.length = keys.size();
      return h;
    }
    h.length = p.addressing.length(sequence, kv_head);
    const bool fits = h.length >= 0 && h.length <= p.addressing.capacity;
    if (fits && (h.length <= p.rule.mask.width || h.tokens.empty())) return h;
    faults.report(fits ? Fault::kMaskWidth : Fault::kContextLength, sequence, h.length);
    h.length = 0;
    return h;
  }

  ATTNKIT_DEVICE int64_t position(const KvSequence& h, int64_t token) const {
    const int64_t given = p.layout.position(token, h.tokens, h.length);
    if (given >= -detail::kMaxLength && given <= detail::kMaxLength) return given;
    faults.report(Fault::kQueryPosition, token, given);
    return -1;
  }

  // With indexed addressing a token's keys are the entries of its indices.
  ATTNKIT_DEVICE Range visible_keys(const KvSequence& h, int64_t token) const {
    return p.addressing.indexed() ? Range{0, p.addressing.index_count}
                                  : p.rule.visible_keys(h.length, position(h, token));
  }

  // Returns kNowhere for a key that is left out.
  ATTNKIT_DEVICE Place place_of(const KvSequence& h, int64_t token, int64_t key) const {
    if (p.addressing.indexed()) {
      key = p.addressing.indices.integer(token, h.kv_head, key);
      if (key < -1 || key >= h.length) faults.report(Fault::kIndex, token, key);
      if (key < 0 || key >= h.length) return kNowhere;
    }
    const Place place = p.addressing.place_of(h.sequence, h.kv_head, key);
    if (place.page >= 0 && place.page < p.keys.pages) return place;
    faults.report(Fault::kBlockId, h.sequence, place.page);
    return kNowhere;
  }
};

// One key's or value's row in a cache.
ATTNKIT_DEVICE LocatedRow row_at(const detail::Cache& cache, Place place, int64_t head) {
  return place.page >= 0 ? std::bit_cast<LocatedRow>(cache.rows.at(place.page, place.slot, head))
                         : LocatedRow{};
}

}  // namespace attnkit::cuda
