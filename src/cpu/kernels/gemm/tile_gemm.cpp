#include "cpu/kernels/gemm/tile_gemm.h"

#include "cpu/kernels/formats/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

template <class Body>
decltype(auto) with_dot([[maybe_unused]] DType dtype, Body body) {
#ifdef ATTNKIT_BF16_DOT
  if (dtype == DType::kBFloat16) return body(Bf16Dot{});
#endif
  return body(FloatDot{});
}

// Weights as words that run along a row.
template <class Dot>
Matrix along_rows(Matrix weights, int rows, int keys, float* buffer) {
  if constexpr (Dot::kDepth == 1) return weights;
  const Matrix words{buffer, kTileKeys / Dot::kDepth};
  for (int r = 0; r < rows; ++r) {
    for (int k = 0; k < keys; k += kBlock) {
      Dot::store_block(words.row(r) + k / Dot::kDepth, load(weights.row(r) + k),
                       load(weights.row(r) + k + kLanes));
    }
  }
  return words;
}

// Weights as words that run down a column, with zeros below the last row.
template <class Dot>
Matrix down_columns(Matrix weights, int rows, int keys, [[maybe_unused]] float* buffer) {
  const int depth = key_words<Dot>(rows);
  clear(weights.at(rows, 0), depth * Dot::kDepth - rows, keys);
  if constexpr (Dot::kDepth == 1) {
    return weights;
  } else {
    const Matrix words{buffer, kTileKeys};
    for (int word = 0; word < depth; ++word) {
      for (int k = 0; k < keys; k += kLanes) {
        store(words.row(word) + k,
              pair_bf16(load(weights.row(2 * word) + k), load(weights.row(2 * word + 1) + k)));
      }
    }
    return words;
  }
}

}  // namespace

void clear(Matrix matrix, int rows, int columns) {
  for (int r = 0; r < rows; ++r) __builtin_memset(matrix.row(r), 0, padded(columns) * sizeof(float));
}

SliceProducts::SliceProducts(DType dtype, int most_channels, Arena& arena)
    : dtype_(dtype),
      format_(*with_dot(dtype, [&]<class Dot>(Dot) { return &cache_format<Dot>(dtype); })),
      staging_(arena.take<std::byte>(kTileKeys * padded(most_channels) * size_of(dtype))),
      // Rows of queries, or of weights in pairs.
      left_(arena.take<float>(kTileKeys * std::max(padded(most_channels), kTileKeys / 2))),
      panels_(arena.take<float>(panel_floats(most_channels))),
      list_(arena.take<Bundle>(kMaxBundles), kMaxBundles) {}

TileRows SliceProducts::locate(const Slice& slice) {
  const int size = size_of(dtype_);
  const std::byte* first = slice.data;
  int64_t stride = slice.row_stride;
  if (slice.channel_stride != size || slice.channels % kBlock != 0) {
    first = staging_;
    stride = int64_t{padded(slice.channels)} * size;
    __builtin_memset(staging_, 0, slice.rows * stride);
    for (int r = 0; r < slice.rows; ++r) {
      copy_elements(slice.row(r), slice.channel_stride, staging_ + r * stride, size, size, slice.channels);
    }
  }
  for (int r = 0; r < kTileKeys; ++r) table_[r] = first + (r < slice.rows ? r : 0) * stride;
  return {table_, 0, 0, 1, slice.rows, padded(slice.channels) / kBlock};
}

Panels SliceProducts::pack_transposed(const Slice& keys, float* memory) {
  if (memory == nullptr) memory = panels_;
  format_.pack_keys(locate(keys), memory);
  return {memory, keys.rows, keys.channels};
}

Panels SliceProducts::pack(const Slice& values, float* memory) {
  if (memory == nullptr) memory = panels_;
  with_dot(dtype_,
           [&]<class Dot>(Dot) { format_.pack_values(locate(values), key_words<Dot>(values.rows), memory); });
  return {memory, values.rows, values.channels};
}

void SliceProducts::score(const Slice& rows, const Panels& keys, const Target& scores) {
  with_dot(dtype_, [&]<class Dot>(Dot) {
    const int words = padded(keys.channels) / Dot::kDepth;
    format_.pack_queries(locate(rows), left_);
    multiply_packed<Dot>({left_, words}, rows.rows, keys.words, words, words, padded(keys.rows) / kLanes,
                         scores, prefetcher_);
  });
}

void SliceProducts::weigh(Matrix weights, int rows, const Panels& values, const Target& sums) {
  if (values.rows == 0 && !sums.accumulate) clear(sums.matrix, rows, values.channels);
  with_dot(dtype_, [&]<class Dot>(Dot) {
    const int words = key_words<Dot>(values.rows);
    multiply_packed<Dot>(along_rows<Dot>(weights, rows, values.rows, left_), rows, values.words, words, words,
                         padded(values.channels) / kLanes, sums, prefetcher_);
  });
}

void SliceProducts::weigh_transposed(Matrix weights, int keys, const Slice& rows, const Target& sums) {
  if (rows.rows == 0 && !sums.accumulate) clear(sums.matrix, keys, rows.channels);
  const Panels right = pack(rows);
  with_dot(dtype_, [&]<class Dot>(Dot) {
    const int words = key_words<Dot>(rows.rows);
    multiply_packed<Dot, Left::kTransposed>(down_columns<Dot>(weights, rows.rows, keys, left_), keys,
                                            right.words, words, words, padded(rows.channels) / kLanes, sums,
                                            prefetcher_);
  });
}

void SliceProducts::write(Matrix sums, const Slice& target) const {
  for (int r = 0; r < target.rows; ++r) {
    format_.value_order.undo(sums.row(r), target.channels);
    store_row(sums.row(r), target.channels, target.row(r), target.dtype, target.channel_stride);
  }
}

void SliceProducts::list(const std::byte* start, int64_t stride, int rows, int64_t bytes) {
  if (stride >= 0 && stride <= bytes) {
    bytes += (rows - 1) * stride;
    rows = std::min(+rows, 1);
  }
  list_.add(start, bytes, rows, stride);
}

void SliceProducts::will_read(const Slice& slice) {
  const int size = size_of(slice.dtype);
  if (slice.channel_stride == size) list(slice.data, slice.row_stride, slice.rows, slice.channels * size);
}

void SliceProducts::will_read(Matrix matrix, int rows, int columns) {
  list(reinterpret_cast<const std::byte*>(matrix.data), matrix.stride * 4, rows, padded(columns) * 4);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
