#pragma once

#include <algorithm>

#include "cpu/kernels/base.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The decode path takes a tile in *subtiles* of this many keys, each through all the heads before the next.
// That follows the order of memory, where one head's 64 rows, a power of two apart, would fight over a few
// sets of level 1.
inline constexpr int kSubtileKeys = 16;

// The keys or values of a tile or a subtile, still in their encoding. Row j of the first head is dense,
// starts at rows[j] + offset, and has `blocks` whole blocks of channels.
struct TileRows {
  const std::byte* const* rows;
  int64_t offset;
  int64_t head_stride;
  int heads;
  int count;
  int blocks;

  // The loops read the rows past `count` too, up to this many or the subtile's end.
  int lanes_read() const { return static_cast<int>(round_up(count, std::max(+kBlock, +kSubtileKeys))); }
};

// Some encodings convert cheapest with a block's channels in another order, such as the even ones in one
// vector and the odd ones in the next. The query, or the output, is then kept in that order.
struct ChannelOrder {
  void (*apply)(float* row, int channels);
  void (*undo)(float* row, int channels);
  bool is_natural;  // whether both leave a row as it is
};

template <VecPair (*Shuffle)(Vec, Vec)>
void shuffle_blocks(float* row, int channels) {
  for (int c = 0; c < channels; c += kBlock) store(row + c, Shuffle(load(row + c), load(row + c + kLanes)));
}

// The order in which a block's channels go to its two vectors in turn, `Run` at a time.
template <int Run>
inline constexpr ChannelOrder kDealtOrder{shuffle_blocks<deal<Run>>, shuffle_blocks<undeal<Run>>,
                                          Run == kLanes};

}  // namespace attnkit::cpu::ATTNKIT_ISA
