#pragma once

#include <cstdint>

namespace attnkit::cuda {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

}  // namespace attnkit::cuda
