#pragma once

// What the Ascend contracts are stated in. They read descriptions of tensors, never the tensors themselves.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "attnkit/error.h"

namespace attnkit::ascend {

// kAny keeps only the rules that the maths needs.
enum class Profile : uint8_t { k910B, k310P, k910A, kAny };

// ATB's codes. Breaking a rule of a CANN operator gives kInvalidParam.
enum class Status : uint8_t {
  kInvalidParam = 1,
  kRtFail = 4,
  kInvalidInTensorNum = 5,
  kInvalidTensorDtype = 6,
  kInvalidTensorDim = 8,
  kInvalidTensorSize = 9,
  kInvalidTensorIniMatch = 13,
  kInvalidTensorDimNum = 16,
};

// ATB's name, such as "ERROR_INVALID_PARAM".
ATTNKIT_API std::string_view name_of(Status status);

class ATTNKIT_API AscendError : public Error {
 public:
  AscendError(const std::string& message, Status status, std::string_view rule)
      : Error(message), status(status), rule(rule) {}

  Status status;
  std::string_view rule;  // as docs/ascend.md lists them
};

struct Description {
  std::string dtype;  // as NumPy names it
  std::vector<int64_t> shape;
  bool is_nz = false;  // tagged FRACTAL_NZ
  // The values of a tensor of lengths or indices. Without them, the rules that read them are skipped.
  std::optional<std::vector<int64_t>> values = {};

  int64_t rank() const { return std::ssize(shape); }
  // Gives 0 for an axis that the tensor lacks. A negative axis counts from the end.
  int64_t operator[](int64_t axis) const {
    if (axis < 0) axis += rank();
    return axis >= 0 && axis < rank() ? shape[axis] : 0;
  }
};

}  // namespace attnkit::ascend
