#pragma once

// The formats of a KV cache. Code asks a format what it needs to know, and never compares a cache's dtype.
// Each back end has a `Codec` for each encoding, and fails to build without one.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "attnkit/tensor.h"
#include "core/enumeration.h"

namespace attnkit::detail {

// How one value is stored.
enum class Encoding : uint8_t { kFloat32, kFloat16, kBFloat16, kInt8 };

struct EncodingTraits {
  std::string_view name;
  DType storage;           // of the cache's tensor
  int bits;                // of one value
  bool quantized;          // whether it stores codes, which stand for (code - zero) * scale
  float largest_code = 0;  // what a per-token scale takes a row's largest magnitude to
};

constexpr EncodingTraits traits_of(Encoding encoding) {
  switch (encoding) {
    case Encoding::kFloat32: return {"float32", DType::kFloat32, 32, false};
    case Encoding::kFloat16: return {"float16", DType::kFloat16, 16, false};
    case Encoding::kBFloat16: return {"bfloat16", DType::kBFloat16, 16, false};
    case Encoding::kInt8: return {"int8", DType::kInt8, 8, true, 127};
  }
  return {};
}

inline constexpr auto kEncodings = kValuesOf<Encoding>;

// The encoding of a cache whose tensor has this dtype, if a cache can have it.
[[gnu::always_inline]] constexpr std::optional<Encoding> encoding_of(DType storage) {
  for (int index = 0; index < kCountOf<Encoding>; ++index) {
    if (traits_of(static_cast<Encoding>(index)).storage == storage) return static_cast<Encoding>(index);
  }
  return std::nullopt;
}

// Which values share one scale, or one zero point.
enum class Grouping : uint8_t {
  kNone,        // there is none
  kPerChannel,  // [head, channel]: all the tokens share it
  kPerToken,    // [page, slot, head]: all the channels of a row share it
};

struct GroupingTraits {
  std::string_view name;
};

constexpr GroupingTraits traits_of(Grouping grouping) {
  switch (grouping) {
    case Grouping::kNone: return {"none"};
    case Grouping::kPerChannel: return {"per channel"};
    case Grouping::kPerToken: return {"per token"};
  }
  return {};
}

// Each place that applies scales asserts this, so a new grouping fails to build until each of them has been
// taught it.
inline constexpr bool kScalesArePerChannelOrToken =
    kAreAll<Grouping::kNone, Grouping::kPerChannel, Grouping::kPerToken>;

// Each place that takes a tensor's element for one value asserts this, for an encoding that packs several
// into a byte.
inline constexpr bool kElementsHoldOneValue = std::ranges::all_of(
    kEncodings, [](Encoding e) { return traits_of(e).bits == 8 * size_of(traits_of(e).storage); });

static_assert(std::ranges::all_of(kEncodings,
                                  [](Encoding e) { return encoding_of(traits_of(e).storage) == e; }),
              "a cache's dtype has to tell its encoding");

struct KvFormat {
  Encoding encoding = Encoding::kFloat32;
  Grouping scales = Grouping::kNone;
  Grouping zeros = Grouping::kNone;

  bool operator==(const KvFormat&) const = default;

  constexpr bool quantized() const { return traits_of(encoding).quantized; }
  constexpr bool scale_per_channel() const { return scales == Grouping::kPerChannel; }
  constexpr bool scale_per_token() const { return scales == Grouping::kPerToken; }
  constexpr bool zero_per_channel() const { return zeros == Grouping::kPerChannel; }
  constexpr bool zero_per_token() const { return zeros == Grouping::kPerToken; }

  // Whether attention has to dequantise key by key. If not, any scale folds into the query or the output.
  [[gnu::always_inline]] constexpr bool dequantizes_each_key() const {
    switch (scales) {
      case Grouping::kNone:
      case Grouping::kPerChannel: return zeros != Grouping::kNone;
      case Grouping::kPerToken: break;
    }
    return true;
  }

  // What this many neighbouring channels take. A value may be smaller than a byte.
  constexpr int64_t bytes(int64_t channels) const { return (channels * traits_of(encoding).bits + 7) / 8; }
};

}  // namespace attnkit::detail
