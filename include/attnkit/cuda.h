#pragma once

// The operators on an NVIDIA GPU, in a library that was built with ATTNKIT_CUDA. They take the same structs,
// whose tensors all lie in that GPU's memory.

#include <cstddef>
#include <span>

#include "attnkit/attnkit.h"

namespace attnkit::cuda {

struct Stream {
  int device = 0;          // need not be the current one
  void* handle = nullptr;  // a cudaStream_t of that device
};

// Checks the shapes and dtypes. The size depends on no value in a tensor, so one serves every step.
template <class Op>
ATTNKIT_API size_t workspace_bytes(const Op& op, int device);

// Checks the shapes and dtypes, and queues the kernels. It neither allocates nor waits, so a CUDA graph can
// capture it. The workspace is device memory with any alignment and contents. A CUDA call that fails throws
// std::runtime_error.
template <class Op>
ATTNKIT_API void run(const Op& op, std::span<std::byte> workspace, const Stream& stream);

// `run` lists a call's work items on the device each time. A plan lists them once, for all the like layers of
// a step. It keeps the lists in `memory`, which is device memory of `plan_bytes` with any alignment and
// contents, and has to outlast the plan's runs. `plan` only queues a kernel, so a run on another stream has
// to wait for this one.
template <class Op>
ATTNKIT_API size_t plan_bytes(const Op& op, int device);
template <class Op>
ATTNKIT_API Plan plan(const Op& op, std::span<std::byte> memory, const Stream& stream);

// The workspace has the plan's `workspace_bytes`. It throws Error unless the call has the plan's device,
// shapes, dtypes, causality and window. A plan that was made with a mask or ALiBi serves only calls with one
// of them, and any other only calls with neither. The host cannot see the lengths: other `context_lens` give
// the right result, though maybe in other bits, and check_errors reports other `query_lens`.
template <class Op>
ATTNKIT_API void run_planned(const Op& op, const Plan& plan, std::span<std::byte> workspace,
                             const Stream& stream);

// A kernel skips a bad length, page, slot or index, and notes the first. This waits for every device that has
// run an operator, and throws Error if one has a note, which it clears.
ATTNKIT_API void check_errors();

}  // namespace attnkit::cuda
