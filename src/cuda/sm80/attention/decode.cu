// The fixed kernels for few rows.

#include "cuda/sm80/attention/block.h"

namespace attnkit::cuda {

ATTNKIT_16_BIT_ATTENTION_KERNELS(Decode<64>);
ATTNKIT_16_BIT_ATTENTION_KERNELS(Decode<128>);
ATTNKIT_16_BIT_ATTENTION_KERNELS(Decode<256>);

}  // namespace attnkit::cuda
