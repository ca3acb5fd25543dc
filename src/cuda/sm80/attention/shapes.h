#pragma once

// The shapes that attention's blocks come in, and how each lays out its shared memory.

#include "cuda/common/score_edits.h"
#include "cuda/sm80/attention/plan.h"
#include "cuda/sm80/gemm.h"

namespace attnkit::cuda {

// A warp with no others at its side has its rows to itself, and keeps their scores in registers. Warps side
// by side share their rows. For QK^T each takes a part of the keys or of the depth, and for the PV product a
// part of the channels.
struct BlockSizes {
  int row_warps = 1;
  int row_steps = 1;  // of 16 rows, for each warp
  int side_warps = 1;
  int depth_parts = 1;
  int keys = 64;   // of a tile
  int stages = 1;  // how many tiles of keys, and of values, shared memory holds
  int key_width = kAnyWidth;
  int channels = 0;  // of the values, or of a chunk of them
  int blocks = 1;    // how many a multiprocessor has to have registers for

  constexpr int rows() const { return row_warps * row_steps * kStep; }
  constexpr int threads() const { return row_warps * side_warps * kWarp; }
  constexpr bool is_fixed() const { return key_width != kAnyWidth; }
  // A fixed shape with fewer channels than its keys have is MLA's, whose values are a part of its keys.
  constexpr bool is_latent() const { return channels < key_width; }
};

// The fixed shapes. Up to 128 channels two blocks share a multiprocessor, so that one's GEMMs overlap the
// other's softmax and copies.
template <int Width>
struct Prefill {
  static constexpr BlockSizes kSizes{.row_warps = Width <= 128 ? 4 : 8,
                                     .row_steps = Width <= 128 ? 2 : 1,
                                     .stages = Width <= 64 ? 2 : 1,
                                     .key_width = Width,
                                     .channels = Width,
                                     .blocks = Width <= 128 ? 2 : 1};
};

// Decode is bound by memory, so it keeps 24 to 48 KiB of each block's copies in flight.
template <int Width>
struct Decode {
  static constexpr BlockSizes kSizes{
      .side_warps = 4, .stages = Width <= 128 ? 2 : 1, .key_width = Width, .channels = Width, .blocks = 3};
};

// MLA is bound by the reads of shared memory. With a quarter of the depth, a warp has 32 x 32 scores and uses
// each fragment four times. Both sizes add the same terms in the same order, so the batch may choose.
template <int Rows>
struct Latent {
  static constexpr BlockSizes kSizes{.row_warps = Rows > kStep ? 2 : 1,
                                     .row_steps = Rows > kStep ? 2 : 1,
                                     .side_warps = 4,
                                     .depth_parts = 4,
                                     .keys = 32,
                                     .key_width = 576,
                                     .channels = 512,
                                     .blocks = Rows > kStep ? 1 : 2};
};

// The general shapes: for many rows, for few, and for heads that leave no room for more.
struct Wide {
  static constexpr BlockSizes kSizes{.row_warps = 2, .side_warps = 4, .keys = 32, .channels = 512};
};

struct Narrow {
  static constexpr BlockSizes kSizes{.side_warps = 4, .channels = 256, .blocks = 2};
};

struct Least {
  static constexpr BlockSizes kSizes{.side_warps = 2, .keys = 16, .channels = 256, .blocks = 2};
};

// Keys count in 32 bits, and the end of the last tile may pass the largest int.
struct alignas(8) KeySpan {
  unsigned begin;
  unsigned end;
};

// What a block's loop over the tiles asks. It reads this anew in each turn, as it has no registers to spare.
struct alignas(16) Sweep {
  unsigned tiles;
  // The tiles that need nothing of the rule.
  unsigned first_plain;
  unsigned plain_count;
  bool edits_weights;
  bool is_fallback;

