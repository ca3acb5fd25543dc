// Defines attnkit._core, and those of its functions that are about the machine and the build.

#include "module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <iterator>

#include "arguments.h"
#include "cpu/runtime/executor.h"
#include "cpu/runtime/machine_limits.h"
#include "cpu/runtime/workspace.h"
#include "gpu.h"
#include "ops/common/checker.h"
#include "ops/kv_cache/kv_format.h"

namespace attnkit::python {
namespace {

std::optional<Isa> forced_isa;  // guarded by the GIL

std::vector<std::string_view> supported_isa_names() {
  std::vector<std::string_view> names;
  std::ranges::transform(supported_isas(), std::back_inserter(names), [](Isa isa) { return name_of(isa); });
  return names;
}

void force_isa(std::optional<std::string_view> name) {
  forced_isa.reset();
  for (const Isa isa : supported_isas()) {
    if (name == name_of(isa)) forced_isa = isa;
  }
  if (name && !forced_isa) throw nb::value_error("this CPU does not have that instruction set");
}

nb::list kv_formats() {
  nb::list formats;
  for (const detail::Encoding encoding : detail::kEncodings) {
    const detail::EncodingTraits traits = detail::traits_of(encoding);
    nb::dict format;
    format["name"] = traits.name;
    format["storage"] = name_of(traits.storage);
    format["bits"] = traits.bits;
    format["quantized"] = traits.quantized;
    format["is_integer"] = traits.is_integer;
    formats.append(format);
  }
  return formats;
}

double bytes_per_second(const nb::args& objects) {
  ArgumentReader reader("bytes_per_second", objects);
  Tensor bytes;
  reader({"bytes"}, bytes);
  return cpu::measure_bytes_per_second(
      {static_cast<const std::byte*>(bytes.data), static_cast<size_t>(bytes.shape[0])},
      platform_with(reader.threads()));
}

double operations_per_second(const nb::args& objects) {
  ArgumentReader reader("operations_per_second", objects);
  Tensor operand;
  reader({"operand"}, operand);
  return cpu::measure_operations_per_second(operand.dtype, platform_with(reader.threads()));
}

}  // namespace

Platform platform_with(int threads) {
  Platform platform = Platform::host(threads);
  platform.isa = forced_isa.value_or(platform.isa);
  return platform;
}

NB_MODULE(_core, m) {
  add_ascend_contracts(m);
  add_direct_calls(m);
  add_operators(m);
  add_plans(m);

  m.attr("MAX_HEAD_SIZE") = detail::kMaxHeadSize;
  m.attr("MAX_HEADS") = detail::kMaxHeads;
  m.attr("MAX_TOP_K") = detail::kMaxTopK;
  m.attr("MAX_THREADS") = cpu::kMaxThreads;
  m.def("version", version);
  m.def("isa", [] { return name_of(platform_with(1).isa); });
  m.def("kv_formats", kv_formats);
  m.def("has_cuda", has_cuda);
  m.def("check_errors", check_gpu_errors);
  m.def("supported_isas", supported_isa_names);
  m.def("force_isa", force_isa, nb::arg("name").none());
  m.def("threads", [](int requested) { return cpu::usable_threads(platform_with(requested).threads); });
  m.def("ask_for_huge_pages", [](uintptr_t address, size_t bytes) {
    cpu::ask_for_huge_pages(reinterpret_cast<void*>(address), bytes);  // NOLINT(performance-no-int-to-ptr)
  });
  m.def("release_memory", cpu::release_memory);
  m.def("release_threads", cpu::release_threads_for_fork);
  m.def("bytes_per_second", bytes_per_second);
  m.def("operations_per_second", operations_per_second);
}

}  // namespace attnkit::python
