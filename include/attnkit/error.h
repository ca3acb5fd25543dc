#pragma once

#include <stdexcept>

#include "attnkit/export.h"

namespace attnkit {

// Bad input. It is thrown before anything is written, and its message names the operator, the
// argument, what it got and what it needs.
class ATTNKIT_API Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace attnkit
