// The public functions: each joins an operator's checks and its kernels in the same way.

#include "cuda/runtime/entry_points.h"
#include "ops/operator_list.h"

namespace attnkit::cuda {

template <class Op>
size_t workspace_bytes(const Op& op, int device) {
  const auto problem = detail::make_problem(op, detail::Memory::kDevice);
  Launcher rehearsal(problem.name(), {device, nullptr});
  launch(problem, rehearsal);
  return rehearsal.workspace_bytes();
}

template <class Op>
void run(const Op& op, std::span<std::byte> workspace, const Stream& stream) {
  const auto problem = detail::make_problem(op, detail::Memory::kDevice);
  Launcher launcher(problem.name(), stream);
  launch(problem, launcher);
  launcher.begin_in_earnest(workspace);
  launch(problem, launcher);
}

#define ATTNKIT_DEFINE(Op, function)               \
  template size_t workspace_bytes(const Op&, int); \
  template void run(const Op&, std::span<std::byte>, const Stream&);

ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_DEFINE)

}  // namespace attnkit::cuda
