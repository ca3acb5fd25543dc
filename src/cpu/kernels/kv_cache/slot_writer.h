#pragma once

#include "cpu/kernels/formats/codec.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Puts rows in one slot of a cache, quantising them if it holds codes and they are floats.
class SlotWriter {
 public:
  SlotWriter(const Cache& cache, int64_t slot)
      : cache_(cache), page_(slot / cache.slots), offset_(slot % cache.slots) {}

  void write(int64_t head, const std::byte* row, DType dtype, int64_t stride) const;
  // Writes all the heads of one token of `rows`, whose axes are [token, head, channel].
  void write_heads(const View& rows, int64_t token, int64_t heads) const;

 private:
  // Each replaces a row of floats with its codes, which are not yet rounded.
  void quantize_per_token(int64_t head, float* row) const;
  void quantize_per_token_with_zero(int64_t head, float* row) const;
  void quantize_per_channel(int64_t head, float* row) const;

  const Cache& cache_;
  int64_t page_;
  int64_t offset_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
