"""What the differentiable operators promise as PyTorch operators, and on NumPy arrays."""

import pathlib
import re
import runpy

import pytest
import torch
from drawing import as_numpy, same_bits
from recorder import Recorder
from training_cases import results_and_gradients, upstream_gradients

import attnkit
from attnkit import reference


def floyd_call(nodes):
    operands = torch.randn(2, nodes, nodes, 5, 2, 8).permute(3, 0, 4, 1, 2, 5)
    call = dict(zip(("query", "key1", "value1", "key2", "value2"), operands, strict=True))
    return call | {"mask": torch.rand(nodes, 1, nodes) < 0.8, "softcap": 4.0}


def dense_call(tokens):
    query, key, value = torch.randn(2, tokens, 8, 8).split([4, 2, 2], 2)
    return {
        "query": query,
        "key": key,
        "value": value,
        "sinks": torch.randn(4),
        "causal": True,
        "return_lse": True,
    }


def merge_call(rows):
    shapes = {"out": (rows, 3, 8), "lse": (rows, 3)}
    return {f"{name}_{side}": torch.randn(shape) for side in "ab" for name, shape in shapes.items()}


CALLS = {"floyd_attention": floyd_call, "attention": dense_call, "merge_attention": merge_call}
each_operator = pytest.mark.parametrize("name", CALLS)


def operands_of(call):
    return [name for name, x in call.items() if torch.is_tensor(x) and x.is_floating_point()]


@each_operator
def test_numpy_arrays_give_the_same_bits(name):
    call = CALLS[name](5)
    arrays = {key: as_numpy(x) for key, x in call.items()}
    for module in attnkit, reference:
        for array, tensor in zip(getattr(module, name)(**arrays), getattr(module, name)(**call), strict=True):
            torch.testing.assert_close(torch.from_numpy(array), tensor, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("merge_attention", {}),
        ("floyd_attention", {}),
        ("floyd_attention", {"mask": torch.randn(5, 1, 5)}),
        ("attention", {}),
        ("attention", {"mask": torch.randn(5, 5), "lookahead": 0}),
        ("attention", {"sinks": None, "return_lse": False, "dropout": 0.2}),
        ("attention", {"sinks": None, "mask": torch.randn(2, 1, 1, 5), "top_left": True}),
    ],
)
def test_opcheck_accepts_the_forward_and_the_backward(name, changes):
    call = {key: x for key, x in (CALLS[name](5) | changes).items() if x is not None}
    if "mask" in changes:
        call = {key: x.bfloat16() if key in operands_of(call) else x for key, x in call.items()}
    function = getattr(attnkit, name)
    with Recorder() as recorder:
        function(**call)
        results_and_gradients(function, call, operands_of(call))
    assert len(recorder.calls) == (2 if name == "merge_attention" else 3)
    (op, arguments, _), _, *backward = recorder.calls
    tracked = [
        x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in arguments
    ]
    torch.library.opcheck(op, tracked)
    for op, arguments, _ in backward:
        torch.library.opcheck(op, [x.detach() if torch.is_tensor(x) else x for x in arguments])


def test_a_saved_graph_may_leave_out_the_parameters_that_a_schema_has_gained():
    call = dense_call(5)
    operands, options = list(call.values())[:3], (None, True, None, None, None, call["sinks"])
    out, _, *statistics = torch.ops.attnkit.attention.default(*operands, *options, False)
    wanted = results_and_gradients(attnkit.attention, call | {"return_lse": False}, ["query"])
    (grad_out,) = upstream_gradients([out])
    backward = torch.ops.attnkit.attention_grad.with_sinks
    grad_query, *_ = backward(*operands, *options, out, *statistics, grad_out, None, False)
    assert all(map(same_bits, (out, grad_query), wanted.values()))


@each_operator
def test_a_compiled_step_matches_at_several_sizes(name):
    compiled = torch.compile(
        getattr(attnkit, name),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager" if name == "merge_attention" else "inductor",
    )
    for size in 5, 11:
        call = CALLS[name](size)
        torch.testing.assert_close(
            *(results_and_gradients(f, call, operands_of(call)) for f in (compiled, getattr(attnkit, name)))
        )


def test_a_compiled_merge_may_overwrite_its_first_operand():
    def merge_in_place(call):
        return attnkit.merge_attention(**call, out=call["out_a"])

    call = merge_call(5)
    wanted = attnkit.merge_attention(**call)
    _, lse = torch.compile(merge_in_place, fullgraph=True)(call)
    assert all(map(same_bits, (call["out_a"], lse), wanted))


@pytest.mark.parametrize("name", ["floyd_attention", "attention"])
def test_autocast_casts_the_operands(name):
    call = CALLS[name](5)
    cast = [key for key in operands_of(call) if key != "sinks"]
    wanted = results_and_gradients(getattr(attnkit, name), call, cast, torch.Tensor.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        results = results_and_gradients(getattr(attnkit, name), call, cast)
    assert same_bits(results["out"], wanted["out"])
    assert all(same_bits(results[key], wanted[key].float()) for key in cast)


def first_result(function, call):
    results = function(**call)
    return results[0] if isinstance(results, tuple) else results


fused_gradients = pytest.mark.parametrize(
    ("function", "make_call"),
    [(attnkit.floyd_attention, floyd_call), (attnkit.attention, dense_call)],
)


@fused_gradients
@pytest.mark.parametrize("operand", range(3))
def test_a_second_derivative_raises(function, make_call, operand):
    call = make_call(5)
    tracked = {key: call[key].clone().requires_grad_() for key in list(call)[:3]}
    (gradient,) = torch.autograd.grad(
        first_result(function, call | tracked).sum(), tracked["query"], create_graph=True
    )
    x = list(tracked.values())[operand]
    with pytest.raises(RuntimeError, match=f"{function.__name__}_grad has no gradient"):
        torch.autograd.grad(gradient.sum() + x.sum(), x)


def test_the_merge_has_a_second_derivative():
    call = {"out_a": (5, 8), "lse_a": (5,), "out_b": (5, 8), "lse_b": (5,)}
    operands = [torch.randn(shape, requires_grad=True) for shape in call.values()]

    def second(function):
        first = torch.autograd.grad(function(*operands)[0].square().sum(), operands, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), operands)

    wanted = second(reference.merge_attention)
    torch.testing.assert_close(second(attnkit.merge_attention), wanted, rtol=1e-4, atol=1e-4)


@fused_gradients
def test_a_scale_that_requires_a_gradient_is_refused(function, make_call):
    call, scale = make_call(5), torch.tensor(0.25, requires_grad=True)
    with pytest.raises(ValueError, match="scale requires grad"):
        function(**call, scale=scale)
    assert same_bits(*(first_result(function, call | {"scale": x}) for x in (scale.detach(), 0.25)))


@each_operator
def test_objects_that_are_not_arrays(name):
    call = CALLS[name](5)
    for key in operands_of(call):
        with pytest.raises(TypeError, match=f"{name}: {key} has type list"):
            getattr(attnkit, name)(**call | {key: [1.0]})


def test_the_shortest_paths_example_beats_the_trivial_predictor(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "--steps", "250", "--nodes", "8"])
    runpy.run_path(
        pathlib.Path(__file__).parents[3] / "examples/floyd_shortest_paths.py", run_name="__main__"
    )
    model, trivial = map(float, re.findall(r": (\d+\.\d+)\n", capsys.readouterr().out))
    assert model < 0.7 * trivial
