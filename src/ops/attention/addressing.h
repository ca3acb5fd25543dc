#pragma once

// Where an attention call's queries and keys lie. The forward and backward passes of both back ends share it.

#include "ops/kv_cache/cache.h"

namespace attnkit::detail {

// Every view with a row for each query has the axes [sequence, token, head, ...].
struct QueryLayout {
  enum class Kind : uint8_t {
    kBatched,  // each sequence has `tokens` queries, which count from 0
    kPacked,   // the sequences follow one another along `tokens`, and the views' sequence axis has stride 0
  };

  Kind kind = Kind::kPacked;
  int64_t sequences = 0;
  int64_t tokens = 0;
  // Packed sequences have one of these two, or else one token each.
  View lengths = {};      // [sequence]
  View starts = {};       // [sequence + 1]
  View positions = {};    // [token]; without it a sequence's queries follow one another from `first_position`
  bool top_left = false;  // whether they are the first tokens of their KV sequence, and not the last

  constexpr bool packed() const {
    switch (kind) {
      case Kind::kBatched: return false;
      case Kind::kPacked: break;
    }
    return true;
  }

  // The most tokens that the shapes allow one sequence.
  constexpr int64_t most_tokens() const { return !packed() || lengths || starts ? tokens : 1; }

  // A sequence's tokens, given those of the sequence before it.
  Range tokens_after(Range previous, int64_t sequence) const {
    if (!packed()) return {0, tokens};
    if (starts) return {starts.integer(sequence), starts.integer(sequence + 1)};
    return {previous.end, previous.end + (lengths ? lengths.integer(sequence) : 1)};
  }

  // Without `positions`, where the first of a sequence's `count` queries stands in a KV sequence of this
  // length.
  constexpr int64_t first_position(int64_t count, int64_t length) const {
    return top_left ? 0 : length - count;
  }

  // A token's index in the mask. Paged attention's mask has a row for each token of the call, and dense
  // attention's for each token of a sequence.
  constexpr int64_t mask_row(int64_t token, Range own) const { return starts ? token - own.begin : token; }

  // A token's number among all the call's tokens.
  constexpr int64_t token_number(int64_t sequence, int64_t token) const {
    return packed() ? token : sequence * tokens + token;
  }

  // A token's position in a KV sequence of this length, where `own` are all the tokens of its sequence.
  ATTNKIT_HOST_DEVICE int64_t position(int64_t token, Range own, int64_t length) const {
    return positions ? positions.integer(token) : first_position(own.size(), length) + token - own.begin;
  }
};

struct KeyAddressing {
  enum class Kind : uint8_t {
    kContiguous,  // sequence b's keys are all the slots of page b, as in dense attention
    kPacked,      // the sequences follow one another in the slots of a single page
    kPaged,       // a sequence's keys lie in the pages that its block table lists
    kIndexed,     // as kPaged, but each token and KV head attends only to the positions in its `indices`
  };

  Kind kind = Kind::kPaged;
  int64_t page_size = 0;
  int64_t capacity = 0;    // the longest KV sequence that the shapes, and any max_context_len, allow
  bool per_head = false;   // whether each KV head has a table and a length of its own
  View block_tables = {};  // [sequence, KV head, entry]
  View context_lens = {};  // [sequence, KV head]
  View indices = {};       // [token, KV head, entry]; an entry of -1 is no key
  int64_t index_count = 0;
  View starts = {};  // [sequence + 1], if packed

  constexpr bool has_tables() const {
    switch (kind) {
      case Kind::kContiguous:
      case Kind::kPacked: return false;
      case Kind::kPaged:
      case Kind::kIndexed: break;
    }
    return true;
  }

  constexpr bool packed() const { return kind == Kind::kPacked; }
  constexpr bool indexed() const { return kind == Kind::kIndexed; }

  // The most keys that the shapes allow one query to see.
  constexpr int64_t most_keys() const { return indexed() ? index_count : capacity; }

  // The tokens that the cache holds for this sequence and head.
  ATTNKIT_HOST_DEVICE int64_t length(int64_t sequence, int64_t head) const {
    if (packed()) return starts.integer(sequence + 1) - starts.integer(sequence);
    return has_tables() ? context_lens.integer(sequence, head) : capacity;
  }

  ATTNKIT_HOST_DEVICE Place place_of(int64_t sequence, int64_t head, int64_t position) const {
    if (packed()) return {0, starts.integer(sequence) + position};
    if (!has_tables()) return {sequence, position};
    const uint32_t entry = static_cast<uint32_t>(position) / static_cast<uint32_t>(page_size);
    return {page_of(sequence, head, entry), position - entry * page_size};
  }

  ATTNKIT_HOST_DEVICE int64_t page_of(int64_t sequence, int64_t head, int64_t entry) const {
    return block_tables.integer(sequence, head, entry);
  }
};

}  // namespace attnkit::detail
