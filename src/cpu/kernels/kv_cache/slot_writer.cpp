#include "cpu/kernels/kv_cache/slot_writer.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Both divide, as the definition does: a reciprocal would move some ties to the other side.
void SlotWriter::quantize_per_token(int64_t head, float* row) const {
  const int channels = cache_.channels;
  std::byte* place = cache_.scale.at(page_, offset_, head);
  // The codes are made with the scale as it reads back, in its own dtype.
  float scale[kLanes] = {largest_magnitude(row, channels) / traits_of(cache_.format.encoding).largest_code};
  store_row(scale, 1, place, cache_.scale.dtype, 0);
  load_row(place, cache_.scale.dtype, 0, 1, scale);
  for (int c = 0; c < channels; c += kLanes) store(row + c, scale[0] != 0 ? load(row + c) / scale[0] : Vec{});
}

void SlotWriter::quantize_per_channel(int64_t head, float* row) const {
  const int channels = cache_.channels;
  FloatRow buffer;
  const float* scale = channel_values(cache_.scale, head, channels, buffer);
  for (int c = 0; c < channels; c += kLanes) store(row + c, load(row + c) / load(scale + c));
  if (!cache_.zero) return;
  const float* zero = channel_values(cache_.zero, head, channels, buffer);
  for (int c = 0; c < channels; c += kLanes) store(row + c, load(row + c) + load(zero + c));
}

void SlotWriter::write(int64_t head, const std::byte* row, DType dtype, int64_t stride) const {
  static_assert(detail::kElementsHoldOneValue);
  std::byte* target = cache_.rows.at(page_, offset_, head);
  if (dtype == cache_.rows.dtype) {
    for (int c = 0; c < cache_.channels; c += cache_.group, target += cache_.group_stride) {
      copy_elements(row + c * stride, stride, target, cache_.channel_stride, size_of(dtype), cache_.group);
    }
    return;
  }
  FloatRow floats;
  load_row(row, dtype, stride, cache_.channels, floats.values);
  switch (cache_.format.scales) {
    case Grouping::kNone: break;
    case Grouping::kPerChannel: quantize_per_channel(head, floats.values); break;
    case Grouping::kPerToken: quantize_per_token(head, floats.values); break;
  }
  encode_row(cache_, floats.values, target);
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
