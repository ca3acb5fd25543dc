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
inline constexpr int64_t kMaxLength = (int64_t{1} << 31) - 1;  // of a history; also tokens and sequences

// One axis of the shape that an argument needs.
struct Axis {
  static constexpr int64_t kAny = -1;
  std::string_view name;
  int64_t size = kAny;
};

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr DTypes kDataTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8};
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

  // Every tensor argument passes through this at least once, by itself or through `exact` or `broadcast`.
  void admit(std::string_view name, const Tensor& tensor, DTypes dtypes);

  // A tensor with exactly these axes.
  View exact(std::string_view name, const Tensor& tensor, DTypes dtypes, std::initializer_list<Axis> axes);
  View exact(std::string_view name, const std::optional<Tensor>& tensor, DTypes dtypes,
             std::initializer_list<Axis> axes) {
    return tensor ? exact(name, *tensor, dtypes, axes) : View{};
  }

  // A tensor that broadcasts to these axes.
  View broadcast(std::string_view name, const Tensor& tensor, DTypes dtypes,
                 std::initializer_list<Axis> axes);

  void check_shape(std::string_view name, const Tensor& tensor, std::initializer_list<Axis> axes) const;
  // `what` completes "name has 7 ...".
  void check_count(std::string_view name, std::string_view what, int64_t count, int64_t least,
                   int64_t most) const;
  // An axis whose size this tensor sets for the others.
  Axis axis_of(std::string_view name, const Tensor& tensor, int index, std::string_view axis, int64_t least,
               int64_t most) const;
  // The lengths of the sequences packed along the first axis of `packed_name`.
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
  static constexpr int kMaxArguments = 24;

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
