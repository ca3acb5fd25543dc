#include "gpu.h"

#include "arguments.h"
#include "attnkit/cuda.h"

namespace attnkit::python {

#ifdef ATTNKIT_GPU_DEVICE

bool has_cuda() { return true; }

bool is_gpu(int device_type) { return device_type == nb::device::ATTNKIT_GPU_DEVICE::value; }

void launch_on_gpu(AnyOperator op, int device) {
  static nb::handle function;
  const size_t bytes = std::visit([&](const auto* call) { return cuda::workspace_bytes(*call, device); }, op);
  // The allocator gives the workspace's memory only to later work on this stream, so it may go at once.
  const nb::object resources = lookup(function, "attnkit._ops.cuda", "stream_and_workspace")(device, bytes);
  // NOLINTBEGIN(performance-no-int-to-ptr): PyTorch gives both as integers.
  const cuda::Stream stream{device, reinterpret_cast<void*>(nb::cast<uintptr_t>(resources[0]))};
  auto* workspace = reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(resources[1].attr("data_ptr")()));
  // NOLINTEND(performance-no-int-to-ptr)
  const nb::gil_scoped_release released;
  std::visit([&](const auto* call) { cuda::run(*call, {workspace, bytes}, stream); }, op);
}

void check_gpu_errors() {
  const nb::gil_scoped_release released;
  cuda::check_errors();
}

#else

bool has_cuda() { return false; }
bool is_gpu(int /*device_type*/) { return false; }
void launch_on_gpu(AnyOperator /*op*/, int /*device*/) {
  throw std::logic_error("this build has no CUDA kernels");
}
void check_gpu_errors() {}

#endif

}  // namespace attnkit::python
