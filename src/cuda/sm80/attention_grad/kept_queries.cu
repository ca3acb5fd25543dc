// The kernels of the backward pass that keep queries.

#include "cuda/sm80/attention_grad/block.h"

namespace attnkit::cuda {

ATTNKIT_16_BIT_GRADIENT_KERNELS(KeptQueries<64>);
ATTNKIT_16_BIT_GRADIENT_KERNELS(KeptQueries<128>);
ATTNKIT_16_BIT_GRADIENT_KERNELS(KeptQueries<256>);
ATTNKIT_16_BIT_GRADIENT_KERNELS(GeneralGradient<kGeneralGradientChannels<Half>, false>);
ATTNKIT_GRADIENT_KERNEL(float, GeneralGradient<kGeneralGradientChannels<float>, false>);

}  // namespace attnkit::cuda
