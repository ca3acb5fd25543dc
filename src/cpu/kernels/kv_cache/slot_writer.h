#pragma once

#include "cpu/kernels/formats/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Puts rows in one slot of a cache, quantising them if it is int8 and they are not.
class SlotWriter {
 public:
  SlotWriter(const Cache& cache, int64_t slot)
      : cache_(cache), page_(slot / cache.slots), offset_(slot % cache.slots) {}

  void write(int64_t head, const std::byte* row, DType dtype, int64_t stride) const;
  // All the heads of a token in [token, head, channel].
  void write_heads(const View& rows, int64_t token, int64_t heads) const;

 private:
  void quantize(int64_t head, float* row) const;

  const Cache& cache_;
  int64_t page_;
  int64_t offset_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
