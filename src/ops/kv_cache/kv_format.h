#pragma once

// The formats of a KV cache. Code asks a format what it needs to know, and never compares a cache's dtype.
// Each back end has one codec for each encoding, which `with_encoding` chooses.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "attnkit/tensor.h"

namespace attnkit::detail {

// How one value is stored.
enum class Encoding : uint8_t { kFloat32, kFloat16, kBFloat16, kInt8 };

struct EncodingTraits {
  std::string_view name;
  DType storage;   // of the cache's tensor
  int bits;        // of one value
  bool quantized;  // whether it stores codes, which stand for (code - zero) * scale
};

// Gives 0 bits for a number past the last encoding.
constexpr EncodingTraits traits_of(Encoding encoding) {
  switch (encoding) {
    case Encoding::kFloat32: return {"float32", DType::kFloat32, 32, false};
    case Encoding::kFloat16: return {"float16", DType::kFloat16, 16, false};
    case Encoding::kBFloat16: return {"bfloat16", DType::kBFloat16, 16, false};
    case Encoding::kInt8: return {"int8", DType::kInt8, 8, true};
  }
  return {};
}

inline constexpr int kEncodingCount = [] {
  int count = 0;
  while (traits_of(static_cast<Encoding>(count)).bits != 0) ++count;
  return count;
}();

inline constexpr auto kEncodings = [] {
  std::array<Encoding, kEncodingCount> all{};
  for (int index = 0; index < kEncodingCount; ++index) all[index] = static_cast<Encoding>(index);
  return all;
}();

// The encoding of a cache whose tensor has this dtype, if a cache can have it.
[[gnu::always_inline]] constexpr std::optional<Encoding> encoding_of(DType storage) {
  for (int index = 0; index < kEncodingCount; ++index) {
    if (traits_of(static_cast<Encoding>(index)).storage == storage) return static_cast<Encoding>(index);
  }
  return std::nullopt;
}

// Returns body(the encoding as a std::integral_constant). It compiles `body` for every encoding, so one that
// lacks a codec fails to build.
template <int Index = 0, class Body>
[[gnu::always_inline]] constexpr decltype(auto) with_encoding(Encoding encoding, Body&& body) {
  constexpr auto kCandidate = static_cast<Encoding>(Index);
  if constexpr (Index + 1 < kEncodingCount) {
    if (encoding != kCandidate) return with_encoding<Index + 1>(encoding, body);
  }
  return body(std::integral_constant<Encoding, kCandidate>{});
}

// Which values share one scale, or one zero point.
enum class Grouping : uint8_t {
  kNone,        // there is none
  kPerChannel,  // [head, channel]: all the tokens share it
  kPerToken,    // [page, slot, head]: all the channels of a row share it
};

struct KvFormat {
  Encoding encoding = Encoding::kFloat32;
  Grouping scales = Grouping::kNone;
  Grouping zeros = Grouping::kNone;

  constexpr bool quantized() const { return traits_of(encoding).quantized; }
  // What this many neighbouring channels take. A value may be smaller than a byte.
  constexpr int64_t bytes(int64_t channels) const { return (channels * traits_of(encoding).bits + 7) / 8; }
};

}  // namespace attnkit::detail
