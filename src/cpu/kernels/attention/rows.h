#pragma once

// The two ends of an attention item: its queries on their way in, and its results on their way out.

#include "cpu/kernels/attention/online_softmax.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// An item's rows, head after head.
struct ItemRows {
  Row* rows;
  Matrix queries;  // packed as the A of QK^T
  Matrix outputs;
};

// How a micro-kernel takes its queries.
struct QueryPacking {
  ChannelOrder order;
  bool is_integer;
  Vec (*rounded)(Vec values);
  void (*pack_row)(const float* query, int channels, float* packed);
  bool finds_norms;  // of the rows, as they are just before they are packed

  template <class Gemm>
  static QueryPacking of(const ChannelOrder& order, bool finds_norms = false) {
    const auto pack_row = [](const float* query, int channels, float* packed) {
      for (int c = 0; c < channels; c += kBlock)
        Gemm::pack_a_block(packed, c, load(query + c), load(query + c + kLanes));
      for (int c = padded(channels); c % Gemm::kTile.depth != 0; c += kBlock)
        Gemm::pack_a_block(packed, c, Vec{}, Vec{});
    };
    return {order, Gemm::kIsInteger, Gemm::rounded, pack_row, finds_norms};
  }
};

// Fills in the item's rows and its packed queries.
void load_queries(const AttentionProblem& problem, const AttentionItem& item, const QueryPacking& packing,
                  const ItemRows& rows);

// Writes the results, or if the KV sequence has several splits, this split's `states`. An item that takes its
// splits in turn has one of those for each of its rows.
void finish_rows(const AttentionProblem& problem, const AttentionItem& item, const ChannelOrder& order,
                 const ItemRows& rows, float* states);

// Merges the splits in order and writes the results.
void merge_splits(const AttentionProblem& problem, const AttentionItem& item, float* states);

}  // namespace attnkit::cpu::ATTNKIT_ISA
