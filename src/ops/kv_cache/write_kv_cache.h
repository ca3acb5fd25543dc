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

  std::string_view name() const { return op; }

  template <class Visit>
  void for_each_plan_key(Memory memory, Visit visit) const {
    if (memory == Memory::kDevice) return visit(tokens);
    for (int64_t token = 0; token < tokens; ++token) visit(slots.integer(token));
  }
};

WriteProblem make_problem(const WriteKvCache& op, Memory memory = Memory::kHost);
WriteProblem make_problem(const RopeQuantKvCache& op, Memory memory = Memory::kHost);

}  // namespace attnkit::detail
