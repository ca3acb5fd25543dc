"""A derivative that an operator does not have raises, by whatever route it is asked for."""

import pytest
import torch
from bad_calls import good_call
from drawing import same_bits
from entry_points import as_tuple
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap

import attnkit
from attnkit._ops import training_operators

SERVING = ["paged_attention", "sparse_attention", "lightning_indexer"]
FUSED = ["attention", "floyd_attention"]


def call_of(name):
    shapes = {
        "attention": dict.fromkeys(("query", "key", "value"), (1, 3, 2, 4)),
        "floyd_attention": dict.fromkeys(("query", "key1", "value1", "key2", "value2"), (1, 1, 3, 3, 4)),
        "merge_attention": {"out_a": (3, 4), "lse_a": (3,), "out_b": (3, 4), "lse_b": (3,)},
    }
    if name in shapes:
        return {key: torch.randn(shape) for key, shape in shapes[name].items()}
    call = {key: x for key, x in good_call(name).items() if key != "out"}
    return call | {"top_k": 3, "return_scores": True} if name == "lightning_indexer" else call


def as_function(name, argument=None):
    """A number that depends on one argument, both through the operator and around it; and that argument."""
    call = call_of(name) | ({"scale": torch.tensor(0.25)} if argument == "scale" else {})
    argument = argument or next(key for key in ("query", "key", "out_a") if key in call)

    def function(x):
        # torch.func does not let a function write to a tensor from outside it.
        fresh = {key: cache.clone() for key, cache in call.items() if key.endswith("_cache")}
        results = as_tuple(getattr(attnkit, name)(**call | fresh | {argument: x}))
        return sum(result.sum() for result in results if result is not None) + x.sum()

    return function, call[argument]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x):
    return torch.export.export(Calling(function), (x,), strict=False).module()


def backward(function, x):
    function(x.clone().requires_grad_()).sum().backward()


def tangent_of(function, x):
    return jvp(function, (x,), (torch.ones_like(x),))[1]


def under_grad(function):
    """The inner transform does not track the argument, and hides that the outer one does."""
    return lambda x: grad(lambda factor: factor * function(x * 1))(torch.tensor(2.0))


def under_jvp(function):
    return lambda x: tangent_of(lambda factor: factor * function(x * 1), torch.tensor(2.0))


def with_dual_tensor(function, x):
    with forward_ad.dual_level(), torch.no_grad():
        function(forward_ad.make_dual(x, torch.ones_like(x)))


BACKWARD_ROUTES = {
    "backward": backward,
    "exported": lambda function, x: backward(exported(function, x), x),
    "grad": lambda function, x: grad(function)(x),
    "outer grad": lambda function, x: grad(under_grad(function))(x),
    "grad over jvp": lambda function, x: grad(under_jvp(function))(x),
}
FORWARD_ROUTES = {
    "jvp": tangent_of,
    "dual tensor": with_dual_tensor,
    "exported": lambda function, x: tangent_of(exported(function, x), x),
    "outer jvp": lambda function, x: tangent_of(under_jvp(function), x),
    "jvp over grad": lambda function, x: tangent_of(under_grad(function), x),
}


def assert_each_raises(routes, function, x, error, message):
    assert function(x).isfinite()
    for route in routes.values():
        with pytest.raises(error, match=message):
            route(function, x)


@pytest.mark.parametrize("name", ["paged_attention", "sparse_attention", "rope_quant_kvcache"])
def test_a_serving_operator_has_no_gradient(name):
    routes = dict(BACKWARD_ROUTES)
    if name in SERVING:
        routes["vmap"] = lambda function, x: backward(vmap(function), x[None])
        routes["vmap over grad"] = lambda function, x: vmap(grad(function))(x[None])
    assert_each_raises(routes, *as_function(name), RuntimeError, f"{name} has no gradient")


