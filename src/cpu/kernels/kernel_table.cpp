#include "cpu/kernels/entry_points.h"

namespace attnkit::cpu::ATTNKIT_ISA {

extern const Kernels kKernels{{run_attention, reserve_attention},
                              {run_attention_grad, reserve_attention_grad},
                              {run_indexer, reserve_indexer},
                              {run_write},
                              {run_compress, reserve_compress},
                              {run_floyd, reserve_floyd},
                              {run_floyd_grad, reserve_floyd_grad},
                              {run_merge},
                              read_memory,
                              multiply_in_registers};

}  // namespace attnkit::cpu::ATTNKIT_ISA
