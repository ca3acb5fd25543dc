#pragma once

// Which micro-kernel this instruction set has for each kind of operands. Every GEMM is chosen here.

#include "cpu/kernels/gemm/vector_micro_kernel.h"
#ifdef ATTNKIT_MATRIX_UNIT
#include "cpu/kernels/matrix/matrix_micro_kernel.h"
#endif

namespace attnkit::cpu::ATTNKIT_ISA {

// The narrowest operands that both these encodings load, and that are exact enough for a query of
// this dtype.
inline Operands operands_for(DType query, Encoding keys, Encoding values, bool may_round_query = false) {
  if (query == DType::kInt8) return Operands::kInt8;
  const bool is_bf16 = query == DType::kBFloat16;
  // In 16-bit fixed point codes need no conversion to float, and an instruction does twice the products. That
  // has 7 bits to spare for a bf16 query's outlier channels, and too few for an fp16 one's.
  if ((is_bf16 || may_round_query) && loads_as<Operands::kInt16>(keys) && loads_as<Operands::kInt16>(values))
    return Operands::kInt16;
  return is_bf16 && loads_as<Operands::kBFloat16>(keys) && loads_as<Operands::kBFloat16>(values)
             ? Operands::kBFloat16
             : Operands::kFloat32;
}

// The same where the query, the keys and the values have one dtype.
inline Operands operands_for(DType dtype) {
  const Encoding encoding = detail::encoding_of(dtype).value_or(Encoding::kFloat32);
  return operands_for(dtype, encoding, encoding);
}

// Where the instruction set lacks a narrow instruction, a wider one that holds the same values takes its
// place.
template <Operands Kind>
constexpr auto vector_kernel_for() {
  if constexpr (Kind == Operands::kFloat32) {
    return VectorMicroKernel<FloatDot>{};
  } else if constexpr (Kind == Operands::kBFloat16) {
#ifdef ATTNKIT_BF16_DOT
    return VectorMicroKernel<Bf16Dot>{};
#else
    return VectorMicroKernel<FloatDot>{};
#endif
  } else if constexpr (Kind == Operands::kInt16) {
    return VectorMicroKernel<IntegerDot>{};
  } else {
    static_assert(Kind == Operands::kInt8);
#ifdef ATTNKIT_BYTE_DOT
    return VectorMicroKernel<ByteDot>{};
#else
    return VectorMicroKernel<IntegerDot>{};
#endif
  }
}

// The kernel for a few rows, which read B straight from a cache.
template <Operands Kind>
using VectorKernelFor = decltype(vector_kernel_for<Kind>());

// The kernel for a packed B. No matrix instruction takes fp32.
#ifdef ATTNKIT_MATRIX_UNIT
template <Operands Kind>
using MicroKernelFor =
    std::conditional_t<Kind == Operands::kFloat32, VectorKernelFor<Kind>, MatrixMicroKernel<Kind>>;
#else
template <Operands Kind>
using MicroKernelFor = VectorKernelFor<Kind>;
#endif

// Returns body(the micro-kernel for these operands).
template <class Body>
decltype(auto) with_micro_kernel(Operands operands, Body body) {
  return detail::with_constant(operands, [&](auto kind) -> decltype(auto) {
    using Gemm = MicroKernelFor<kind>;
    static_assert(MicroKernel<Gemm>);
    static_assert(std::is_same_v<Gemm, MicroKernelFor<Gemm::kOperands>>,
                  "a kernel finds its packers by its own operands");
    return body(Gemm{});
  });
}

// The same for tensors of floats, which take one of these two kinds of operands.
template <class Body>
decltype(auto) with_training_kernel(Operands operands, Body body) {
  static_assert(TrainingMicroKernel<MicroKernelFor<Operands::kBFloat16>> &&
                TrainingMicroKernel<MicroKernelFor<Operands::kFloat32>>);
  if (operands == Operands::kBFloat16) return body(MicroKernelFor<Operands::kBFloat16>{});
  return body(MicroKernelFor<Operands::kFloat32>{});
}

// Returns choose(the operands as a Constant, the codec), for a codec that loads them. It compiles `choose`
// for each such pair.
template <class Result, class Choose>
Result with_operands_and_codec(Operands operands, Encoding encoding, Choose choose) {
  return detail::with_constant(operands, [&]<Operands Kind>(Constant<Kind> kind) -> Result {
    return with_codec(encoding, [&]<class AnyCodec>(AnyCodec codec) -> Result {
      if constexpr (kLoads<AnyCodec, Kind>) {
        return choose(kind, codec);
      } else {
        __builtin_trap();
      }
    });
  });
}

// A micro-kernel's packing loops for one encoding. The PacksFrom concept describes them.
struct Packers {
  PackedB (*b_columns)(const TileRows& rows, float* memory);
  PackedB (*b_rows)(const TileRows& rows, float* memory);
  Matrix (*a_rows)(const TileRows& rows, float* memory);
  ChannelOrder depth_order;
  ChannelOrder column_order;
};

const Packers& packers_for(Operands operands, Encoding encoding);

}  // namespace attnkit::cpu::ATTNKIT_ISA
