#include "cpu/kernels/gemm/registry.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

template <class Gemm, class AnyCodec>
constexpr Packers kPackers{Gemm::template pack_b_columns<AnyCodec>, Gemm::template pack_b_rows<AnyCodec>,
                           Gemm::template pack_a_rows<AnyCodec>, Gemm::template kDepthOrder<AnyCodec>,
                           Gemm::template kColumnOrder<AnyCodec>};

}  // namespace

const Packers& packers_for(Operands operands, Encoding encoding) {
  return *with_operands_and_codec<const Packers*>(
      operands, encoding, []<Operands Kind, class AnyCodec>(Constant<Kind>, AnyCodec) {
        static_assert(PacksFrom<MicroKernelFor<Kind>, AnyCodec>);
        return &kPackers<MicroKernelFor<Kind>, AnyCodec>;
      });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
