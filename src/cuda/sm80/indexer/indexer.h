#pragma once

// The lightning indexer, exact as on the CPU. Every key is scored on the tensor cores, and the rounding error
// is bounded. The keys that may then still be among the best are scored again in fp64, and sorted.

#include "cuda/common/kv_sequences.h"
#include "cuda/runtime/launcher.h"

namespace attnkit::cuda {

struct alignas(8) Estimate {
  float score;
  float largest;  // the largest magnitude among the key's channels
};

// A *list* is one KV head of one token. A pass takes as many tokens as the workspace has room for.
struct Indexer : KvSequences {
  View weights, best_positions, best_scores;
  int64_t top_k;
  int64_t first_token;
  int64_t lists;
  Estimate* estimates;   // [list, capacity]
  uint64_t* candidates;  // [list, capacity]: positions, and then sort keys
  int* candidate_counts;
  RowLayout query_layout, key_layout;

  struct List {
    KvSequence kv;
    int64_t token;
    int64_t keys;
    int64_t first_head;
  };

  ATTNKIT_DEVICE List list(int64_t index) const {
    const int64_t kv_head = peel(index, p.kv_heads);
    const int64_t token = first_token + index;
    const KvSequence h = kv_sequence(entry_holding(token, token_starts, p.layout.sequences), kv_head);
    return {h, token, h.tokens.empty() ? 0 : visible_keys(h, token).size(), kv_head * p.group};
  }

  ATTNKIT_DEVICE float query_value(const List& l, int64_t head, int64_t channel) const {
    return load_number(p.query.at(l.kv.sequence, l.token, head, channel), p.query.dtype);
  }

  ATTNKIT_DEVICE Place key_place(const List& l, int64_t key) const {
    return key < l.keys ? place_of(l.kv, l.token, key) : kNowhere;
  }
};

// Queues the kernel that fills `estimates`.
void launch_estimate(const Indexer& x, Launcher& launcher);

}  // namespace attnkit::cuda
