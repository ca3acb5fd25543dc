#pragma once

// The only loops that touch a cache's elements. They convert in registers, and are all that differs
// from one cache dtype to another.

#include "cpu/kernels/product.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The most rows that share one pass over a streamed tile.
inline constexpr int kStreamRows = 4;

// A tile's keys or values: row j is dense, starts at rows[j] + offset, and has `blocks` whole blocks.
// The table is filled to the tile's full width, whatever `count` is.
struct TileRows {
  const std::byte* const* rows;
  int64_t offset;
  int count;
  int blocks;
};

// Keys as the products take them, a whole number of words.
template <class Dot>
constexpr int key_words(int keys) {
  return static_cast<int>(round_up(ceil_div(keys, Dot::kDepth), kDepthStep));
}

struct CacheFormat {
  // Some formats convert cheapest to a block's even channels in one vector and its odd ones in the
  // next. The query, or the output, is then kept in that order.
  bool keys_even_odd;
  bool values_even_odd;

  // scores[row][key] = queries[row] . key
  void (*score)(Matrix queries, int rows, const TileRows& keys, Matrix scores, Prefetcher& prefetcher);
  // target[row] += sum of weights[row][key] * value
  void (*weigh)(Matrix weights, int rows, const TileRows& values, const Target& target, Prefetcher& prefetcher);
  // The same operands as right-hand sides for multiply_packed. A panel of values has `words` words.
  void (*pack_keys)(const TileRows& keys, float* packed);
  void (*pack_values)(const TileRows& values, int words, float* packed);
};

template <class Dot>
const CacheFormat& cache_format(DType dtype);

}  // namespace attnkit::cpu::ATTNKIT_ISA