  ATTNKIT_DEVICE bool is_plain(unsigned tile) const { return tile - first_plain < plain_count; }
};

struct AttentionItem {
  Sweep sweep;
  int64_t next_index;  // of the item that the block takes after this one
  KvSequence kv;
  int64_t first_row;  // counts from the sequence's first row
  Range split_keys;
  Chunk chunk;
  int rows;
  int splits;
  int split;
  KeySpan keys;  // that any of the rows sees
};

struct alignas(16) AttentionRow {
  KeySpan keys;  // that it sees
  int token;
  int head;
};

// A block looks its keys up in the tables a *batch* of tiles at a time, and has room for two batches.
inline constexpr int kBatchTiles = 4;
inline constexpr int kLocatedTiles = 2 * kBatchTiles;

// Where the arrays that every call needs lie. In a fixed kernel they are constants.
template <class T>
struct AttentionMemory {
  Shared<AttentionItem> item;
  Shared<AttentionRow> rows;
  Shared<float> row_terms;  // passes a number for each row between warps
  Shared<float> divisors, lane_sums;
  Shared<LocatedRow> key_rows, value_rows;
  Shared<uint16_t> present_keys;  // a bit for each of `key_rows`
  Tile<float> dots;               // [depth part, row, key]
  Tile<T> weights, queries, keys, values;
  int stage_bytes = 0;
  // These take the memory of the arrays from `key_rows` on.
  Shared<SoftmaxState> row_states;
  Shared<RowResult> row_results;
  Tile<float> results;
  int bytes = 0;

  AttentionMemory() = default;
  constexpr AttentionMemory(BlockSizes sizes, int key_channels, int value_channels, bool values_in_keys) {
    const int shared_rows = sizes.side_warps > 1 ? sizes.rows() : 0;
    SharedLayout layout;
    item = layout.array<AttentionItem>(1);
    rows = layout.array<AttentionRow>(sizes.rows());
    row_terms = layout.array<float>(shared_rows);
    divisors = layout.array<float>(sizes.rows());
    lane_sums = layout.array<float>(sizes.threads() * (sizes.side_warps > 1 ? 1 : 2 * sizes.row_steps));
    key_rows = layout.array<LocatedRow>(kLocatedTiles * sizes.keys);
    value_rows = layout.array<LocatedRow>(values_in_keys ? 0 : kLocatedTiles * sizes.keys);
    present_keys = layout.array<uint16_t>(kLocatedTiles * sizes.keys / 16);
    dots = layout.tile<float>(sizes.depth_parts * shared_rows, sizes.keys, 2 * kQuad);
    weights = layout.tile<T>(shared_rows, sizes.keys);
    queries = layout.tile<T>(sizes.rows(), key_channels);
    keys = layout.tile<T>(sizes.keys, key_channels);
    values = layout.tile<T>(sizes.keys, values_in_keys ? key_channels : value_channels);
    stage_bytes = layout.bytes() - keys.offset;
    layout.array<std::byte>((sizes.stages - 1) * stage_bytes);
    layout.reuse_from(key_rows.offset);
    row_states = layout.array<SoftmaxState>(sizes.rows());
    row_results = layout.array<RowResult>(sizes.rows());
    results = layout.tile<float>(sizes.rows(), value_channels);
    bytes = layout.bytes();
  }
};

template <class T>
struct AttentionArguments {
  AttentionPlan plan;
  BlockSizes sizes;
  int list;
  int chunks;
  RowLayout query_layout, key_layout, value_layout;
  bool values_in_keys;
  // Dense attention divides by the sum of its weights as they were rounded to 16 bits. An offset in the
  // values then reaches the output exactly, and cancels in the gradients.
  bool divides_by_rounded_sum;
  ScoreUnit unit;
  // Whether the scale for each channel is applied to the keys in their tile, and to the values in the result.
  bool scales_keys, scales_result;

