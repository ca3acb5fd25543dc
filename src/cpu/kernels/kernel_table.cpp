#include "cpu/kernels/entry_points.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// NOLINTBEGIN(bugprone-macro-parentheses): template arguments
#define ATTNKIT_KERNEL(Op, function) \
  {run_task<detail::ProblemOf<Op>>, reserve_workspace<detail::ProblemOf<Op>>},
// NOLINTEND(bugprone-macro-parentheses)

#ifdef ATTNKIT_MATRIX_UNIT
constexpr auto kSelfCheck = passes_self_check;
#else
constexpr auto kSelfCheck = nullptr;
#endif

extern const Kernels kKernels{ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_KERNEL) read_memory, multiply_in_registers,
                              kSelfCheck};

}  // namespace attnkit::cpu::ATTNKIT_ISA