@pytest.mark.parametrize(
    "name", [*SERVING, *FUSED, "merge_attention", "write_kv_cache", "rope_quant_kvcache", "compress_kv_cache"]
)
def test_no_operator_has_a_forward_mode_derivative(name):
    routes = dict(FORWARD_ROUTES)
    if "cache" not in name:
        routes["vmap"] = lambda function, x: tangent_of(vmap(function), x[None])
    message = f"{name} has no forward-mode derivative"
    assert_each_raises(routes, *as_function(name), NotImplementedError, message)


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_gradient_has_no_derivative(name):
    function, x = as_function(name)
    routes = {
        "grad": lambda function, x: grad(lambda x: grad(function)(x).sum() + x.sum())(x),
        "exported": lambda function, x: torch.autograd.functional.hessian(exported(function, x), x),
        "jacrev": lambda function, x: torch.func.jacrev(torch.func.jacrev(function))(x),
        # This finds a tangent by differentiating the backward pass with respect to the output's gradient.
        "double backward": lambda function, x: torch.autograd.functional.jvp(function, x, x),
    }
    assert_each_raises(routes, function, x, RuntimeError, f"{name}_grad has no gradient")
    _, pull_back = torch.func.vjp(function, x)
    with pytest.raises(NotImplementedError, match=f"{name}_grad has no forward-mode derivative"):
        tangent_of(pull_back, torch.tensor(1.0))


@pytest.mark.parametrize("name", [*FUSED, "paged_attention"])
def test_a_tensor_that_stands_for_a_number_has_no_derivative(name):
    """PyTorch reads the number out before the operator is called, and torch.export refuses that."""
    function, scale = as_function(name, "scale")
    error = (
        (ValueError, f"{name}: scale requires grad") if name in FUSED else (RuntimeError, "has no gradient")
    )
    for routes, raised in (
        (BACKWARD_ROUTES, error),
        (FORWARD_ROUTES, (NotImplementedError, "no forward-mode")),
    ):
        assert_each_raises({k: f for k, f in routes.items() if k != "exported"}, function, scale, *raised)


def test_slopes_that_need_a_gradient_are_refused_by_name():
    call = call_of("attention")
    routes = BACKWARD_ROUTES | {"vmap": lambda function, x: backward(vmap(function), x[None])}

    def function(slopes):
        return attnkit.attention(**call, alibi_slopes=slopes).sum()

    assert_each_raises(routes, function, torch.rand(2), ValueError, "attention: alibi_slopes requires grad")


@pytest.mark.parametrize("name", ["paged_attention", "sparse_attention", "merge_attention"])
def test_out_is_refused_where_a_gradient_is_needed(name):
    call = call_of(name)
    first = "query" if "query" in call else "out_a"

    def function(x):
        return as_tuple(getattr(attnkit, name)(**call | {first: x}, out=torch.zeros(x.shape)))[0].sum()

    assert_each_raises(BACKWARD_ROUTES, function, call[first], ValueError, r"needs torch\.no_grad")


def test_the_rings_update_has_no_gradient():
    out, statistic = torch.randn(3, 1, 8), torch.rand(1, 2, 3, 8)
    statistics = dict.fromkeys(("prev_max", "prev_sum", "cur_max", "cur_sum"), statistic)

    def function(x):
        return training_operators.ring_attention_update(prev_out=x, cur_out=out, **statistics).out.sum()

    assert_each_raises(BACKWARD_ROUTES, function, out, RuntimeError, "ring_attention_update has no gradient")


def test_what_was_overwritten_gets_no_gradient_from_what_replaced_it():
    call = good_call("write_kv_cache")

    def function(x):
        cache = x * 2
        attnkit.write_kv_cache(**call | {"key_cache": cache, "value_cache": torch.zeros(x.shape)})
        return cache.sum()

    assert_each_raises(
        BACKWARD_ROUTES, function, call["key_cache"], RuntimeError, "write_kv_cache has no gradient"
    )


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("paged_attention", "out"),
        ("sparse_attention", "out"),
        ("merge_attention", "out"),
        ("write_kv_cache", "value_cache"),
        ("rope_quant_kvcache", "key_cache"),
        ("compress_kv_cache", "key_cache"),
    ],
)
def test_a_view_with_the_negative_bit_is_read_but_not_written(name, written):
    def negative_view(x):
        return torch.complex(x, -x).conj().imag

    call = call_of(name)
    first = next(key for key in ("query", "key", "out_a") if key in call)
    target = torch.zeros(call.get(written, call[first]).shape)
    function, view = getattr(attnkit, name), negative_view(target)
    with pytest.raises(ValueError, match=f"{name}: {written} is a view with the negative bit"):
        function(**call | {written: view})
    assert not view.any()
    wanted = target.clone()
    function(**call | {written: wanted})
    function(**call | {written: target, first: negative_view(call[first])})
    assert same_bits(target, wanted)
