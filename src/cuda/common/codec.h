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

  static ATTNKIT_DEVICE float decode_one(const std::byte* value) { return load_number(value, Type); }
  // The values have to be dense and aligned.
  template <int Count>
  static ATTNKIT_DEVICE Floats<Count> decode(const void* values) {
    return Floats<Count>::template load<T>(values);
  }
  // Stores the first `count` of the values, `stride` bytes apart.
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

// Returns body(the encoding's codec).
template <class Body>
ATTNKIT_DEVICE decltype(auto) with_codec(Encoding encoding, Body body) {
  return detail::with_constant(encoding, [&]<Encoding Kind>(Constant<Kind>) { return body(Codec<Kind>{}); });
}

// Calls body(the encoding's codec) if the encoding is quantised. The others cost no code.
template <class Body>
ATTNKIT_DEVICE void if_quantized(Encoding encoding, Body body) {
  detail::for_each_constant<Encoding>([&]<Encoding Kind>(Constant<Kind>) {
    constexpr bool kIsQuantized = traits_of(Kind).quantized;
    if constexpr (kIsQuantized) {
      if (encoding == Kind) body(Codec<Kind>{});
    }
  });
}

}  // namespace attnkit::cuda
