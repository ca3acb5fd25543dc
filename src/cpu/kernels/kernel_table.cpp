#include "cpu/kernels/entry_points.h"

namespace attnkit::cpu::ATTNKIT_ISA {

const Kernels kKernels{attention_scratch_bytes,
                       run_attention,
                       indexer_scratch_bytes,
                       run_indexer,
                       run_write,
                       run_compress,
                       read_memory,
                       multiply_in_registers};

}  // namespace attnkit::cpu::ATTNKIT_ISA
