#pragma once

// A codec is all that the CPU's kernels know of an encoding. It converts a row to and from floats, and loads
// a block of channels as the operands of a GEMM, in registers. Codes stay codes: scales and zero points are
// applied elsewhere.

#include "cpu/kernels/formats/narrow_codes.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// What a GEMM multiplies. A 32-bit word holds one fp32 operand, or two of any other kind.
enum class Operands : uint8_t {
  kFloat32,
  kBFloat16,
  kInt16,  // codes times 16-bit fixed point
  kInt8,   // codes times int8 values; each has the lower byte of 16 bits
};

struct OperandTraits {
  std::string_view name;
};

constexpr OperandTraits traits_of(Operands operands) {
  switch (operands) {
    case Operands::kFloat32: return {"float32"};
    case Operands::kBFloat16: return {"bfloat16"};
    case Operands::kInt16: return {"int16"};
    case Operands::kInt8: return {"int8"};
  }
  return {};
}

// Each encoding specialises it, as an ElementCodec or a NarrowCodec. An ElementCodec loads fp32 operands, and
// it has one more overload of `load_block` for each narrower kind that holds its values exactly.
template <Encoding>
struct Codec;

// For an encoding that stores each value as one element of a dtype.
template <DType Type>
struct ElementCodec {
  static constexpr int kBlockBytes = kBlock * size_of(Type);
  // The fp32 `load_block` deals channels out to its two vectors in runs of this many.
  static constexpr int kFloatRun = kLanes;

  static void decode(const std::byte* source, int64_t stride, int channels, float* target) {
    load_row(source, Type, stride, channels, target);
  }
  static void encode(const float* source, int channels, std::byte* target, int64_t stride) {
    store_row(source, channels, target, Type, stride);
  }

  // Loads kBlock dense channels.
  static void load_block(Constant<Operands::kFloat32>, const std::byte* source, Vec* vectors) {
    vectors[0] = load_as_float<Type>(source);
    vectors[1] = load_as_float<Type>(source + kBlockBytes / 2);
  }
};

template <>
struct Codec<Encoding::kFloat32> : ElementCodec<DType::kFloat32> {};

template <>
struct Codec<Encoding::kFloat16> : ElementCodec<DType::kFloat16> {};

template <>
struct Codec<Encoding::kBFloat16> : ElementCodec<DType::kBFloat16> {
  // A shift and a mask widen the even and the odd channels. Widening them in order takes twice the
  // instructions.
  static constexpr int kFloatRun = 1;

  static void load_block(Constant<Operands::kFloat32>, const std::byte* source, Vec* vectors) {
    const auto pairs = load<Bits>(source);
    vectors[0] = as<Vec>(pairs << 16);
    vectors[1] = as<Vec>(pairs & 0xffff0000);
  }
  static void load_block(Constant<Operands::kBFloat16>, const std::byte* source, Vec* vectors) {
    vectors[0] = load(source);
  }
};

template <>
struct Codec<Encoding::kInt8> : ElementCodec<DType::kInt8> {
  using ElementCodec::load_block;

  static void load_block(Constant<Operands::kInt16>, const std::byte* source, Vec* vectors) {
    vectors[0] = load_i8_pairs(source);
  }
  static void load_block(Constant<Operands::kInt8>, const std::byte* source, Vec* vectors) {
    vectors[0] = load_i8_pairs(source);
  }
};

// For an encoding that the GEMMs read once it is widened, in level 1. It thus needs no GEMM loops of its own.
template <class NarrowCodes>
struct NarrowCodec {
  using Codes = NarrowCodes;

  [[gnu::noinline]] static void decode(const std::byte* source, int64_t stride, int channels, float* target) {
    std::byte dense[detail::kMaxHeadSize];
    std::byte wide[detail::kMaxHeadSize * size_of(Codes::kWideType)];
    if (stride != 1 || channels < kWidenChannels) {
      store(dense, Bytes{});
      copy_elements(source, stride, dense, 1, 1, channels * Codes::kBits / 8);
      source = dense;
    }
    for_widening_steps<Codes, Codes::kWideType>(
        std::max(+channels, +kWidenChannels), [&](int64_t from, int64_t to) {
          Codes::widen(Constant<Codes::kWideType>{}, source + from, wide + to);
        });
    load_row(wide, Codes::kWideType, size_of(Codes::kWideType), channels, target);
  }

