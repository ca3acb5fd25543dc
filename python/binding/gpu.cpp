#include "gpu.h"

#include "arguments.h"
#include "attnkit/cuda.h"
#include "ops/operator_list.h"

namespace attnkit::python {

#ifdef ATTNKIT_GPU_DEVICE

namespace {

// PyTorch's current stream of a device, and memory that it allocated for that stream.
struct StreamAndMemory {
  StreamAndMemory(int device, size_t bytes) {
    static nb::handle function;
    const nb::object pair = lookup(function, "attnkit._ops.cuda", "stream_and_memory")(device, bytes);
    tensor = pair[1];
    // NOLINTBEGIN(performance-no-int-to-ptr): PyTorch gives both as integers.
    stream = {device, reinterpret_cast<void*>(nb::cast<uintptr_t>(pair[0]))};
    memory = {reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")())), bytes};
    // NOLINTEND(performance-no-int-to-ptr)
  }

  cuda::Stream stream;
  nb::object tensor;  // owns `memory`
  std::span<std::byte> memory;
};

}  // namespace

bool has_cuda() { return true; }

bool is_gpu(int device_type) { return device_type == nb::device::ATTNKIT_GPU_DEVICE::value; }

template <class Op>
OwnedPlan plan_on_gpu(const Op& op, int device) {
  const StreamAndMemory lists(device, cuda::plan_bytes(op, device));
  const auto make_plan = [&] {
    const nb::gil_scoped_release released;
    return cuda::plan(op, lists.memory, lists.stream);
  };
  return {make_plan(), lists.tensor};
}

template <class Op>
void run_on_gpu(const Op& op, const Plan* plan, int device) {
  // The workspace is freed while the kernels are still queued. That is safe, because PyTorch's allocator
  // reuses it only for later work on the same stream.
  const StreamAndMemory workspace(
      device, plan != nullptr ? plan->workspace_bytes() : cuda::workspace_bytes(op, device));
  const nb::gil_scoped_release released;
  if (plan != nullptr) return cuda::run_planned(op, *plan, workspace.memory, workspace.stream);
  cuda::run(op, workspace.memory, workspace.stream);
}

void check_gpu_errors() {
  const nb::gil_scoped_release released;
  cuda::check_errors();
}

#else

bool has_cuda() { return false; }
bool is_gpu(int /*device_type*/) { return false; }
void check_gpu_errors() {}

template <class Op>
OwnedPlan plan_on_gpu(const Op& /*op*/, int /*device*/) {
  throw std::logic_error("this build has no CUDA kernels");
}

template <class Op>
void run_on_gpu(const Op& /*op*/, const Plan* /*plan*/, int /*device*/) {
  throw std::logic_error("this build has no CUDA kernels");
}

#endif

#define ATTNKIT_INSTANTIATE(Op, function)         \
  template OwnedPlan plan_on_gpu(const Op&, int); \
  template void run_on_gpu(const Op&, const Plan*, int);
ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_INSTANTIATE)

}  // namespace attnkit::python
