#pragma once

#include <array>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <sstream>
#include <string_view>

#include "attnkit/error.h"
#include "attnkit/tensor.h"
#include "ops/common/views.h"

namespace attnkit {
std::ostream& operator<<(std::ostream& stream, const Dims& dims);
std::ostream& operator<<(std::ostream& stream, DType dtype);
}  // namespace attnkit

namespace attnkit::detail {

inline constexpr int64_t kMaxHeadSize = 1024;
inline constexpr int64_t kMaxHeads = 1 << 16;
inline constexpr int64_t kMaxTopK = 1 << 24;
// The limit on a KV sequence's length, and on the numbers of tokens and sequences.
inline constexpr int64_t kMaxLength = (int64_t{1} << 31) - 1;

// One axis of the shape that an argument needs.
struct Axis {
  static constexpr int64_t kAny = -1;
  std::string_view name;
  int64_t size = kAny;
};

// The dtypes that an argument may have, in the order in which an error names them.
class DTypes {
 public:
  constexpr DTypes(std::initializer_list<DType> dtypes = {}) {
    for (const DType dtype : dtypes) add(dtype);
  }

  constexpr void add(DType dtype) { dtypes_.at(count_++) = dtype; }
  constexpr const DType* begin() const { return dtypes_.data(); }
  constexpr const DType* end() const { return begin() + count_; }

 private:
  std::array<DType, 15> dtypes_{};
  uint8_t count_ = 0;
};

// Writes "float32, float16 or bfloat16".
std::ostream& operator<<(std::ostream& stream, DTypes dtypes);

inline constexpr DTypes kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr DTypes kIndexTypes = {DType::kInt32, DType::kInt64};

// Where a call's tensors lie. Values on a device cannot be read here, and its kernels check them.
enum class Memory { kHost, kDevice };

// Checks one call's arguments, and words the errors. It allocates only to throw.
class Checker {
 public:
  explicit Checker(std::string_view op, Memory memory = Memory::kHost) : op_(op), memory_(memory) {}

  std::string_view op() const { return op_; }
  bool reads_values() const { return memory_ == Memory::kHost; }

  template <class... Parts>
  [[noreturn, gnu::cold]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    ((message << op_ << ": ") << ... << parts);
    throw Error(message.str());
  }

  // Checks a tensor's dtype, geometry and alignment, and remembers it for `check_output`. Every tensor
  // argument has to be admitted, as `exact` and `broadcast` do.
  void admit(std::string_view name, const Tensor& tensor, DTypes dtypes);

  // Admits a tensor that needs exactly these axes.
  View exact(std::string_view name, const Tensor& tensor, DTypes dtypes, std::initializer_list<Axis> axes);
  View exact(std::string_view name, const std::optional<Tensor>& tensor, DTypes dtypes,
             std::initializer_list<Axis> axes) {
    return tensor ? exact(name, *tensor, dtypes, axes) : View{};
  }

  // Admits a tensor that needs to broadcast to these axes.
  View broadcast(std::string_view name, const Tensor& tensor, DTypes dtypes,
                 std::initializer_list<Axis> axes);

  void check_shape(std::string_view name, const Tensor& tensor, std::initializer_list<Axis> axes) const;
  // Refuses a count outside [least, most]. `what` is its unit, as in "query has 0 heads".
  void check_count(std::string_view name, std::string_view what, int64_t count, int64_t least,
                   int64_t most) const;
  // Returns an axis of this tensor, whose size the other arguments then have to match.
  Axis axis_of(std::string_view name, const Tensor& tensor, int index, std::string_view axis, int64_t least,
               int64_t most) const;
  // Checks that `lengths` add up to the tokens along the first axis of the argument `packed_name`.
  void check_packing(std::string_view name, const View& lengths, int64_t sequences,
                     std::string_view packed_name, int64_t tokens) const;

  // Refuses an output that overlaps itself or any other argument admitted, unless that is the same view
  // and one of `in_place_of`. Call it after the last argument is admitted.
  void check_output(const Tensor& output, std::initializer_list<const Tensor*> in_place_of = {}) const;

 private:
  struct Argument {
    std::string_view name;
    const Tensor* tensor = nullptr;
  };
  static constexpr int kMaxArguments = 28;

  std::string_view op_;
  Memory memory_;
  std::array<Argument, kMaxArguments> arguments_;
  int argument_count_ = 0;
};

// The first five axes of a tensor, with stride 0 along any of size 1.
View view_of(const Tensor& tensor);

// A stride in bytes; 0 where nothing depends on it.
int64_t byte_stride(const Tensor& tensor, int axis);

}  // namespace attnkit::detail
