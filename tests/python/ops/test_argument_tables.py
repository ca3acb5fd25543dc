"""Python follows the binding's list of operators and each one's table of arguments, with nothing left out."""

import functools
import inspect

import pytest
import torch
from ascend_entry_points import ENTRY_POINTS, draw_paged_operation, run_paged_operation
from atb_cases import CALLS
from drawing import Draw
from recorder import Recorder

import attnkit
from attnkit import ascend, reference
from attnkit._ops import serving_operators, step_plans
from attnkit._ops.functions import CHOOSERS, implemented_by
from attnkit._ops.tables import TABLES
from attnkit._tools.bench.catalog import WORKLOADS
from attnkit._tools.bench.workload import Shape
from attnkit.distributed import _decode
from attnkit.floydnet import pivotal_attention

PUBLIC = [name for name in TABLES if name in attnkit.__all__]


def operator_of(op):
    return op._schema.name.removeprefix("attnkit::").removesuffix("_out")


def recorded(function, **call):
    """The operators that the function calls, each with its arguments by name, less trailing defaults."""
    with Recorder() as recorder:
        function(**call)
    return [
        (operator_of(op), {a.name: x for a, x in zip(op._schema.arguments, arguments, strict=False)})
        for op, arguments, _ in recorder.calls
    ]


def train_with_floydnets_options():
    operands = torch.randn(5, 1, 1, 2, 2, 8, requires_grad=True)
    pivotal_attention(*operands, torch.tensor([True, False]), dropout=0.5).sum().backward()


@functools.cache
def reached():
    """For each operator: the entry points that call it, and the rows that they set."""
    found = {name: (set(), set()) for name in TABLES}
    calls = [
        (entry_name, entry.function, entry.draw_within(Draw(seed), 30_000))
        for entry_name, entry in ENTRY_POINTS.items()
        for seed in range({"paged_attention": 120, "rope_quant_kvcache": 80}.get(entry_name, 20))
    ]
    calls += [
        (
            "ascend.PagedAttentionOperation",
            run_paged_operation,
            draw_paged_operation(Draw(0), case) | {"profile": "any"},
        )
        for case in CALLS.values()
        if case.qkv
    ]
    calls.append(("floydnet.pivotal_attention", train_with_floydnets_options, {}))
    ascend.set_profile("any")
    try:
        for entry_name, function, call in calls:
            for name, arguments in recorded(function, **call):
                entry_names, rows = found[name]
                entry_names.add(entry_name)
                rows.update(row.name for row in TABLES[name] if is_set(row, arguments))
    finally:
        ascend.set_profile("910B")
    return found


def is_set(row, arguments):
    value = arguments.get(row.name, row.default)
    return torch.is_tensor(value) or value != row.default


@pytest.mark.parametrize("name", TABLES)
def test_every_operator_has_a_function_an_entry_point_and_a_reference(name):
    assert name in {function.__name__ for function in CHOOSERS}
    entry_names, _ = reached()[name]
    assert entry_names
    if name in PUBLIC:
        assert name in entry_names
        assert ENTRY_POINTS[name].exact is getattr(reference, name)
    else:  # a gradient's reference is autograd's on the forward's, and an Ascend form has the entry point's
        assert name.removesuffix("_grad") in reference.__all__ or all("ascend." in n for n in entry_names)


def test_every_operator_has_a_workload():
    timed = set()
    for workload in WORKLOADS:
        if not workload.only_by_name:
            shape = Shape(heads=2, kv_heads=1, head_size=32, length=32)
            timed.update(name for name, _ in recorded(workload.prepare(shape).ours))
    assert timed == TABLES.keys()


@pytest.mark.parametrize("name", TABLES)
def test_a_public_function_reaches_every_row(name):
    """A row is an argument that some entry point sets, or a result of some form."""
    results = {r for f in all_forms() if f.operator == name for r in f.results}
    unreached = {row.name for row in TABLES[name]} - reached()[name][1] - results
    # The gradient's struct holds the forward's, whose lse it does not need.
    assert unreached == ({"lse"} if name == "attention_grad" else set())


def all_forms():
    return [
        form for chooser in CHOOSERS.values() for form in inspect.getclosurevars(chooser).nonlocals["forms"]
    ]


def unlike_the_default(parameter):
    if isinstance(parameter.default, bool):
        return not parameter.default
    return (
        3
        if parameter.annotation in (int, float, int | None, float | None)
        else torch.ones(1, 1, device="meta")
    )


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_parameter_reaches_its_row_even_if_it_is_the_only_option(name):
    """Meta tensors skip the kernel's checks, so any option may stand alone, and a short form would show."""
    function = getattr(attnkit, name)
    parameters = inspect.signature(function).parameters
    required = {
        n: torch.ones(1, 1, 1, 1, device="meta") for n, p in parameters.items() if p.default is p.empty
    }
    rows = {row.name: row for row in TABLES[name]}
    # Other tests see these in the results.
    assert parameters.keys() - rows.keys() <= {"return_lse", "return_scores", "out_dtype", "plan"}
    for option in parameters.keys() & rows.keys() - required.keys():
        assert parameters[option].default == rows[option].default
        call = required | {option: unlike_the_default(parameters[option])}
        ((_, arguments),) = recorded(function, **call)
        assert all(arguments[key] is x or (type(x) is int and arguments[key] == x) for key, x in call.items())


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_takes_the_same_arguments(name):
    ours, exact = (inspect.signature(getattr(module, name)) for module in (attnkit, reference))
    exact.bind(**dict.fromkeys(ours.parameters))
    assert all(
        p.default == ours.parameters[n].default
        for n, p in exact.parameters.items()
        if p.kind != p.VAR_KEYWORD
    )


def test_a_signature_that_differs_from_its_table_is_refused():
    def write_kv_cache(
        key, value, key_cache, value_cache, slots, *, key_scale, value_scale, key_zero, plan, extra
    ): ...

    with pytest.raises(
        TypeError, match=r"write_kv_cache: its signature and its forms differ in extra, .*, value_zero"
    ):
        implemented_by(serving_operators.WRITE_KV_CACHE)(write_kv_cache)


def test_context_parallel_decode_knows_the_kind_of_every_option():
    """One that depends on positions would otherwise get a shard's positions, and give a wrong result."""
    paged, own = (
        inspect.signature(f).parameters for f in (attnkit.paged_attention, _decode.context_parallel_decode)
    )
    assert paged.keys() - own.keys() == {*_decode._SHARED_OPTIONS, *_decode._RANKS_OWN_OPTIONS}


def test_a_step_knows_which_options_need_another_plan():
    """With one left out, a layer on a GPU would be given an earlier layer's plan, and refuse it."""
    tables = (TABLES[name] for name in ("paged_attention", "sparse_attention", "lightning_indexer"))
    options = {row.name for table in tables for row in table if "Tensor" not in row.kind}
    assert options == {*step_plans._PLANNED_OPTIONS, "scale", "softcap"}
