#include "cpu/schedule/training/mask_gradient.h"

#include <algorithm>

namespace attnkit::cpu {

// The tiles of a head that run at once differ along at least two axes (see LatinOrder), so one axis can be
// summed away in the plane. Any other that broadcasts keeps an index for each tile.
MaskPlane plane_for(const detail::MaskGradient& gradient, int64_t batch, Range heads, Tiling n, Tiling m,
                    int64_t keys) {
  if (n.size * m.size == 0 || keys == 0) return {.heads = {0, 1}, .n = {}, .m = {}};
  const auto broadcasts = [&](int axis) { return gradient.sizes[axis] == 1; };
  const auto axis_for = [&](int axis, Tiling tiles, bool may_vanish) -> MaskPlane::Axis {
    if (!broadcasts(axis)) return {tiles.size, 1};
    return may_vanish ? MaskPlane::Axis{1, detail::kMaxLength} : MaskPlane::Axis{tiles.count(), tiles.length};
  };
  const bool sums_keys = broadcasts(4);
  const bool sums_m = broadcasts(3) && m.count() > 1;
  return {.batch = batch,
          .first_head = heads.begin,
          .heads = axis_for(1, {heads.size(), 1}, true),
          .n = axis_for(2, n, !sums_keys && !sums_m),
          .m = axis_for(3, m, !sums_keys),
          .keys = sums_keys ? std::min<int64_t>(keys, kTileKeys) : keys,
          .sums_keys = sums_keys};
}

BackwardSchedule::BackwardSchedule(std::string_view op, const Platform& platform,
                                   const detail::MaskGradient& gradient)
    : Schedule(op, platform), has_mask_gradient_(gradient), gradient_rows_(gradient.sizes[2]) {}

void BackwardSchedule::begin_waves() {
  if (!has_mask_gradient_) return;
  mask_phases_.push_back({std::ssize(phases), {}});
  phases.push_back({"clear the mask's gradient", std::clamp<int64_t>(gradient_rows_, 1, threads)});
}

void BackwardSchedule::add_plane(MaskPlane plane) {
  if (!has_mask_gradient_) return;
  plane.offset = wave_floats;
  wave_floats += plane.floats();
  plane_floats = std::max(plane_floats, wave_floats);
  planes.push_back(plane);
}

void BackwardSchedule::end_wave() {
  if (!has_mask_gradient_) return;
  wave_floats = 0;
  mask_phases_.push_back({std::ssize(phases), {mask_phases_.back().planes.end, std::ssize(planes)}});
  phases.push_back({"add up the mask's gradient", phases[mask_phases_.front().phase].items});
}

const BackwardSchedule::MaskPhase* BackwardSchedule::mask_phase(int phase) const {
  const auto found = std::ranges::lower_bound(mask_phases_, phase, {}, &MaskPhase::phase);
  return found != mask_phases_.end() && found->phase == phase ? &*found : nullptr;
}

}  // namespace attnkit::cpu
