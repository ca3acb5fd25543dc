#pragma once

// Decides what an attention item's products prefetch while they run.

#include "cpu/kernels/attention/kv_tile.h"

namespace attnkit::cpu::ATTNKIT_ISA {

class Lookahead {
 public:
  Lookahead(const AttentionProblem& problem, const AttentionItem& item, int operands_a_word);

  Prefetcher& prefetcher() { return prefetcher_; }

  // Each comes before the work that it names. `following` may hold no keys.
  void before_tile(const Tile& following);
  // `step` counts the tile's pieces of keys and then its pieces of values.
  void before_piece(const Tile& tile, int step, const Tile& following);

 private:
  static constexpr int kMaxBundles = 256;
  static constexpr int kMaxTerms = 5;

  void list(Footprint& footprint, const Tile& tile, Range lanes);

  // As in MLA, where the values are the keys' leading channels.
  bool values_lie_in_keys_;
  // Streamed rows use memory as fast as it comes, so they look just one piece ahead, which still fits the
  // cache with any number of heads. Otherwise the whole of the following tile is fetched.
  bool by_piece_;
  int rate_;
  Footprint keys_;
  Footprint values_;
  int term_count_ = 0;
  Footprint terms_[kMaxTerms];  // what each slot has besides its key and value
  Bundle bundles_[kMaxBundles];
  FetchList list_{bundles_, kMaxBundles};
  Prefetcher prefetcher_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
