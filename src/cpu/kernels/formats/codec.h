#pragma once

// A codec is all that the CPU's kernels know of an encoding. It converts a row to and from floats, and loads
// a block of channels as the operands of a GEMM, in registers. Codes stay codes: scales and zero points are
// applied elsewhere.

#include "cpu/kernels/formats/rows.h"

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

// Each encoding specialises it, with the members that ElementCodec has. Every codec loads fp32 operands, and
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

// Whether a GEMM on these operands can read a cache of this format.
template <Operands Kind>
bool loads_as(const KvFormat& format) {
  return with_codec(format.encoding, []<class AnyCodec>(AnyCodec) { return kLoads<AnyCodec, Kind>; });
}

// These two convert the row of a cache that starts at `row`, in any layout.

inline void decode_row(const Cache& cache, const std::byte* row, float* target) {
  with_codec(cache.format.encoding, [&](auto codec) {
    for (int c = 0; c < cache.channels; c += cache.group, row += cache.group_stride) {
      codec.decode(row, cache.channel_stride, cache.group, target + c);
    }
  });
}

inline void encode_row(const Cache& cache, const float* source, std::byte* row) {
  with_codec(cache.format.encoding, [&](auto codec) {
    for (int c = 0; c < cache.channels; c += cache.group, row += cache.group_stride) {
      codec.encode(source + c, cache.group, row, cache.channel_stride);
    }
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
