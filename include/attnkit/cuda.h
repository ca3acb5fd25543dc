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

// A kernel skips a bad length, page, slot or index, and notes the first. This waits for every device that has
// run an operator, and throws Error if one has a note, which it clears.
ATTNKIT_API void check_errors();

}  // namespace attnkit::cuda