  [[gnu::noinline]] static void encode(const float* source, int channels, std::byte* target, int64_t stride) {
    std::byte dense[detail::kMaxHeadSize];
    for (int c = 0; c < channels; c += kBlock) Codes::narrow(source + c, dense + c * Codes::kBits / 8);
    copy_elements(dense, 1, target, stride, 1, channels * Codes::kBits / 8);
  }
};

template <>
struct Codec<Encoding::kFloat8E4M3> : NarrowCodec<Float8Codes<3, 1>> {};

template <>
struct Codec<Encoding::kFloat8E5M2> : NarrowCodec<Float8Codes<2, 4>> {};

template <>
struct Codec<Encoding::kInt4> : NarrowCodec<Int4Codes> {};

template <class AnyCodec>
concept IsNarrow = requires {
  typename AnyCodec::Codes;
};

template <class AnyCodec, Operands Kind>
inline constexpr bool kLoads = requires(const std::byte* source, Vec* vectors) {
  AnyCodec::load_block(Constant<Kind>{}, source, vectors);
};

// Returns body(the encoding's codec).
template <class Body>
[[gnu::always_inline]] inline decltype(auto) with_codec(Encoding encoding, Body body) {
  return detail::with_constant(encoding,
                               [&](auto constant) -> decltype(auto) { return body(Codec<constant>{}); });
}

// What a narrow encoding widens to. Any other stays as it is.
inline Encoding widened(Encoding encoding) {
  return with_codec(encoding, [&]<class AnyCodec>(AnyCodec) {
    if constexpr (IsNarrow<AnyCodec>) {
      return Constant<*detail::encoding_of(AnyCodec::Codes::kWideType)>::value;
    } else {
      return encoding;
    }
  });
}

inline bool is_narrow(Encoding encoding) { return widened(encoding) != encoding; }

// What 1 stands for once the codes are widened to fp16, or 0 if they cannot be.
inline float float16_unit(Encoding encoding) {
  return with_codec(encoding, []<class AnyCodec>(AnyCodec) -> float {
    if constexpr (requires { AnyCodec::Codes::kFloat16Unit; }) return AnyCodec::Codes::kFloat16Unit;
    return 0;
  });
}

// Whether a GEMM on these operands can read this encoding.
template <Operands Kind>
bool loads_as(Encoding encoding) {
  return with_codec(encoding, []<class AnyCodec>(AnyCodec) { return kLoads<AnyCodec, Kind>; });
}

// These two convert the row of a cache that starts at `row`, in any layout.

inline void decode_row(const Cache& cache, const std::byte* row, float* target) {
  with_codec(cache.format.encoding, [&](auto codec) {
    for (int c = 0; c < cache.channels; c += cache.group, row += cache.group_stride) {
      codec.decode(row, cache.channel_stride, cache.group, target + c);
    }
  });
}

// `source` has to be readable up to a block past its channels.
inline void encode_row(const Cache& cache, const float* source, std::byte* row) {
  with_codec(cache.format.encoding, [&](auto codec) {
    for (int c = 0; c < cache.channels; c += cache.group, row += cache.group_stride) {
      codec.encode(source + c, cache.group, row, cache.channel_stride);
    }
  });
}

// The scales and the zero points of one head of one page, with zeros up to whole blocks.
struct PageScales {
  static constexpr int64_t floats_for(int channels) { return 2 * int64_t{padded(channels)}; }

  // They are used in place where they can be, and are otherwise copied to `buffer`.
  static PageScales of(const Cache& cache, int64_t page, int64_t head, float* buffer) {
    if (cache.scale.strides[2] != sizeof(float) || cache.channels % kBlock != 0)
      return copy(cache, page, head, buffer);
    return {reinterpret_cast<const float*>(cache.scale.at(page, head)),
            reinterpret_cast<const float*>(cache.zero.at(page, head))};
  }

  static PageScales copy(const Cache& cache, int64_t page, int64_t head, float* buffer) {
    const auto load_one = [&](const View& view, float* target) {
      store(target + padded(cache.channels) - kLanes, Vec{});
      load_row(view.at(page, head), view.dtype, view.strides[2], cache.channels, target);
      return target;
    };
    return {load_one(cache.scale, buffer), load_one(cache.zero, buffer + padded(cache.channels))};
  }

  const float* scales;
  const float* zeros;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
