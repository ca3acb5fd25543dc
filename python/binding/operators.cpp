// Gives Python each operator of the list: its table, and functions that run it, plan it and time it.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "cpu/runtime/operators.h"
#include "gpu.h"
#include "ops/operator_list.h"
#include "plans.h"

namespace attnkit::python {
namespace {

// Describes each argument that it visits, as the fields of the package's `Argument`.
struct TableWriter {
  template <class Member>
  void operator()(const Argument& argument, const Member& initial, bool optional = false) {
    nb::dict row;
    row["name"] = argument.name;
    row["given_as"] = argument.given_as;
    row["takes_number"] = argument.takes_number;
    row["optional"] = optional;
    row["written"] = std::is_same_v<Member, MutableTensor> && !argument.read_only;
    const auto [kind, value] = kind_and_value(initial);
    row["kind"] = kind;
    row["default"] = optional ? nb::none() : value;
    rows.append(row);
  }
  template <class Member>
  void operator()(const Argument& argument, const std::optional<Member>& /*initial*/) {
    (*this)(argument, Member{}, true);
  }
  void refuse_without(const Argument& /*given*/, const Argument& /*missing*/) {}

  // The kinds are the names of types in PyTorch's schemas.
  using Typed = std::pair<const char*, nb::object>;
  static Typed kind_and_value(const Tensor& /*value*/) { return {"Tensor", nb::none()}; }
  static Typed kind_and_value(double value) { return {"float", nb::cast(value)}; }
  static Typed kind_and_value(int64_t value) { return {"SymInt", nb::cast(value)}; }
  static Typed kind_and_value(bool value) { return {"bool", nb::cast(value)}; }
  static Typed kind_and_value(RingLayout value) { return {"str", nb::cast(python_name_of(value))}; }

  nb::list rows;
};

template <class Op>
nb::list describe_table() {
  Op op;
  TableWriter writer;
  table_of(op).for_each(writer);
  return writer.rows;
}

template <class Op>
Op read_call(ArgumentReader& reader) {
  Op op;
  table_of(op).for_each(reader);
  if (reader.remaining() > 1) throw nb::type_error("the call has more arguments than its table and a plan");
  return op;
}

// `objects` are the table's arguments, and then a plan if there is one.
template <class Op>
void run_call(std::string_view name, void (*unplanned)(const Op&, const Platform&),
              const nb::tuple& objects) {
  ArgumentReader reader(name, objects);
  const Op op = read_call<Op>(reader);
  const OwnedPlan* owned = reader.remaining() > 0 ? nb::cast<const OwnedPlan*>(reader.take()) : nullptr;
  const Plan* plan = owned != nullptr ? &owned->plan : nullptr;
  if (const std::optional<int> gpu = reader.gpu()) return run_on_gpu(op, plan, *gpu);
  if (plan != nullptr) {
    const nb::gil_scoped_release released;
    return cpu::run_in_kept_workspace(op, *plan);
  }
  const Platform platform = platform_with(reader.threads());
  const nb::gil_scoped_release released;
  unplanned(op, platform);
}

// Without `threads`, the plan is for as many as the call itself would use.
template <class Op>
OwnedPlan plan_call(std::string_view name, const nb::tuple& objects, std::optional<int> threads) {
  ArgumentReader reader(name, objects);
  const Op op = read_call<Op>(reader);
  if (const std::optional<int> gpu = reader.gpu()) return plan_on_gpu(op, *gpu);
  const Platform platform = platform_with(threads ? *threads : reader.threads());
  return {[&] {
    const nb::gil_scoped_release released;
    return plan(op, platform);
  }()};
}

template <class Op>
cpu::ItemTimes time_call(std::string_view name, const nb::tuple& objects, const OwnedPlan& owned) {
  ArgumentReader reader(name, objects);
  const Op op = read_call<Op>(reader);
  if (reader.gpu()) throw nb::value_error("only a call on the CPU has items to time");
  const nb::gil_scoped_release released;
  return cpu::time_items(op, owned.plan);
}

}  // namespace

void add_operators(nb::module_& m) {
  nb::dict tables;
#define ATTNKIT_ADD(Op, function)                                                                \
  tables[#function] = describe_table<Op>();                                                      \
  m.def(#function, [](const nb::args& objects) { run_call<Op>(#function, function, objects); }); \
  m.def(                                                                                         \
      "plan_" #function,                                                                         \
      [](const nb::tuple& objects, std::optional<int> threads) {                                 \
        return plan_call<Op>(#function, objects, threads);                                       \
      },                                                                                         \
      nb::arg(), nb::arg().none());                                                              \
  m.def("time_" #function, [](const nb::tuple& objects, const OwnedPlan& owned) {                \
    return time_call<Op>(#function, objects, owned);                                             \
  });
  ATTNKIT_FOR_EACH_OPERATOR(ATTNKIT_ADD)
#undef ATTNKIT_ADD
  m.attr("TABLES") = tables;
}

}  // namespace attnkit::python
