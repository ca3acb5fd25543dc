#pragma once

// What the contracts of CANN's operators share.

#include "ascend/rules.h"
#include "attnkit/ascend/cann.h"
#include "core/arithmetic.h"

namespace attnkit::ascend {

using detail::ceil_div;
using detail::round_up;
using detail::Tiling;
using Shapes = std::vector<std::pair<std::string, Shape>>;

inline constexpr int64_t kLibraryWorkspace = 16 << 20;

// CANN's rules have no numbers, only a kind.
inline Rule maths(std::string_view refused_when, bool broken) {
  return {"maths", kAlways, Status::kInvalidParam, refused_when, broken};
}
inline Rule hardware(std::string_view refused_when, bool broken) {
  return {"hardware", kOnChips, Status::kInvalidParam, refused_when, broken};
}
inline Rule strictly(std::string_view refused_when, bool broken) {
  return {"hardware", kOnChips | kStrictly, Status::kInvalidParam, refused_when, broken};
}

class CannCall : public Judge {
 public:
  CannCall(const Call& call, Profile profile, bool strict) : Judge(call.op, profile, strict), call_(call) {}

  bool is(std::string_view op) const { return call_.op == op; }

  // Refuses a call that lacks a required input, or has an input or an attribute that is not listed.
  using Names = std::initializer_list<std::string_view>;
  void expect(Names required, Names optional, Names attributes);

  template <class T>
  T attribute(std::string_view name, T otherwise) const {
    const auto found = call_.attributes.find(name);
    if (found == call_.attributes.end()) return otherwise;
    if (const T* value = std::get_if<T>(&found->second)) return *value;
    if constexpr (std::is_same_v<T, double>) return static_cast<double>(attribute<int64_t>(name, 0));
    refuse("maths", Status::kInvalidParam, "the attribute " + std::string(name) + " has the wrong type");
  }

 private:
  const Call& call_;
};

// The length of the last tile.
inline int64_t tail(const Tiling& tiling) { return tiling.tile(tiling.count() - 1).size(); }
// Cuts `size` into shares of ceil(size / cores), which may leave the last cores idle.
inline Tiling shared_among(int64_t size, int64_t cores) { return {size, ceil_div(size, cores)}; }
inline int64_t used(const Tiling& tiling) { return tiling.size > 0 ? tiling.count() : 0; }
// Returns the size of each core's share, times `factor`.
std::vector<int64_t> work_of(const Tiling& shares, int64_t cores, int64_t factor = 1);
// A block is one cube core and its vector cores.
inline int64_t blocks_for(int64_t vector_cores, const Chip& chip) {
  return ceil_div(vector_cores, std::max<int64_t>(chip.vector_cores / chip.cube_cores, 1));
}

// An operator's `_shapes` function checks the call, and its `_tiling` function assumes a call that has
// passed.
Shapes rope_shapes(CannCall& call);
TilingPlan rope_tiling(const CannCall& call, const Chip& chip);
Shapes ring_shapes(CannCall& call);
TilingPlan ring_tiling(const CannCall& call, const Chip& chip);
Shapes indexer_shapes(CannCall& call);
TilingPlan indexer_tiling(const CannCall& call, const Chip& chip);
Shapes floyd_shapes(CannCall& call);
TilingPlan floyd_grad_tiling(const CannCall& call, const Chip& chip);

}  // namespace attnkit::ascend
