#pragma once

#include "cpu/kernels/attention/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// A hidden key has weight 0, but 0 x NaN is NaN. An item whose result is not finite is therefore run
// again with this fallback: the PV product sees zeros for each value that is not finite, and the value itself
// is added only to the rows that give it weight. The other rows get the bits they would get without it.
class NonFiniteFallback {
 public:
  // `encoding` is that of the values as the PV product loads them.
  NonFiniteFallback(Encoding encoding, const ChannelOrder& order) : encoding_(encoding), order_(order) {}

  // Returns the values with zeros in place of each row that is not finite. They are one head's, of a tile or
  // a subtile that is `width` lanes wide.
  TileRows set_aside(TileRows values, int width) {
    alignas(kCacheLine) static constexpr float kZeros[detail::kMaxHeadSize] = {};
    count_ = 0;
    channels_ = values.blocks * kBlock;
    const auto* zeros = reinterpret_cast<const std::byte*>(kZeros);
    for (const std::byte*& row : table_) row = zeros;
    for (int lane = 0; lane < std::min(width, values.lanes_read()); ++lane) {
      table_[lane] = values.rows[lane] + values.offset;
      if (all_finite(convert(table_[lane]), channels_)) continue;
      if (lane < values.count) held_[count_++] = {lane, table_[lane]};
      table_[lane] = zeros;
    }
    values.rows = table_;
    values.offset = 0;
    return values;
  }

  // Adds the values that were last set aside to the rows whose packed weights for them are not 0.
  template <class Gemm>
  void add_back(Matrix weights, int rows, Matrix outputs) {
    for (const Held* held = held_; held != held_ + count_; ++held) {
      float* value = convert(held->row);
      order_.apply(value, channels_);
      for (int r = 0; r < rows; ++r) {
        const float weight = Gemm::a_value(weights.row(r), held->lane);
        for (int c = 0; weight != 0 && c < channels_; c += kLanes) {
          store(outputs.row(r) + c, fma(splat(weight), load(value + c), load(outputs.row(r) + c)));
        }
      }
    }
  }

 private:
  struct Held {
    int lane;
    const std::byte* row;
  };

  float* convert(const std::byte* row) {
    with_codec(encoding_, [&](auto codec) {
      codec.decode(row, size_of(traits_of(encoding_).storage), channels_, buffer_.values);
    });
    return buffer_.values;
  }

  FloatRow buffer_;
  const std::byte* table_[kTileKeys];
  Held held_[kTileKeys];
  int count_ = 0;
  int channels_ = 0;
  Encoding encoding_;
  ChannelOrder order_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
