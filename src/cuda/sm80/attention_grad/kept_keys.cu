// The kernels of the backward pass that keep keys.

#include "cuda/sm80/attention_grad/block.h"

namespace attnkit::cuda {

ATTNKIT_16_BIT_GRADIENT_KERNELS(KeptKeys<64>);
ATTNKIT_16_BIT_GRADIENT_KERNELS(KeptKeys<128>);
ATTNKIT_16_BIT_GRADIENT_KERNELS(KeptKeys<256>);
ATTNKIT_16_BIT_GRADIENT_KERNELS(GeneralGradient<kGeneralGradientChannels<Half>, true>);
ATTNKIT_GRADIENT_KERNEL(float, GeneralGradient<kGeneralGradientChannels<float>, true>);

}  // namespace attnkit::cuda
