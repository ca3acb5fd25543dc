#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <optional>
#include <string_view>

#include "attnkit/tensor.h"
#include "ops/common/checker.h"

namespace attnkit::python {

namespace nb = nanobind;

// Looked up once and never released. Importing can let go of the GIL, so no C++ static may be under
// construction meanwhile: a second thread would wait for it while holding the GIL.
nb::handle lookup(nb::handle& cached, const char* module, const char* name);

// Reads one call's arguments in order, and keeps their memory alive. The arrays are all NumPy's or all
// PyTorch's, as the first one is. PyTorch leaves out trailing arguments that have their default value.
//
// An object of the wrong kind only raises a bare TypeError here: the package words that error.
class Arguments {
 public:
  Arguments(std::string_view op, const nb::args& objects);
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  ~Arguments();

  Tensor input(std::string_view name) { return view(name, take(), false); }
  MutableTensor output(std::string_view name, bool written = true) { return view(name, take(), written); }
  std::optional<Tensor> optional_input(std::string_view name) { return optional_view(name, false); }
  std::optional<MutableTensor> optional_output(std::string_view name, bool written = true) {
    return optional_view(name, written);
  }
  bool flag(bool default_value);

  template <class Number>
  std::optional<Number> optional_number() {
    const nb::handle object = take();
    return object.is_none() ? std::nullopt : std::optional(nb::cast<Number>(object));
  }

  // PyTorch's setting for its tensors, and otherwise 0 for OpenMP's.
  int threads() const;

  // The tensors' device, unless that is the CPU.
  std::optional<int> gpu() const { return gpu_; }

  const detail::Checker& checker() const { return checker_; }

 private:
  static constexpr int kMaxArrays = 24;

  nb::handle take();
  std::optional<MutableTensor> optional_view(std::string_view name, bool written);
  MutableTensor view(std::string_view name, nb::handle array, bool written);
  MutableTensor numpy_view(std::string_view name, nb::handle array, bool written);
  MutableTensor torch_view(std::string_view name, nb::handle tensor);
  void check_device(std::string_view name, nb::handle tensor, const nb::ndarray<>& array);
  [[noreturn]] void refuse_dtype(std::string_view name, nb::handle array) const;
  Dims blank_dims(std::string_view name, size_t rank) const;

  detail::Checker checker_;
  const nb::args& objects_;
  size_t taken_ = 0;
  bool numpy_;
  std::optional<int> gpu_;
  int held_ = 0;
  std::array<Py_buffer, kMaxArrays> buffers_;
  std::array<nb::ndarray<>, kMaxArrays> tensors_;
};

}  // namespace attnkit::python
