#pragma once

// All that the binding knows of GPUs. A build without CUDA has the same functions.

#include "plans.h"

namespace attnkit::python {

bool has_cuda();
// Whether the CUDA kernels take a tensor with this DLPack device type.
bool is_gpu(int device_type);

// Both queue their kernels on PyTorch's current stream of `device`, and take memory from its allocator.
template <class Op>
OwnedPlan plan_on_gpu(const Op& op, int device);
// `plan` may be null.
template <class Op>
void run_on_gpu(const Op& op, const Plan* plan, int device);

void check_gpu_errors();

}  // namespace attnkit::python
