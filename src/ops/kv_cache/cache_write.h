#pragma once

// What the operators that write to a cache share.

#include <optional>

#include "attnkit/write_kv_cache.h"
#include "ops/common/checker.h"
#include "ops/kv_cache/cache.h"

namespace attnkit::detail {

// New rows and the cache that they go to.
struct CacheWrite {
  View rows;  // [token, head, channel]; not given for values that are left out
  Cache cache;

  // With scales for each page, a row changes the codes of its whole page.
  constexpr bool by_pages() const { return rows && cache.format.scale_per_page(); }
};

struct KvWrite {
  int64_t tokens = 0;
  int64_t heads = 0;
  CacheWrite keys;
  CacheWrite values;

  constexpr int64_t slot_count() const { return keys.cache.pages * keys.cache.slots; }
  constexpr bool by_pages() const { return keys.by_pages() || values.by_pages(); }

  // Where pages are written whole, a plan depends on their shape.
  template <class Visit>
  void for_each_page_key(Visit& visit) const {
    visit(by_pages() ? keys.cache.slots : 0);
    if (!by_pages()) return;
    for (const int64_t number : {heads, int64_t{keys.cache.channels}, int64_t{values.cache.channels}})
      visit(number);
  }
};

// The arguments that all the writing operators have.
struct KvArguments {
  const Tensor& key;
  const std::optional<Tensor>& value;
  const CacheTarget& key_cache;
  const std::optional<CacheTarget>& value_cache;

  template <class Op>
  explicit KvArguments(const Op& op)
      : key(op.key), value(op.value), key_cache(op.key_cache), value_cache(op.value_cache) {}
};

// Whether the cache needs as many heads as the rows have, or may also be a pool of pages with one head.
enum class CacheHeads { kAll, kAllOrOne };

KvWrite check_kv_write(Checker& checker, const KvArguments& arguments, CacheHeads cache_heads);

// Calls Checker::check_output for each tensor that the write changes.
void check_kv_outputs(const Checker& checker, const KvArguments& arguments);

}  // namespace attnkit::detail
