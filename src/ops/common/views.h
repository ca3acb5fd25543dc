#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "attnkit/tensor.h"
#include "core/arithmetic.h"

namespace attnkit::detail {

// A tensor of up to five axes once it is checked: its strides count bytes, and are 0 along an axis that
// broadcasts. The default view stands for an argument that was not given.
struct View {
  static constexpr int kAxes = 5;

  std::byte* data = nullptr;
  std::array<int64_t, kAxes> strides{};
  DType dtype = DType::kFloat32;
  bool given = false;

  constexpr explicit operator bool() const { return given; }

  constexpr std::byte* at(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }

  // The view of the remaining axes at index (i, j) of the first two.
  View below(int64_t i, int64_t j) const {
    return {at(i, j), {strides[2], strides[3], strides[4]}, dtype, given};
  }

  // The same elements under one more leading axis, which broadcasts.
  View unsqueezed() const {
    return {data, {0, strides[0], strides[1], strides[2], strides[3]}, dtype, given};
  }

  View swapped(int axis, int other_axis) const {
    View view = *this;
    view.strides[axis] = strides[other_axis];
    view.strides[other_axis] = strides[axis];
    return view;
  }

  ATTNKIT_HOST_DEVICE int64_t integer(int64_t i, int64_t j = 0, int64_t k = 0) const {
    const std::byte* element = at(i, j, k);
    return dtype == DType::kInt32 ? *reinterpret_cast<const int32_t*>(element)
                                  : *reinterpret_cast<const int64_t*>(element);
  }

  // One element of a parameter, as a float.
  float number(int64_t i, int64_t j = 0, int64_t k = 0) const;
};

}  // namespace attnkit::detail
