#pragma once

// Decides what an attention item's GEMMs prefetch while they run.

#include "cpu/kernels/attention/kv_tile.h"
#include "cpu/kernels/attention/reading.h"
#include "cpu/kernels/gemm/micro_kernel.h"
#include "cpu/runtime/cpu_features.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// On the decode path the softmax, and the folding of a page's scales, each step the prefetcher for this many
// bytes a row. Memory would otherwise be idle for the third of the time that they take with 4-bit codes.
inline constexpr int kRowPrefetchBytes = 2 * Prefetcher::kLeastBytes;

class PrefetchPlanner {
 public:
  PrefetchPlanner(const AttentionProblem& problem, const AttentionItem& item, const Reading& reading,
                  TileShape gemm_tile);

  Prefetcher& prefetcher() { return prefetcher_; }

  // Each is called before the work that it names. The `following` tile may hold no keys.
  void before_item(const KvTile& first);
  void before_tile(const KvTile& following);
  void before_softmax(const KvTile& following);
  // `step` counts the tile's subtiles of keys and then its subtiles of values.
  void before_subtile(const KvTile& tile, int step, const KvTile& following);

 private:
  static constexpr int kMaxBundles = 256;
  static constexpr int kMaxTerms = 5;

  void list(Footprint& footprint, const KvTile& tile, Range lanes);
  void list_terms(const KvTile& tile);

  // True where the values are the keys' leading channels, as in MLA.
  bool values_lie_in_keys_;
  // The decode path uses memory as fast as it comes, so it looks just one subtile ahead, which still fits the
  // cache with any number of heads. Otherwise, and for 4-bit codes, the whole of the following tile is
  // fetched.
  bool by_subtile_;
  int rate_;
  Footprint keys_;
  Footprint values_;
  int term_count_ = 0;
  Footprint terms_[kMaxTerms];  // what each slot or page has besides its keys and values
  Bundle bundles_[kMaxBundles];
  FetchList list_{bundles_, kMaxBundles,
                  streams_faster_into_level_1() ? CacheLevel::kFirst : CacheLevel::kSecond};
  Prefetcher prefetcher_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
