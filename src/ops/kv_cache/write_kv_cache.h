#pragma once

// write_kv_cache, and rope_quant_kvcache, which is the same write with a rotation before it.

#include "attnkit/rope_quant_kvcache.h"
#include "ops/kv_cache/cache_write.h"

namespace attnkit::detail {

// Rotary position embedding of the query and the key.
struct Rotation {
  int64_t query_heads = 0;
  int channels = 0;  // how many are rotated
  bool interleaved = false;
  View query;
  View cos;
  View sin;
  View query_out;
  View key_out;
};

struct WriteProblem : KvWrite {
  std::string_view op;
  View slots;
  std::optional<Rotation> rotation;
  View key_residuals;  // [index, slot, head, channel]
  int64_t residual_count = 0;
  View residual_pages;  // [page]

  // The index of the page's residuals, or -1.
  ATTNKIT_HOST_DEVICE int64_t residuals_of(int64_t page) const {
    return residual_pages ? residual_pages.integer(page) : -1;
  }

  std::string_view name() const { return op; }

  template <class Visit>
  void for_each_plan_key(Memory memory, Visit visit) const {
    for_each_page_key(visit);
    if (memory == Memory::kDevice) return visit(tokens);
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t slot = slots.integer(token);
      visit(slot);
      if (by_pages() && slot >= 0) visit(residuals_of(slot / keys.cache.slots));
    }
  }
};

WriteProblem make_problem(const WriteKvCache& op, Memory memory = Memory::kHost);
WriteProblem make_problem(const RopeQuantKvCache& op, Memory memory = Memory::kHost);

}  // namespace attnkit::detail
