#pragma once

// Moves tiles of tensors to and from matrices of floats, as they are or transposed.

#include "cpu/kernels/gemm/micro_kernel.h"
#include "cpu/kernels/gemm/tile_view.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Pads each row with zeros to whole blocks.
void load_tile(const TileView& tile, Matrix target);
void store_tile(Matrix source, const TileView& tile);

// Rows of a tensor that may lie anywhere. Row r starts at starts[r] + offset.
struct ScatteredRows {
  std::byte* const* starts;
  int64_t offset;
  int64_t channel_stride;
  DType dtype;
  int rows;  // a multiple of kLanes; a row may be listed more than once
  int channels;
};

// In these two, row r of the tensor is column r of the matrix, which has room for at least kLanes rows.
void load_columns(const ScatteredRows& source, Matrix target);
void store_columns(Matrix source, const ScatteredRows& target);

// Multiplies each row of `a` by the same row of `b`. `dots` has room for whole vectors.
void dot_rows(const TileView& a, const TileView& b, float* dots);

// An upper bound, above 0, on the norm of each of the tile's rows. It is NaN if one of them holds a NaN.
float norm_bound(const TileView& tile);

}  // namespace attnkit::cpu::ATTNKIT_ISA
