#include "cpu/kernels/kv_cache/slot_writer.h"

#include "cpu/kernels/kv_cache/value_range.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// They all divide, as the definition does: a reciprocal would move some ties to the other side.
void SlotWriter::quantize_per_token(int64_t head, float* row) const {
  const int channels = cache_.channels;
  std::byte* place = cache_.scale.at(page_, offset_, head);
  // The codes are made with the scale as it reads back, in its own dtype.
  float scale[kLanes] = {largest_magnitude(row, channels) / traits_of(cache_.format.encoding).largest_code};
  store_row(scale, 1, place, cache_.scale.dtype, 0);
  load_row(place, cache_.scale.dtype, 0, 1, scale);
  for (int c = 0; c < channels; c += kLanes) store(row + c, scale[0] != 0 ? load(row + c) / scale[0] : Vec{});
}

void SlotWriter::quantize_per_token_with_zero(int64_t head, float* row) const {
  const int channels = cache_.channels;
  const CodeRange codes(cache_.format.encoding);
  store(row + channels, splat(row[0]));  // the padding must not widen the range
  ValueRange range;
  for (int c = 0; c < channels; c += kLanes) range.add(load(row + c));
  range = {-reduce_max(-range.low), reduce_max(range.high), splat(reduce_sum(range.spoiled))};
  const Vec scale = range.scale(codes);
  const Vec zero = codes.least - range.low / scale;
  store(cache_.scale.at(page_, offset_, head), scale[0]);
  store(cache_.zero.at(page_, offset_, head), zero[0]);
  for (int c = 0; c < channels; c += kLanes) store(row + c, load(row + c) / scale + zero);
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
  std::byte* target = cache_.rows.at(page_, offset_, head);
  if (dtype == cache_.rows.dtype) {
    const int elements = cache_.group_elements();
    for (int c = 0; c < cache_.channels;
         c += cache_.group, row += elements * stride, target += cache_.group_stride) {
      copy_elements(row, stride, target, cache_.channel_stride, size_of(dtype), elements);
    }
    return;
  }
  FloatRow floats;
  load_row(row, dtype, stride, cache_.channels, floats.values);
  switch (cache_.format.scales) {
    case Grouping::kNone: break;
    case Grouping::kPerChannel: quantize_per_channel(head, floats.values); break;
    case Grouping::kPerToken:
      cache_.zero ? quantize_per_token_with_zero(head, floats.values)
                  : quantize_per_token(head, floats.values);
      break;
    case Grouping::kPerPage: __builtin_trap();  // write_page does those
  }
  encode_row(cache_, floats.values, target);
}

void SlotWriter::write_heads(const View& rows, int64_t token, int64_t heads) const {
  const int64_t row_bytes = cache_.format.bytes(cache_.channels);
  if (rows.dtype == cache_.rows.dtype && cache_.rows_are_dense() && rows.strides[2] == size_of(rows.dtype) &&
      rows.strides[1] == row_bytes && cache_.rows.strides[2] == row_bytes) {
    return copy_bytes(rows.at(token), cache_.rows.at(page_, offset_), heads * row_bytes);
  }
  for (int64_t head = 0; head < heads; ++head) write(head, rows.at(token, head), rows.dtype, rows.strides[2]);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
