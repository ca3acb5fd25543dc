// The fixed kernels for many rows.

#include "cuda/sm80/attention/block.h"

namespace attnkit::cuda {

ATTNKIT_16_BIT_ATTENTION_KERNELS(Prefill<64>);
ATTNKIT_16_BIT_ATTENTION_KERNELS(Prefill<128>);
ATTNKIT_16_BIT_ATTENTION_KERNELS(Prefill<256>);

}  // namespace attnkit::cuda
