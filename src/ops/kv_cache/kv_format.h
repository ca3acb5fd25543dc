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
enum class Encoding : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt4,  // a byte has an even channel in its low half and the next in its high half, each as its code + 8
};

struct EncodingTraits {
  std::string_view name;
  DType storage;           // of the cache's tensor
  int bits;                // of one value
  bool quantized;          // whether it stores codes, which stand for (code - zero) * scale
  float largest_code = 0;  // what a per-token scale takes a row's largest magnitude to
  // Integer codes run from -largest_code - 1 on. They need a scale, and only they take zero points.
  bool is_integer = false;
};

constexpr EncodingTraits traits_of(Encoding encoding) {
  switch (encoding) {
    case Encoding::kFloat32: return {"float32", DType::kFloat32, 32, false};
    case Encoding::kFloat16: return {"float16", DType::kFloat16, 16, false};
    case Encoding::kBFloat16: return {"bfloat16", DType::kBFloat16, 16, false};
    case Encoding::kInt8: return {"int8", DType::kInt8, 8, true, 127, true};
    case Encoding::kFloat8E4M3: return {"float8_e4m3fn", DType::kFloat8E4M3, 8, true, 448};
    case Encoding::kFloat8E5M2: return {"float8_e5m2", DType::kFloat8E5M2, 8, true, 57344};
    case Encoding::kInt4: return {"int4", DType::kUInt8, 4, true, 7, true};
  }
  return {};
}

// What this many neighbouring channels take. A value may be smaller than a byte.
[[gnu::always_inline]] constexpr int64_t bytes_of(Encoding encoding, int64_t channels) {
  return (channels * traits_of(encoding).bits + 7) / 8;
}

[[gnu::always_inline]] constexpr int values_per_element(Encoding encoding) {
  return traits_of(encoding).bits == 4 ? 2 : 1;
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
  kPerPage,     // [page, head, channel]: a page's slots share it. Scales and zero points have it together.
};

struct GroupingTraits {
  std::string_view name;
};

constexpr GroupingTraits traits_of(Grouping grouping) {
  switch (grouping) {
    case Grouping::kNone: return {"none"};
    case Grouping::kPerChannel: return {"per channel"};
    case Grouping::kPerToken: return {"per token"};
    case Grouping::kPerPage: return {"per page"};
  }
  return {};
}

// Each place that applies scales asserts this, so a new grouping fails to build until each of them has been
// taught it.
inline constexpr bool kScalesArePerChannelTokenOrPage =
    kAreAll<Grouping::kNone, Grouping::kPerChannel, Grouping::kPerToken, Grouping::kPerPage>;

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
  constexpr bool scale_per_page() const { return scales == Grouping::kPerPage; }
  constexpr bool zero_per_channel() const { return zeros == Grouping::kPerChannel; }
  constexpr bool zero_per_token() const { return zeros == Grouping::kPerToken; }

  // Whether attention has to dequantise key by key, between its GEMMs. If not, any scale folds into the query
  // or the output, or is a page's, which is applied as the page is read.
  [[gnu::always_inline]] constexpr bool dequantizes_each_key() const {
    switch (scales) {
      case Grouping::kNone:
      case Grouping::kPerChannel: return zeros != Grouping::kNone;
      case Grouping::kPerPage: return false;
      case Grouping::kPerToken: break;
    }
    return true;
  }

  [[gnu::always_inline]] constexpr int64_t bytes(int64_t channels) const {
    return bytes_of(encoding, channels);
  }
};

}  // namespace attnkit::detail
