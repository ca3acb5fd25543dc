// Binds Ascend's rules and tiling. attnkit.ascend checks a call with these, and then runs it on our
// operators.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "attnkit/ascend/atb.h"
#include "attnkit/ascend/cann.h"
#include "module.h"

namespace attnkit::python {
namespace {

using namespace ascend;
using Descriptions = std::vector<Description>;
using Integers = std::vector<int64_t>;

void raise_ascend_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const AscendError& error) {
    const nb::object type = nb::module_::import_("attnkit.ascend").attr("AscendError");
    PyErr_SetObject(type.ptr(), type(error.what(), name_of(error.status), error.rule).ptr());
  }
}

nb::dict as_dict(const TilingPlan& plan) {
  nb::dict result;
  result["tiling_key"] = plan.tiling_key;
  result["block_count"] = plan.block_count;
  result["workspace"] = plan.workspace;
  result["fields"] = plan.fields;
  result["work"] = plan.work;
  result["work_unit"] = plan.work_unit;
  result["inferred"] = plan.inferred;
  return result;
}

}  // namespace

void add_ascend_contracts(nb::module_& m) {
  nb::register_exception_translator(raise_ascend_error);
  nb::class_<Description>(m, "Description")
      .def(nb::init<std::string, Integers, bool, std::optional<Integers>>(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def_ro("dtype", &Description::dtype)
      .def_ro("shape", &Description::shape)
      .def_ro("values", &Description::values);
  nb::class_<PagedAttentionParam>(m, "PagedAttentionParam")
      .def(nb::init<int32_t, float, int32_t, int, bool, int, int, bool, int, int, int, int, uint32_t,
                    std::vector<uint8_t>, float>());

  using Paged = PagedAttentionOperation;
  nb::class_<Paged>(m, "PagedAttentionOperation")
      .def("__init__", [](Paged* self, const PagedAttentionParam& param,
                          int profile) { new (self) Paged(param, static_cast<Profile>(profile)); })
      .def("input_names", &Paged::input_names)
      .def("infer_shape",
           [](const Paged& self, const Descriptions& inputs) { return self.infer_shape(inputs); })
      .def("setup", [](const Paged& self, const Descriptions& inputs, const Descriptions& outputs) {
        self.setup(inputs, outputs);
      });

  using Reshape = ReshapeAndCacheOperation;
  nb::class_<Reshape>(m, "ReshapeAndCacheOperation")
      .def("__init__",
           [](Reshape* self, int compress, int config, int profile) {
             new (self) Reshape({compress, config}, static_cast<Profile>(profile));
           })
      .def("input_names", &Reshape::input_names)
      .def("setup_leniently", [](const Reshape& self, const Descriptions& inputs) { self.setup(inputs); })
      .def("setup", [](const Reshape& self, const Descriptions& inputs, const Descriptions& outputs) {
        self.setup_strictly(inputs, outputs);
      });

  nb::class_<Call>(m, "CannCall")
      .def(nb::init<std::string, decltype(Call::inputs), decltype(Call::attributes)>())
      .def("infer_shape",
           [](const Call& self, int profile, bool strict) {
             return (strict ? infer_shape_strictly : infer_shape)(self, static_cast<Profile>(profile));
           })
      .def("tiling",
           [](const Call& self, int64_t vector_cores, int64_t cube_cores, int64_t ub_bytes, bool is_910b) {
             return as_dict(tiling(self, {vector_cores, cube_cores, ub_bytes, is_910b}));
           });
}

}  // namespace attnkit::python
