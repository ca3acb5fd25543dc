#pragma once

// The decode path's two GEMMs. They have so few rows that packing would not pay, so they convert the cache in
// registers.

#include "cpu/kernels/gemm/registry.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The most rows that share one pass over the keys.
inline constexpr int kDecodeTileRows = 4;

// The loops for one vector instruction and one encoding. Both take a subtile of several heads. Each head has
// `rows` rows, and rows of scores or weights lie kTileKeys words apart.
struct DecodeLoops {
  // scores[row][key] = queries[row] . key
  void (*qk)(Matrix queries, int rows, const TileRows& keys, float* scores, float* scratch,
             Prefetcher& prefetcher);
  // outputs[row] += gains[row] * the sum of weights[row][key] * value
  void (*pv)(float* weights, const float* gains, int rows, const TileRows& values, Matrix outputs,
             float* scratch, Prefetcher& prefetcher);
  // The orders of the channels of the queries and of the outputs.
  ChannelOrder key_order;
  ChannelOrder value_order;
  int subtile_keys = kSubtileKeys;  // the most keys that a call takes
};

const DecodeLoops& decode_loops_for(Operands operands, Encoding encoding);

// The loops for 4-bit codes, on 16-bit fixed-point queries and weights. Only they use `scratch`. They read a
// key's channels, and the values, in steps of kNibbleDepthStep.
extern const DecodeLoops kNibbleLoops;
extern const int64_t kNibbleScratchFloats;
inline constexpr int kNibbleDepthStep = 32;

}  // namespace attnkit::cpu::ATTNKIT_ISA
