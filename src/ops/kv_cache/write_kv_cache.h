#pragma once

// write_kv_cache, and rope_quant_kvcache, which is the same write with a rotation before it.

#include <memory>
#include <vector>

#include "attnkit/rope_quant_kvcache.h"
#include "cpu/schedule/schedule.h"
#include "ops/kv_cache/cache_write.h"

namespace attnkit::detail {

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

// A checked call.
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

// One phase, whose items are even runs of tokens.
struct WriteSchedule : Schedule {
  using Schedule::Schedule;

  // Negative for a token that is skipped or that a later one overwrites, so no two items share a slot.
  std::vector<int64_t> slots;
};

WriteProblem make_problem(const WriteKvCache& op, Memory memory = Memory::kHost);
WriteProblem make_problem(const RopeQuantKvCache& op, Memory memory = Memory::kHost);
std::shared_ptr<WriteSchedule> make_schedule(const WriteProblem& problem, const Platform& platform);

}  // namespace attnkit::detail
