// The kernels for fp32, and for any head size and layout.

#include "cuda/sm80/attention/block.h"

namespace attnkit::cuda {

ATTNKIT_16_BIT_ATTENTION_KERNELS(Wide);
ATTNKIT_ATTENTION_KERNEL(float, Wide);
ATTNKIT_16_BIT_ATTENTION_KERNELS(Narrow);
ATTNKIT_ATTENTION_KERNEL(float, Narrow);
ATTNKIT_16_BIT_ATTENTION_KERNELS(Least);
ATTNKIT_ATTENTION_KERNEL(float, Least);

}  // namespace attnkit::cuda
