#pragma once

#include "cpu/kernels/base.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Some rows of a tensor, as they lie in memory.
struct TileView {
  std::byte* data;
  int64_t row_stride;
  int64_t channel_stride;
  DType dtype;
  int rows;
  int channels;

  std::byte* row(int64_t index) const { return data + index * row_stride; }
};

// Some rows of one slice of a tensor whose axes are [slice, row, channel].
inline TileView tile_of(const View& tensor, int64_t slice, Range rows, int channels) {
  return {tensor.at(slice, rows.begin),  tensor.strides[1], tensor.strides[2], tensor.dtype,
          static_cast<int>(rows.size()), channels};
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
