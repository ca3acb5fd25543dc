#include "ops/common/checker.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "ops/common/overlap.h"

namespace attnkit {

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.rank(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

namespace detail {
namespace {

std::string spell(std::initializer_list<Axis> axes) {
  std::string text;
  for (const Axis& axis : axes) {
    text += (text.empty() ? "" : ", ") + std::string(axis.name);
    if (axis.size != Axis::kAny && !axis.name.empty()) text += '=';
    if (axis.size != Axis::kAny) text += std::to_string(axis.size);
  }
  return '[' + text + ']';
}

std::string blame(const Axis& axis) {
  return axis.name.empty() ? "" : ": axis " + std::string(axis.name) + " differs";
}

// Keeps every offset, and every product of sizes, far from overflowing.
bool has_sound_geometry(const Tensor& tensor) {
  constexpr double kMaxExtent = 0x1p56;
  if (tensor.strides.rank() != tensor.shape.rank()) return false;
  double elements = 1;
  double reach = 0;
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    if (tensor.shape[axis] < 0) return false;
    const double size = std::max(static_cast<double>(tensor.shape[axis]), 1.0);
    elements *= size;
    reach += (size - 1) * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  return elements < kMaxExtent && reach * size_of(tensor.dtype) < kMaxExtent;
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, DTypes dtypes) {
  for (const DType* dtype = dtypes.begin(); dtype != dtypes.end(); ++dtype) {
    if (dtype != dtypes.begin()) stream << (dtype + 1 == dtypes.end() ? " or " : ", ");
    stream << *dtype;
  }
  return stream;
}

int64_t byte_stride(const Tensor& tensor, int axis) {
  return tensor.shape[axis] > 1 && tensor.data != nullptr ? tensor.strides[axis] * size_of(tensor.dtype) : 0;
}

View view_of(const Tensor& tensor) {
  // Only views of a MutableTensor are ever written through.
  View view{static_cast<std::byte*>(const_cast<void*>(tensor.data)), {}, tensor.dtype, true};
  for (int axis = 0; axis < std::min(tensor.shape.rank(), View::kAxes); ++axis) {
    view.strides[axis] = byte_stride(tensor, axis);
  }
  return view;
}

void Checker::admit(std::string_view name, const Tensor& tensor, DTypes dtypes) {
  if (tensor.data == nullptr && !is_empty(tensor)) fail(name, " has no data, but needs some");
  if (std::find(dtypes.begin(), dtypes.end(), tensor.dtype) == dtypes.end()) {
    fail(name, " has dtype ", tensor.dtype, ", but needs ", dtypes);
  }
  if (!has_sound_geometry(tensor)) {
    fail(name, " has shape ", tensor.shape, " and strides ", tensor.strides,
         ", but needs a stride for each axis, no negative size, and fewer than 2^56 elements and bytes");
  }
  if ((reinterpret_cast<uintptr_t>(tensor.data) & (size_of(tensor.dtype) - 1)) != 0) {
    fail(name, " starts at address ", tensor.data, ", but needs a multiple of ", size_of(tensor.dtype));
  }
  arguments_.at(argument_count_++) = {name, &tensor};
}

void Checker::check_shape(std::string_view name, const Tensor& tensor,
                          std::initializer_list<Axis> axes) const {
  const auto fits = [](const Axis& axis, int64_t size) {
    return axis.size == Axis::kAny || axis.size == size;
  };
  if (tensor.shape.rank() != std::ssize(axes))
    fail(name, " has shape ", tensor.shape, ", but needs ", spell(axes));
  if (const Axis* wrong = std::mismatch(axes.begin(), axes.end(), tensor.shape.begin(), fits).first;
      wrong != axes.end()) {
    fail(name, " has shape ", tensor.shape, ", but needs ", spell(axes), blame(*wrong));
  }
}

View Checker::exact(std::string_view name, const Tensor& tensor, DTypes dtypes,
                    std::initializer_list<Axis> axes) {
  admit(name, tensor, dtypes);
  check_shape(name, tensor, axes);
  return view_of(tensor);
}

View Checker::broadcast(std::string_view name, const Tensor& tensor, DTypes dtypes,
                        std::initializer_list<Axis> axes) {
  admit(name, tensor, dtypes);
  const int missing = static_cast<int>(axes.size()) - tensor.shape.rank();
  const auto fits = [](int64_t size, const Axis& axis) {
    return axis.size == Axis::kAny || axis.size == size || size == 1;
  };
  if (missing < 0) fail(name, " has shape ", tensor.shape, ", but needs to broadcast to ", spell(axes));
  if (const Axis* wrong =
          std::mismatch(tensor.shape.begin(), tensor.shape.end(), axes.begin() + missing, fits).second;
      wrong != axes.end()) {
    fail(name, " has shape ", tensor.shape, ", but needs to broadcast to ", spell(axes), blame(*wrong));
  }
  View view = view_of(tensor);
  view.strides = {};
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    view.strides[missing + axis] = byte_stride(tensor, axis);
  }
  return view;
}

void Checker::check_count(std::string_view name, std::string_view what, int64_t count, int64_t least,
                          int64_t most) const {
  if (count < least || count > most) {
    fail(name, " has ", count, " ", what, ", but needs from ", least, " to ", most);
  }
}

Axis Checker::axis_of(std::string_view name, const Tensor& tensor, int index, std::string_view axis,
                      int64_t least, int64_t most) const {
  const int64_t size = tensor.shape[index];
  if (size < least || size > most) {
    fail(name, " has ", axis, "=", size, ", but needs it to be from ", least, " to ", most);
  }
  return {axis, size};
}

void Checker::check_packing(std::string_view name, const View& lengths, int64_t sequences,
                            std::string_view packed_name, int64_t tokens) const {
  if (!reads_values()) return;
  int64_t total = 0;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const int64_t length = lengths.integer(sequence);
    if (length < 0 || length > tokens) {
      fail(name, "[", sequence, "] is ", length, ", but needs to be from 0 to the ", tokens, " tokens of ",
           packed_name);
    }
    total += length;
  }
  if (total != tokens) {
    fail(name, " sums to ", total, ", but needs to sum to the ", tokens, " tokens of ", packed_name);
  }
}

void Checker::check_output(const Tensor& output, std::initializer_list<const Tensor*> in_place_of) const {
  const std::span arguments(arguments_.data(), argument_count_);
  const auto is_output = [&](const Argument& argument) { return argument.tensor == &output; };
  const std::string_view name = std::find_if(arguments.begin(), arguments.end(), is_output)->name;
  if (overlaps_itself(output)) {
    fail(name, " has shape ", output.shape, " and strides ", output.strides,
         ", so its elements overlap, but it is written and needs a place for each");
  }
  for (const Argument& other : arguments) {
    const bool may_replace = std::ranges::find(in_place_of, other.tensor) != in_place_of.end();
    if (is_output(other) || (may_replace && is_same_view(output, *other.tensor))) continue;
    if (overlaps(output, *other.tensor)) {
      fail(name, " overlaps ", other.name, " in memory, but it is written and needs memory of its own");
    }
  }
}

}  // namespace detail
}  // namespace attnkit
