#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <optional>
#include <string_view>

#include "attnkit/tensor.h"
#include "ops/common/checker.h"
#include "tables.h"

namespace attnkit::python {

namespace nb = nanobind;

// Returns `module.name`, which it looks up once and keeps in `cached` for ever. A function-local static with
// an initialiser would deadlock: importing can release the GIL, and a second thread would then wait for the
// static while holding the GIL.
nb::handle lookup(nb::handle& cached, const char* module, const char* name);

// Reads one call's arguments, which come in the order of the operator's table, and keeps their memory alive.
// The arrays are all NumPy's or all PyTorch's, as the first one is.
//
// An object of the wrong kind raises a bare TypeError. The package then finds the argument and words the
// error.
class ArgumentReader {
 public:
  ArgumentReader(std::string_view op, const nb::tuple& objects);
  ArgumentReader(const ArgumentReader&) = delete;
  ArgumentReader& operator=(const ArgumentReader&) = delete;
  ~ArgumentReader();

  // The next object, unread.
  nb::handle take();
  size_t remaining() const { return objects_.size() - taken_; }

  // Each reads the next object into `member`.
  void operator()(const Argument& argument, Tensor& member) { member = view(argument, take(), false); }
  void operator()(const Argument& argument, MutableTensor& member) {
    member = view(argument, take(), !argument.read_only);
  }
  void operator()(const Argument& /*argument*/, double& member) { member = nb::cast<double>(take()); }
  void operator()(const Argument& /*argument*/, int64_t& member) { member = nb::cast<int64_t>(take()); }
  void operator()(const Argument& argument, bool& member);
  void operator()(const Argument& argument, RingLayout& member);
  template <class Member>
  void operator()(const Argument& argument, std::optional<Member>& member) {
    if (!take().is_none()) {
      --taken_;
      (*this)(argument, member.emplace());
    }
  }

  [[noreturn]] void refuse_without(const Argument& given, const Argument& missing) const {
    checker_.fail(given.name, " is given, but needs a ", missing.name);
  }

  // torch.get_num_threads() for tensors. For NumPy arrays it is 0, which stands for OpenMP's default.
  int threads() const;

  // The tensors' device, unless that is the CPU.
  std::optional<int> gpu() const { return gpu_; }

 private:
  static constexpr int kMaxArrays = 24;

  MutableTensor view(const Argument& argument, nb::handle array, bool written);
  MutableTensor numpy_view(std::string_view name, nb::handle array, bool written);
  MutableTensor torch_view(std::string_view name, nb::handle tensor);
  void check_device(std::string_view name, nb::handle tensor, nb::dlpack::device device);
  [[noreturn]] void refuse_dtype(std::string_view name, nb::handle array) const;
  Dims blank_dims(std::string_view name, size_t rank) const;

  detail::Checker checker_;
  const nb::tuple& objects_;
  size_t taken_ = 0;
  bool numpy_;
  std::optional<int> gpu_;
  int held_ = 0;
  std::array<Py_buffer, kMaxArrays> buffers_;
  std::array<nb::object, kMaxArrays> capsules_;  // each frees its DLPack tensor
};

}  // namespace attnkit::python
