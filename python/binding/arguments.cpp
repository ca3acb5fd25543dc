#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <string>

#include "dtypes.h"
#include "gpu.h"

namespace attnkit::python {
namespace {

bool is_numpy(nb::handle object) {
  static nb::handle ndarray;
  return nb::isinstance(object, lookup(ndarray, "numpy", "ndarray"));
}

std::string attribute_text(nb::handle object, const char* name) {
  return nb::str(nb::handle(nb::object(object.attr(name)))).c_str();
}

nb::object to_dlpack(nb::handle tensor) {
  static nb::handle function;
  return lookup(function, "torch.utils.dlpack", "to_dlpack")(tensor);
}

std::optional<DType> dtype_of_numpy(nb::handle array) {
  const nb::object dtype = array.attr("dtype");
  return nb::cast<bool>(dtype.attr("isnative")) ? from_numpy(nb::cast<char>(dtype.attr("char")))
                                                : std::nullopt;
}

}  // namespace

nb::handle lookup(nb::handle& cached, const char* module, const char* name) {
  if (!cached) cached = nb::object(nb::module_::import_(module).attr(name)).release();
  return cached;
}

ArgumentReader::ArgumentReader(std::string_view op, const nb::tuple& objects)
    : checker_(op), objects_(objects), numpy_(objects.size() > 0 && is_numpy(objects[0])) {}

ArgumentReader::~ArgumentReader() {
  for (int i = 0; numpy_ && i < held_; ++i) PyBuffer_Release(&buffers_[i]);
}

nb::handle ArgumentReader::take() {
  if (remaining() == 0) throw nb::type_error("the call has fewer arguments than its table");
  return PyTuple_GET_ITEM(objects_.ptr(), taken_++);
}

void ArgumentReader::operator()(const Argument& /*argument*/, bool& member) {
  const nb::handle object = take();
  if (!object.is_none() && PyNumber_Check(object.ptr()) == 0) throw nb::type_error();
  member = static_cast<bool>(nb::bool_(object));
}

void ArgumentReader::operator()(const Argument& argument, RingLayout& member) {
  const auto name = nb::cast<std::string_view>(take());
  for (int number = 0; !python_name_of(static_cast<RingLayout>(number)).empty(); ++number) {
    member = static_cast<RingLayout>(number);
    if (python_name_of(member) == name) return;
  }
  checker_.fail(argument.name, " is ", name, ", but needs to be the name of a layout");
}

int ArgumentReader::threads() const {
  static nb::handle get_num_threads;
  return numpy_ ? 0 : nb::cast<int>(lookup(get_num_threads, "torch", "get_num_threads")());
}

MutableTensor ArgumentReader::view(const Argument& argument, nb::handle array, bool written) {
  return numpy_ ? numpy_view(argument.given_as, array, written) : torch_view(argument.given_as, array);
}

// This uses the buffer protocol and asks for no format, because NumPy cannot export bf16 or fp8 through
// DLPack.
MutableTensor ArgumentReader::numpy_view(std::string_view name, nb::handle array, bool written) {
  if (!is_numpy(array)) throw nb::type_error();
  const std::optional<DType> dtype = dtype_of_numpy(array);
  if (!dtype) refuse_dtype(name, array);
  Py_buffer& buffer = buffers_.at(held_);
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  ++held_;
  if (written && buffer.readonly != 0) checker_.fail(name, " is read-only, but needs to be writable");
  Dims shape = blank_dims(name, buffer.ndim);
  Dims strides = shape;
  for (int axis = 0; axis < buffer.ndim; ++axis) {
    shape[axis] = buffer.shape[axis];
    strides[axis] = buffer.strides[axis] / buffer.itemsize;
    if (shape[axis] > 1 && buffer.strides[axis] % buffer.itemsize != 0) {
      checker_.fail(name, " has a stride of ", buffer.strides[axis], " bytes, but needs a multiple of ",
                    buffer.itemsize);
    }
  }
  return {buffer.buf, *dtype, shape, strides};
}

// to_dlpack takes a fraction of the time of the __dlpack__ method, and reading its capsule in place saves
// making an nb::ndarray. PyTorch always gives strides.
MutableTensor ArgumentReader::torch_view(std::string_view name, nb::handle tensor) {
  nb::object& capsule = capsules_.at(held_++);
  std::optional<DType> dtype;
  try {
    capsule = to_dlpack(tensor);
  } catch (const nb::python_error&) {
    // Older versions of PyTorch export fp8 only as bytes.
    const std::string spelled = attribute_text(tensor, "dtype");
    dtype =
        find_dtype([&](DType d) { return size_of(d) == 1 && spelled == "torch." + std::string(name_of(d)); });
    if (!dtype) throw;
    capsule = to_dlpack(tensor.attr("view")(nb::module_::import_("torch").attr("uint8")));
  }
  const auto* array =
      static_cast<const nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (array == nullptr) throw nb::python_error();
  check_device(name, tensor, array->device);
  if (!dtype) dtype = from_dlpack(array->dtype);
  if (!dtype) refuse_dtype(name, tensor);
  Dims shape = blank_dims(name, array->ndim);
  Dims strides = shape;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    shape[axis] = array->shape[axis];
    strides[axis] = array->strides[axis];
  }
  return {static_cast<std::byte*>(array->data) + array->byte_offset, *dtype, shape, strides};
}

void ArgumentReader::check_device(std::string_view name, nb::handle tensor, nb::dlpack::device device) {
  const auto refuse = [&](const auto&... need) {
    checker_.fail(name, " is on ", attribute_text(tensor, "device"), ", but ", need...);
  };
  const std::optional<int> gpu = is_gpu(device.device_type) ? std::optional(device.device_id) : std::nullopt;
  if (!gpu && device.device_type == nb::device::cuda::value) {
    refuse(
        "this build of attnkit has no CUDA kernels. With nvcc on the PATH, install it again with pip's "
        "option ",
        "--config-settings=cmake.define.ATTNKIT_CUDA=ON");
  }
  if (!gpu && device.device_type != nb::device::cpu::value) refuse("needs to be on the CPU or an NVIDIA GPU");
  if (held_ == 1) gpu_ = gpu;
  if (gpu != gpu_) refuse("needs to be on ", attribute_text(objects_[0], "device"), " with the others");
}

void ArgumentReader::refuse_dtype(std::string_view name, nb::handle array) const {
  checker_.fail(name, " has dtype ", attribute_text(array, "dtype"),
                ", but needs float32, float16, bfloat16 or int8 for data, int32 or int64 for indices, ",
                "bool for a mask, or float8_e4m3fn, float8_e5m2 or uint8 for a cache");
}

Dims ArgumentReader::blank_dims(std::string_view name, size_t rank) const {
  static constexpr std::array<int64_t, Dims::kMaxRank> kZeros{};
  checker_.check_count(name, "axes", static_cast<int64_t>(rank), 0, Dims::kMaxRank);
  return Dims(std::span(kZeros).first(rank));
}

}  // namespace attnkit::python