  AttentionMemory<T> memory;
  // These follow `memory`, and are there only if the call needs them.
  Shared<RowRule> row_rules;
  Shared<float> levels;                        // for each row of an int8 query
  Shared<RowScales> key_scales, value_scales;  // as are the slot biases, for each of `key_rows`
  Shared<float> slot_biases;
  ChannelScales key_channels, value_channels;

  // Lays out the shared memory, and returns its bytes.
  int lay_out() {
    const detail::AttentionProblem& p = plan.p;
    const int key_width = sizes.is_fixed() ? sizes.key_width : p.keys.channels;
    const int chunk = sizes.is_fixed() ? sizes.channels : smaller(p.values.channels, sizes.channels);
    const int located = kLocatedTiles * sizes.keys;
    const bool expands_values = value_layout.is_narrow && !values_in_keys;
    chunks = static_cast<int>(ceil_div(p.values.channels, sizes.channels));
    // An int8 query's product stays one of whole numbers, and its keys have one scale for all channels.
    scales_keys = !p.int8_query;
    static_assert(detail::kScalesArePerChannelTokenOrPage);
    scales_result = p.values.format.scale_per_channel() && !(values_in_keys && scales_keys);
    memory = {sizes, key_width, chunk, values_in_keys};
    SharedLayout layout(memory.bytes);
    row_rules = layout.array<RowRule>(unit.is_dot ? 0 : sizes.rows());
    levels = layout.array<float>(p.int8_query ? sizes.rows() : 0);
    key_scales = layout.array<RowScales>(key_layout.is_narrow ? located : 0);
    value_scales = layout.array<RowScales>(expands_values ? located : 0);
    slot_biases = layout.array<float>(p.rule.slot_bias ? located : 0);
    key_channels = ChannelScales(layout, key_layout.is_narrow ? key_width : 0);
    value_channels = ChannelScales(layout, expands_values ? chunk : 0);
    return layout.bytes();
  }
};

// What the parts of a block all know.
template <class T, class Shape>
class BlockPart {
 protected:
  static constexpr bool kIsFixed = Shape::kSizes.is_fixed();
  static constexpr bool kIsLatent = Shape::kSizes.is_latent();
  static constexpr int kRows = Shape::kSizes.rows();
  static constexpr int kKeys = Shape::kSizes.keys;
  static constexpr int kThreads = Shape::kSizes.threads();
  static constexpr int kSides = Shape::kSizes.side_warps;
  static constexpr int kRowSteps = Shape::kSizes.row_steps;
  static constexpr int kDepthParts = Shape::kSizes.depth_parts;
  static constexpr int kStages = Shape::kSizes.stages;
  static constexpr int kKeyWidth = Shape::kSizes.key_width;
  static constexpr int kChannels = Shape::kSizes.channels;

  ATTNKIT_DEVICE explicit BlockPart(const AttentionArguments<T>& arguments)
      : a(arguments), p(arguments.plan.p) {}

  ATTNKIT_DEVICE AttentionMemory<T> memory() const {
    if constexpr (kIsFixed) {
      constexpr AttentionMemory<T> kFixed(Shape::kSizes, kKeyWidth, kChannels, kIsLatent);
      return kFixed;
    } else {
      return a.memory;
    }
  }

  ATTNKIT_DEVICE AttentionItem& item() const { return memory().item[0]; }
  ATTNKIT_DEVICE Chunk chunk() const { return kIsFixed ? Chunk{0, p.values.channels} : item().chunk; }
  static ATTNKIT_DEVICE int side() { return warp_index() % kSides; }
  static ATTNKIT_DEVICE int warp_row() { return warp_index() / kSides * kRowSteps * kStep; }

  const AttentionArguments<T>& a;
  const detail::AttentionProblem& p;
};

// A shape's kernel. Each family of shapes has a file that instantiates it, so that they compile side by side.
template <class T, class Shape>
void (*attention_kernel())(AttentionArguments<T>);

}  // namespace attnkit::cuda
