#pragma once

#include <string_view>

#include "cuda/common/faults.h"

namespace attnkit::cuda {

// Where kernels on this device, which is current, leave their note. From then on check_errors looks there.
FaultNote* fault_note_of(int device, std::string_view op);

}  // namespace attnkit::cuda
