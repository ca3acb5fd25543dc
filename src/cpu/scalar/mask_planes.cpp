#include "cpu/scalar/mask_planes.h"

#include <algorithm>

namespace attnkit::cpu {
namespace {

using detail::MaskGradient;

// Calls body(entry, its key) for some entries of a row, in a loop that the compiler vectorises if they are
// dense.
template <class Body>
void for_entries(std::byte* row, int64_t stride, int64_t keys, Body body) {
  if (stride == sizeof(float)) {
    auto* entries = reinterpret_cast<float*>(row);
    for (int64_t key = 0; key < keys; ++key) body(entries[key], key);
  } else {
    for (int64_t key = 0; key < keys; ++key) body(*reinterpret_cast<float*>(row + key * stride), key);
  }
}

void clear(const MaskGradient& gradient, Range n) {
  const auto [batch, heads, all_n, m, keys] = gradient.sizes;
  for (int64_t head = 0; keys * m > 0 && !n.empty() && head < batch * heads; ++head) {
    const detail::View of_head = gradient.entries.below(head / heads, head % heads);
    for (int64_t i = n.begin; i < n.end; ++i) {
      for (int64_t j = 0; j < m; ++j) {
        for_entries(of_head.at(i, j), of_head.strides[2], keys,
                    [](float& entry, int64_t /*key*/) { entry = 0; });
      }
    }
  }
}

// An axis that broadcasts has a stride of 0, so all the plane's indices along it add to one entry.
void add_plane(const MaskGradient& gradient, const MaskPlane& plane, Range n, float* planes) {
  for (int64_t head = 0; head < plane.heads.size; ++head) {
    const detail::View of_head = gradient.entries.below(plane.batch, plane.first_head + head);
    for (int64_t i = n.begin; i < n.end; ++i) {
      for (int64_t j = 0; j < plane.m.size; ++j) {
        float* terms = planes + plane.offset + ((head * plane.n.size + i) * plane.m.size + j) * plane.width();
        for_entries(of_head.at(i, j), of_head.strides[2], plane.keys,
                    [terms](float& entry, int64_t key) { entry += terms[key]; });
        std::fill_n(terms, plane.width(), 0.0F);
      }
    }
  }
}

}  // namespace

bool run_mask_phase(const MaskGradient& gradient, const BackwardSchedule& schedule, const Task& task) {
  const BackwardSchedule::MaskPhase* phase = schedule.mask_phase(task.phase);
  if (phase == nullptr) return false;
  auto* planes = reinterpret_cast<float*>(task.shared);
  const int64_t items = schedule.phases[task.phase].items;
  const Range n = even_share(gradient.sizes[2], items, task.item);
  if (phase->planes.empty()) {
    const Range floats = even_share(schedule.plane_floats, items, task.item);
    std::fill_n(planes + floats.begin, floats.size(), 0.0F);
    clear(gradient, n);
  }
  for (int64_t index = phase->planes.begin; index < phase->planes.end; ++index) {
    const MaskPlane& plane = schedule.planes[index];
    const Range all{0, plane.n.size};
    add_plane(gradient, plane, gradient.sizes[2] == 1 ? all : all.intersect(n), planes);
  }
  return true;
}

}  // namespace attnkit::cpu
