#include "cpu/kernels/kv_cache/slot_writer.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// It divides, as the definition does: a reciprocal would move some ties to the other side.
void SlotWriter::quantize(int64_t head, float* row) const {
  const int channels = cache_.channels;
  const View& scales = cache_.scale.values;
  if (cache_.scale.per_token()) {
    // The codes are made with the scale as it reads back, in its own dtype.
    float scale[kLanes] = {largest_magnitude(row, channels) / 127};
    store_row(scale, 1, scales.at(page_, offset_, head), scales.dtype, 0);
    load_row(scales.at(page_, offset_, head), scales.dtype, 0, 1, scale);
    for (int c = 0; c < channels; c += kLanes)
      store(row + c, scale[0] != 0 ? load(row + c) / scale[0] : Vec{});
    return;
  }
  FloatRow buffer;
  const float* scale = channel_values(scales, head, channels, buffer);
  for (int c = 0; c < channels; c += kLanes) store(row + c, load(row + c) / load(scale + c));
  if (!cache_.zero.values) return;
  const float* zero = channel_values(cache_.zero.values, head, channels, buffer);
  for (int c = 0; c < channels; c += kLanes) store(row + c, load(row + c) + load(zero + c));
}

void SlotWriter::write(int64_t head, const std::byte* row, DType dtype, int64_t stride) const {
  const DType cache_dtype = cache_.rows.dtype;
  FloatRow floats;
  if (dtype != cache_dtype) {
    load_row(row, dtype, stride, cache_.channels, floats.values);
    if (cache_.scale.values) quantize(head, floats.values);
  }
  std::byte* group = cache_.rows.at(page_, offset_, head);
  for (int c = 0; c < cache_.channels; c += cache_.group, group += cache_.group_stride) {
    if (dtype == cache_dtype) {
      copy_elements(row + c * stride, stride, group, cache_.channel_stride, size_of(dtype), cache_.group);
    } else {
      store_row(floats.values + c, cache_.group, group, cache_dtype, cache_.channel_stride);
    }
  }
}

void SlotWriter::write_heads(const View& rows, int64_t token, int64_t heads) const {
  const int64_t row_bytes = int64_t{cache_.channels} * size_of(rows.dtype);
  if (rows.dtype == cache_.rows.dtype && cache_.rows_are_dense() && rows.strides[2] == size_of(rows.dtype) &&
      rows.strides[1] == row_bytes && cache_.rows.strides[2] == row_bytes) {
    return copy_bytes(rows.at(token), cache_.rows.at(page_, offset_), heads * row_bytes);
  }
  for (int64_t head = 0; head < heads; ++head) write(head, rows.at(token, head), rows.dtype, rows.strides[2]);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
