// The fixed kernels for MLA.

#include "cuda/sm80/attention/block.h"

namespace attnkit::cuda {

ATTNKIT_16_BIT_ATTENTION_KERNELS(Latent<16>);
ATTNKIT_16_BIT_ATTENTION_KERNELS(Latent<64>);

}  // namespace attnkit::cuda
