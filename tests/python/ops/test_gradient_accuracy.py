"""What all the keys or all the values share cancels in the gradients, so its rounding must not reach them."""

import functools

import pytest
import torch
from dense_cases import starts_of
from training_cases import FLOYD_OPERANDS, results_and_gradients, unfused_dense, unfused_floyd

import attnkit
from attnkit import reference

pytestmark = [
    pytest.mark.usefixtures("isa"),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"]),
]


def as_dense(query, key, value):
    return attnkit.attention(*(x.view(1, -1, 1, 1) for x in (query, key, value)))


def as_packed(query, key, value):
    starts = {"cu_seqlens_q": starts_of([1]), "cu_seqlens_k": starts_of([2])}
    return attnkit.attention(*(x.view(-1, 1, 1) for x in (query, key, value)), **starts)


def as_first_edges(query, key, value):
    first, second = [x.view(1, 1, 1, -1, 1) for x in (query, key, value)], key.new_zeros(1, 1, 2, 1, 1)
    return attnkit.floyd_attention(*first, second, second, scale=1.0)


def as_second_edges(query, key, value):
    first, second = key.new_zeros(1, 1, 1, 2, 1), [x.view(1, 1, 2, 1, 1) for x in (key, value)]
    return attnkit.floyd_attention(query.view(1, 1, 1, 1, 1), first, first, *second, scale=1.0)


@pytest.mark.parametrize("attend", [as_dense, as_packed, as_first_edges, as_second_edges])
def test_two_values_one_step_apart(dtype, attend):
    """Their mean is a tie in `dtype`. Taken from the rounded output, bf16's dq would be 6.3125."""
    step = {torch.bfloat16: 0.125, torch.float16: 2**-6}[dtype]
    query = torch.zeros(1, dtype=dtype, requires_grad=True)
    attend(
        query, torch.tensor([100, 101], dtype=dtype), torch.tensor([20, 20 + step], dtype=dtype)
    ).backward()
    assert query.grad.item() == step / 4


def dense_call():
    query, key, value = torch.randn(3, 1, 1024, 1, 64)
    return {"query": query, "key": key, "value": value, "causal": True}


def call_with_a_bias_and_dropout():
    query, key, value = torch.randn(3, 1, 200, 2, 40)
    options = {"mask": torch.randn(200, 200), "dropout": 0.1, "seed": torch.tensor(1)}
    return {"query": query, "key": key, "value": value} | options


def floyd_call():
    return {name: torch.randn(1, 1, 24, 24, 32) for name in FLOYD_OPERANDS} | {"mask": torch.randn(24, 24)}


CALLS = {
    dense_call: (attnkit.attention, reference.attention, unfused_dense),
    call_with_a_bias_and_dropout: (attnkit.attention, reference.attention, unfused_dense),
    floyd_call: (attnkit.floyd_attention, reference.floyd_attention, unfused_floyd),
}


def median_row_errors(results, exact):
    """Each row's error is measured against its own length."""
    errors = {name: (results[name] - x).norm(dim=-1) / x.norm(dim=-1) for name, x in exact.items()}
    return {name: float(x.nanmedian()) for name, x in errors.items()}


@functools.cache  # for every instruction set
def case(make_call, dtype, key_offset, value_offset):
    call, (_, exact_function, unfused) = make_call(), CALLS[make_call]
    operands = [name for name in call if name.startswith(("query", "key", "value", "mask"))]
    for name in operands:
        call[name][..., 0] += key_offset * name.startswith("key")
        call[name] = (call[name] + value_offset * name.startswith("value")).to(dtype)
    exact = results_and_gradients(exact_function, call, operands, torch.Tensor.double)
    return call, operands, exact, median_row_errors(results_and_gradients(unfused, call, operands), exact)


@pytest.mark.parametrize(("key_offset", "value_offset"), [(50, 3), (50, 0), (0, 30)])
@pytest.mark.parametrize(
    "make_call", [pytest.param(dense_call, marks=pytest.mark.large), call_with_a_bias_and_dropout, floyd_call]
)
def test_with_offsets_a_median_row_is_as_accurate_as_unfused_pytorchs(
    dtype, make_call, key_offset, value_offset
):
    """One channel of the keys has an offset, as do all the values."""
    call, operands, exact, unfused = case(make_call, dtype, key_offset, value_offset)
    ours = median_row_errors(results_and_gradients(CALLS[make_call][0], call, operands), exact)
    assert {name: (ours[name], unfused[name]) for name in operands if not ours[name] <= unfused[name]} == {}
