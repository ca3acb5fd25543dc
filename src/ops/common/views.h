#pragma once

// Tensors as they stand once checked: strides in bytes, broadcasts resolved, layouts made uniform.

#include <array>
#include <cstddef>
#include <cstdint>

#include "attnkit/tensor.h"
#include "core/arithmetic.h"

namespace attnkit::detail {

// Up to five axes. The default view is an argument that was not given.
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

  // The other axes, at one place of the first two.
  View below(int64_t i, int64_t j) const {
    return {at(i, j), {strides[2], strides[3], strides[4]}, dtype, given};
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

  // One element of any dtype, as a float.
  float number(int64_t i, int64_t j = 0, int64_t k = 0) const;
};

// Rows of channels, addressed by (page, slot, head). Channel d of a row lies
// (d / group) * group_stride + (d % group) * channel_stride bytes from its start.
struct PagedView {
  struct Place {
    int64_t page;
    int64_t slot;
  };

  View rows;
  int64_t pages = 0;
  int64_t slots = 0;
  int64_t heads = 0;  // 1 serves every head
  int channels = 0;
  int group = 0;  // equals `channels` unless the groups really lie apart
  int64_t group_stride = 0;
  int64_t channel_stride = 0;

  bool rows_are_dense() const { return group == channels && channel_stride == size_of(rows.dtype); }
};

// A scale or a zero point.
struct QuantParameter {
  View values;  // [head, channel], or [page, slot, head] if per token
  bool is_per_token = false;

  constexpr bool per_channel() const { return values && !is_per_token; }
  constexpr bool per_token() const { return is_per_token; }
};

// A cache whose elements stand for (code - zero) * scale.
struct Cache : PagedView {
  QuantParameter scale;
  QuantParameter zero;
};

}  // namespace attnkit::detail
