#pragma once

// All that the binding knows of GPUs. A build without CUDA has the same functions.

#include <variant>

#include "attnkit/attnkit.h"

namespace attnkit::python {

using AnyOperator =
    std::variant<const PagedAttention*, const SparseAttention*, const LightningIndexer*, const WriteKvCache*,
                 const RopeQuantKvCache*, const CompressKvCache*, const Attention*, const AttentionGrad*,
                 const FloydAttention*, const FloydAttentionGrad*, const MergeAttention*,
                 const RingAttentionUpdate*>;

bool has_cuda();
// Whether the CUDA kernels take a tensor with this DLPack device type.
bool is_gpu(int device_type);
// On PyTorch's current stream of that device, in a workspace from its allocator.
void launch_on_gpu(AnyOperator op, int device);
void check_gpu_errors();

}  // namespace attnkit::python
