#pragma once

// A codec is all that the CUDA kernels know of an encoding. Codes stay codes: scales and zero points are
// applied elsewhere.

#include "cuda/common/numbers.h"

namespace attnkit::cuda {

using detail::Encoding;
using detail::Grouping;

// Each encoding specialises it, with the members that ElementCodec has.
template <Encoding>
struct Codec;

// For an encoding that stores each value as one element of type T.
template <class T, DType Type>
struct ElementCodec {
  static constexpr int kBits = 8 * sizeof(T);

  // `place` is the value's among those of its element.
  static ATTNKIT_DEVICE float decode_one(const std::byte* at, int /*place*/) { return load_number(at, Type); }
  // The values have to be dense and aligned.
  template <int Count>
  static ATTNKIT_DEVICE Floats<Count> decode(const void* values) {
    return Floats<Count>::template load<T>(values);
  }
  // Stores the first `count` of the values, in elements that lie `stride` bytes apart.
  static ATTNKIT_DEVICE void encode(const Floats<kRun>& values, int count, std::byte* target,
                                    int64_t stride) {
    Run{target, Type, stride, count}.store(values);
  }
};

template <>
struct Codec<Encoding::kFloat32> : ElementCodec<float, DType::kFloat32> {};
template <>
struct Codec<Encoding::kFloat16> : ElementCodec<Half, DType::kFloat16> {};
template <>
struct Codec<Encoding::kBFloat16> : ElementCodec<BFloat16, DType::kBFloat16> {};
template <>
struct Codec<Encoding::kInt8> : ElementCodec<int8_t, DType::kInt8> {};

// For an encoding whose elements are bytes. `Self::byte_of` makes one from the values that it holds.
template <class Self, int Bits>
struct ByteCodec {
  static constexpr int kBits = Bits;

  static ATTNKIT_DEVICE float decode_one(const std::byte* at, int place) {
    const Words<1> word{static_cast<uint32_t>(*at) >> place * Bits};
    return Self::template decode<4>(&word).at[0];
  }

  static ATTNKIT_DEVICE void encode(const Floats<kRun>& values, int count, std::byte* target,
                                    int64_t stride) {
    constexpr int kBytes = kRun * Bits / 8;
    Words<kBytes / 4> words{};
#pragma unroll
    for (int i = 0; i < kBytes; ++i) words.at[i / 4] |= Self::byte_of(&values.at[i * 8 / Bits]) << i % 4 * 8;
    if (count == kRun && stride == 1 && reinterpret_cast<uintptr_t>(target) % kBytes == 0) {
      element<decltype(words)>(target) = words;
      return;
    }
#pragma unroll 1
    for (int i = 0; i < count * Bits / 8; ++i, words.shift_down(Constant<8>{}))
      target[i * stride] = static_cast<std::byte>(words.at[0]);
  }
};

template <Encoding Kind, int MantissaBits>
struct Float8Codec : ByteCodec<Float8Codec<Kind, MantissaBits>, 8> {
  template <int Count>
  static ATTNKIT_DEVICE Floats<Count> decode(const void* values) {
    const auto words = element<Words<Count / 4>>(values);
    Floats<Count> x;
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const auto pair = static_cast<uint16_t>(words.at[i / 4] >> i % 4 * 8);
      if constexpr (Kind == Encoding::kFloat8E4M3) {
        ptx::widen_e4m3_pair(pair, x.at[i], x.at[i + 1]);
      } else {
        // An e5m2 code is the upper half of an fp16 number.
        x.at[i] = widen(Half{static_cast<uint16_t>(pair << 8)});
        x.at[i + 1] = widen(Half{static_cast<uint16_t>(pair & 0xff00)});
      }
    }
    return x;
  }

  // Rounds to nearest even, saturates, and keeps a NaN.
  static ATTNKIT_DEVICE uint32_t byte_of(const float* value) {
    constexpr int kBias = (1 << (6 - MantissaBits)) - 1;
    constexpr int kDropped = 23 - MantissaBits;
    constexpr float kLargest = traits_of(Kind).largest_code;
    constexpr float kSubnormalsInOne = 1 << (kBias - 1 + MantissaBits);
    const float size = fminf(fabsf(*value), kLargest);
    const uint32_t bits = __float_as_uint(size);
    const uint32_t normal = ((bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped) -
                            ((127 - kBias) << MantissaBits);
    const uint32_t code =
        size * kSubnormalsInOne < (1 << MantissaBits) ? __float2int_rn(size * kSubnormalsInOne) : normal;
    return (__float_as_uint(*value) >> 24 & 0x80) | (*value != *value ? 0x7f : code);
  }
};

template <>
struct Codec<Encoding::kFloat8E4M3> : Float8Codec<Encoding::kFloat8E4M3, 3> {};
template <>
struct Codec<Encoding::kFloat8E5M2> : Float8Codec<Encoding::kFloat8E5M2, 2> {};

template <>
struct Codec<Encoding::kInt4> : ByteCodec<Codec<Encoding::kInt4>, 4> {
  static constexpr int kOffset = 8;  // which a code is stored with

  // It reads a whole word. Each code goes into the low bits of 2^23, as int8's do.
  template <int Count>
  static ATTNKIT_DEVICE Floats<Count> decode(const void* values) {
    static_assert(Count <= 8);
    const auto word = element<uint32_t>(values);
    Floats<Count> x;
#pragma unroll
    for (int i = 0; i < Count; ++i)
      x.at[i] = __uint_as_float((word >> 4 * i & 15) | 0x4b000000) - (0x1p23F + kOffset);
    return x;
  }

  static ATTNKIT_DEVICE uint32_t byte_of(const float* pair) {
    const auto half = [](float x) {
      return larger(smaller(__float2int_rn(x), kOffset - 1), -kOffset) + kOffset;
    };
    return half(pair[0]) | half(pair[1]) << 4;
  }
};

// Returns body(the encoding's codec).
template <class Body>
ATTNKIT_DEVICE decltype(auto) with_codec(Encoding encoding, Body body) {
  return detail::with_constant(encoding, [&]<Encoding Kind>(Constant<Kind>) { return body(Codec<Kind>{}); });
}

// Calls body(the encoding's codec) if its values have fewer bits than this. The others cost no code.
template <int Bits, class Body>
ATTNKIT_DEVICE void if_narrower_than(Encoding encoding, Body body) {
  detail::for_each_constant<Encoding>([&]<Encoding Kind>(Constant<Kind>) {
    if constexpr (Codec<Kind>::kBits < Bits) {
      if (encoding == Kind) body(Codec<Kind>{});
    }
  });
}

template <class Body>
ATTNKIT_DEVICE void if_quantized(Encoding encoding, Body body) {
  if_narrower_than<16>(encoding, body);
}

}  // namespace attnkit::cuda
