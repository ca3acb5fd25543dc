#pragma once

#include "cpu/kernels/dense/seen_keys.h"
#include "cpu/schedule/training/attention_grad.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The gradients of one head's scores, which strips of keys leave for the items that add up the queries'
// gradients. They lie as [tile of keys][member][token][key].
class KeptGradients {
 public:
  // How a block would have multiplied a row's gradients by a tile of keys. Doing just the same keeps the keys
  // that it leaves out, which may be NaN, out of the sum.
  struct Extent {
    uint8_t keys;         // 0 if the row skips the tile
    uint8_t packed_keys;  // of the B that it takes those from

    bool operator==(const Extent&) const = default;
  };

  KeptGradients(const AttentionGradSchedule& schedule, Arena& shared)
      : gradients_(shared.take<float>(schedule.kept_rows * kTileKeys)),
        extents_(shared.take<Extent>(schedule.kept_rows)) {}

  void choose_head(const StripItem& item, int64_t group) {
    first_row_ = item.first_kept_row;
    tokens_ = item.sequence->queries.size;
    group_ = group;
  }

  Matrix gradients(const Queries& queries, int64_t first_key) const {
    return {gradients_ + row_of(queries, first_key) * kTileKeys + first_key % kTileKeys, kTileKeys};
  }
  const Extent* extents(const Queries& queries, int64_t first_key) const {
    return extents_ + row_of(queries, first_key);
  }
  // Of the two halves of a tile, only the first notes it.
  void note(const Queries& queries, int64_t first_key, Extent extent) const {
    Extent* extents = extents_ + row_of(queries, first_key);
    for (int64_t r = 0; first_key % kTileKeys == 0 && r < queries.tokens.size(); ++r) extents[r] = extent;
  }

 private:
  int64_t row_of(const Queries& queries, int64_t key) const {
    return first_row_ + (key / kTileKeys * group_ + queries.member) * tokens_ + queries.tokens.begin;
  }

  float* gradients_;
  Extent* extents_;
  int64_t first_row_ = 0;
  int64_t tokens_ = 0;
  int64_t group_ = 0;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
