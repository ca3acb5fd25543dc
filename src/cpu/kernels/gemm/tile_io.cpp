#include "cpu/kernels/gemm/tile_io.h"

#include "cpu/kernels/formats/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Calls body(first row, first channel, channels) for each square of kLanes rows and channels. The last square
// of a row overlaps the one before it, so only a row that is shorter than a vector has fewer channels.
template <class Body>
[[gnu::always_inline]] inline void for_squares(const ScatteredRows& tile, Body body) {
  const int count = std::min(+kLanes, +tile.channels);
  for (int row = 0; row < tile.rows; row += kLanes) {
    for (int c = 0; c < tile.channels; c += kLanes) body(row, std::min(+c, tile.channels - count), count);
  }
}

// A dense copy of a square whose rows are short or strided.
template <DType Type>
struct DenseSquare {
  DenseSquare() {
    for (int r = 0; r < kLanes; ++r) starts[r] = elements[r];
  }

  std::byte elements[kLanes][kLanes * size_of(Type)] = {};
  std::byte* starts[kLanes];
};

template <DType Type>
[[gnu::flatten, gnu::noinline]] void load_square(std::byte* const* starts, int64_t offset, Matrix target) {
  Vec square[kLanes];
  unroll<kLanes>([&](auto r) { square[r] = load_as_float<Type>(starts[r] + offset); });
  transpose(square);
  unroll<kLanes>([&](auto c) { store(target.row(c), square[c]); });
}

template <DType Type>
[[gnu::flatten, gnu::noinline]] void store_square(Matrix source, std::byte* const* starts, int64_t offset) {
  Vec square[kLanes];
  unroll<kLanes>([&](auto c) { square[c] = load(source.row(c)); });
  transpose(square);
  unroll<kLanes / 2>([&](auto pair) {
    store_from_float<Type>({square[2 * pair], square[2 * pair + 1]}, starts[2 * pair] + offset,
                           starts[2 * pair + 1] + offset);
  });
}

}  // namespace

void load_tile(const TileView& tile, Matrix target) {
  with_float_type(tile.dtype, [tile, target](auto type) {
    const bool has_spare_vector = padded(tile.channels) - tile.channels >= kLanes;
    for (int r = 0; r < tile.rows; ++r) {
      if (has_spare_vector) store(target.row(r) + padded(tile.channels) - kLanes, Vec{});
      load_row<type>(tile.row(r), tile.channel_stride, tile.channels, target.row(r));
    }
  });
}

void store_tile(Matrix source, const TileView& tile) {
  with_float_type(tile.dtype, [source, tile](auto type) {
    for (int r = 0; r < tile.rows; ++r)
      store_row<type>(source.row(r), tile.channels, tile.row(r), tile.channel_stride);
  });
}

void load_columns(const ScatteredRows& source, Matrix target) {
  with_mask_type(source.dtype, [&]<DType Type>(Constant<Type>) {
    constexpr int kSize = size_of(Type);
    const int64_t stride = source.channel_stride;
    for_squares(source, [&](int row, int channel, int count) {
      const int64_t offset = source.offset + channel * stride;
      const Matrix corner = target.at(channel, row);
      if (stride == kSize && count == kLanes) return load_square<Type>(source.starts + row, offset, corner);
      DenseSquare<Type> dense;
      for (int r = 0; r < kLanes; ++r) {
        copy_elements(source.starts[row + r] + offset, stride, dense.elements[r], kSize, kSize, count);
      }
      load_square<Type>(dense.starts, 0, corner);
    });
  });
}

void store_columns(Matrix source, const ScatteredRows& target) {
  with_float_type(target.dtype, [&]<DType Type>(Constant<Type>) {
    constexpr int kSize = size_of(Type);
    const int64_t stride = target.channel_stride;
    for_squares(target, [&](int row, int channel, int count) {
      const int64_t offset = target.offset + channel * stride;
      const Matrix corner = source.at(channel, row);
      if (stride == kSize && count == kLanes) return store_square<Type>(corner, target.starts + row, offset);
      DenseSquare<Type> dense;
      store_square<Type>(corner, dense.starts, 0);
      for (int r = 0; r < kLanes; ++r) {
        copy_elements(dense.elements[r], kSize, target.starts[row + r] + offset, stride, kSize, count);
      }
    });
  });
}

void dot_rows(const TileView& a, const TileView& b, float* dots) {
  const auto floats_of = [](const TileView& tile, int r, FloatRow& buffer) -> const float* {
    if (tile.dtype == DType::kFloat32 && tile.channel_stride == 4 && tile.channels % kLanes == 0)
      return reinterpret_cast<const float*>(tile.row(r));
    load_row(tile.row(r), tile.dtype, tile.channel_stride, tile.channels, buffer.values);
    return buffer.values;
  };
  constexpr int kRowsAhead = 8;
  FloatRow buffers[2];
  for (int first = 0; first < a.rows; first += kLanes) {
    Vec sums[kLanes] = {};
    for (int r = first; r < std::min(first + kLanes, +a.rows); ++r) {
      // Nothing has read these rows yet, and they may lie too far apart for the hardware to follow.
      for (const TileView* tile : {&a, &b})
        prefetch_bytes(tile->row(r + kRowsAhead), tile->channels * size_of(tile->dtype));
      const float* x = floats_of(a, r, buffers[0]);
      const float* y = floats_of(b, r, buffers[1]);
      Vec sum{};
      for (int c = 0; c < a.channels; c += kLanes) sum = fma(load(x + c), load(y + c), sum);
      sums[r - first] = sum;
    }
    store(dots + first, fold_sums<kLanes>(sums));
  }
}

// Each lane keeps its largest sum of squares over the rows, which saves adding up each row's lanes. The small
// term allows for squares that are flushed to zero.
float norm_bound(const TileView& tile) {
  FloatRow row;
  Vec top{};
  with_float_type(tile.dtype, [&](auto type) {
    for (int r = 0; r < tile.rows; ++r) {
      load_row<type>(tile.row(r), tile.channel_stride, tile.channels, row.values);
      Vec squares{};
      for (int c = 0; c < tile.channels; c += kLanes)
        squares = fma(load(row.values + c), load(row.values + c), squares);
      top = max_magnitude(top, abs(squares));
    }
  });
  return __builtin_sqrtf(reduce_sum(top) + 0x1p-100F);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
