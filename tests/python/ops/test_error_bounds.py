"""The bounds catch small faults, and those that a figure for the whole tensor hides."""

import functools

import pytest
import torch
from attention_cases import allowed_error, largest_error, unfused
from drawing import FLOATS, junk
from error_bounds import assert_within, dense_bounds, floyd_bounds, merge_bounds, paged_bounds
from training_cases import FLOYD_OPERANDS, assert_within_bounds
from write_checks import assert_written, with_own_caches

import attnkit
from attnkit import reference

pytestmark = pytest.mark.parametrize("dtype", FLOATS)


def two_sequences(dtype, length=200):
    """The second one's values, and so its rows, are a thousandth of the first one's."""
    keys, values = torch.randn(2, 2, length, 1, 32)
    values[1] /= 1000
    call = {"query": torch.randn(2, 4, 32), "key_cache": keys, "value_cache": values}
    indices = {"block_tables": torch.tensor([[0], [1]]), "context_lens": torch.tensor([length] * 2)}
    return {name: x.to(dtype) for name, x in call.items()} | indices


def test_a_spoiled_small_row_is_caught_beside_large_ones(dtype):
    call = two_sequences(dtype)
    out, exact, bound = (
        attnkit.paged_attention(**call),
        reference.paged_attention(**call),
        paged_bounds(call)[0],
    )
    assert_within(out, exact, bound)
    out[1, 2] *= 1 + max(16 * torch.finfo(dtype).eps, 1e-4)
    assert largest_error(out, exact) <= allowed_error(unfused(call, dtype)[0], exact)
    with pytest.raises(AssertionError, match=r"element \(1, 2, "):
        assert_within(out, exact, bound)


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_a_result_that_is_not_finite_is_caught(dtype, spoiler):
    exact = torch.tensor([1, -torch.inf], dtype=torch.float64)
    assert_within(exact.to(dtype), exact, 0.0)
    for result in [spoiler, -torch.inf], [1, spoiler], [1, -1000]:
        with pytest.raises(AssertionError):
            assert_within(torch.tensor(result, dtype=dtype), exact, 0.0)


def test_one_key_too_few_in_a_thousand_is_caught(dtype):
    call = two_sequences(dtype, 1000)
    with pytest.raises(AssertionError):
        assert_within(
            attnkit.paged_attention(**call, window=999),
            reference.paged_attention(**call),
            paged_bounds(call)[0],
        )


def dense_call(dtype):
    operands = {name: torch.randn(2, 70, 2, 32).to(dtype) for name in ("query", "key", "value")}
    return operands | {"mask": torch.randn(70, 70)}


def floyd_call(dtype):
    operands = {name: torch.randn(2, 1, 20, 20, 32).to(dtype) for name in FLOYD_OPERANDS}
    return operands | {"mask": torch.randn(20, 20)}


def merge_call(dtype):
    outs, lses = torch.randn(2, 2, 70, 32).to(dtype), torch.randn(2, 2, 70)
    return {"out_a": outs[0], "lse_a": lses[0], "out_b": outs[1], "lse_b": lses[1]}


@pytest.mark.parametrize(
    ("operator", "make_call", "bounds_of"),
    [
        ("attention", dense_call, dense_bounds),
        ("floyd_attention", floyd_call, floyd_bounds),
        ("merge_attention", merge_call, merge_bounds),
    ],
)
def test_one_spoiled_row_of_any_gradient_is_caught(dtype, operator, make_call, bounds_of):
    call, function = make_call(dtype), getattr(attnkit, operator)

    def spoil(gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        gradient.view(-1, gradient.shape[-1])[-1] *= 1 + max(16 * torch.finfo(dtype).eps, 1e-4)
        return gradient

    def spoiling(name, **leaves):
        leaves[name].register_hook(spoil)
        return function(**leaves)

    for name in call:
        with pytest.raises(AssertionError, match=f", {name}: element"):
            assert_within_bounds(
                functools.partial(spoiling, name), getattr(reference, operator), bounds_of, call, call, ""
            )


def test_a_code_may_go_either_way_only_at_a_tie(dtype):
    key = torch.tensor([[[127, 63.5, 63.25]]], dtype=dtype)
    before = {"key": key, "value": None, "key_cache": junk((1, 1, 1, 3), torch.int8), "value_cache": None}
    before |= {"slots": torch.tensor([0]), "key_scale": junk((1, 1, 1, 1), torch.float32)}
    after = with_own_caches(before)
    attnkit.write_kv_cache(**after)
    assert after["key_cache"].flatten().tolist() == [127, 64, 63]
    after["key_cache"][..., 1] = 63
    assert_written(before, after)
    after["key_cache"][..., 2] = 64
    with pytest.raises(AssertionError, match="wrong code"):
        assert_written(before, after)
