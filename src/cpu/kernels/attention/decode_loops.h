#pragma once

// The only loops that touch a cache's elements. They convert in registers, and are all that differs
// from one cache dtype to another.

#include "cpu/kernels/gemm/register_tile.h"
#include "cpu/schedule/attention.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using detail::kTileKeys;

// Rows that go through a packed tile together. Their scores take 12 KiB, beside a panel's 16 in level 1.
inline constexpr int kBlockRows = 8 * kTileRows;
// The most rows that share one pass over streamed keys.
inline constexpr int kStreamRows = 4;
// Streamed rows take a tile in pieces, each through all the heads before the next. That follows the order
// of memory, where one head's 64 rows, a power of two apart, would fight over a few sets of level 1.
inline constexpr int kPieceKeys = 16;

// Keys or values of a tile or a piece. Row j of the first head is dense, starts at rows[j] + offset, and
// has `blocks` whole blocks.
struct TileRows {
  const std::byte* const* rows;
  int64_t offset;
  int64_t head_stride;
  int heads;
  int count;
  int blocks;

  // Lanes past `count` are read too, up to this many or the piece's end.
  int lanes_read() const { return static_cast<int>(round_up(count, std::max(+kBlock, +kPieceKeys))); }
};

// Keys as the products take them, a whole number of words.
template <class Dot>
constexpr int key_words(int keys) {
  return static_cast<int>(round_up(ceil_div(keys, Dot::kDepth), kDepthStep));
}

// Some formats convert cheapest to a block's channels in another order, such as the even ones in one vector
// and the odd ones in the next. The query, or the output, is then kept in that order.
struct ChannelOrder {
  void (*apply)(float* row, int channels);
  void (*undo)(float* row, int channels);
};

struct CacheFormat {
  ChannelOrder key_order;
  ChannelOrder value_order;

  // These two take a piece. Each head has `rows` rows, and rows of scores or weights lie kTileKeys apart.
  // scores[row][key] = queries[row] . key
  void (*score)(Matrix queries, int rows, const TileRows& keys, float* scores, Prefetcher& prefetcher);
  // outputs[row] += gains[row] * sum of weights[row][key] * value
  void (*weigh)(float* weights, const float* gains, int rows, const TileRows& values, Matrix outputs,
                Prefetcher& prefetcher);
  // One head's tile as right-hand sides for multiply_packed. A panel of values has `words` words.
  void (*pack_keys)(const TileRows& keys, float* packed);
  void (*pack_values)(const TileRows& values, int words, float* packed);
  // Rows as a dense left-hand side for packed keys.
  void (*pack_queries)(const TileRows& queries, float* packed);
};

template <class Dot>
const CacheFormat& cache_format(DType dtype);

}  // namespace attnkit::cpu::ATTNKIT_ISA
