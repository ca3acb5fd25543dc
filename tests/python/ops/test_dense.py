import math

import pytest
import torch
from dense_cases import draw_dense
from drawing import same_bits
from error_bounds import dense_bounds
from training_cases import assert_accurate, results_and_gradients, unfused_dense

import attnkit
from attnkit import reference

OPERANDS = ("query", "key", "value", "sinks")


def operands(batch=2, queries=5, keys=7, heads=4, kv_heads=2, size=8, dtype=torch.float32):
    key, value = torch.randn(2, batch, keys, kv_heads, size).to(dtype)
    return {"query": torch.randn(batch, queries, heads, size).to(dtype), "key": key, "value": value}


def check(call, label=""):
    assert_accurate(
        attnkit.attention, reference.attention, unfused_dense, dense_bounds, call, OPERANDS, label
    )


def step(call):
    return results_and_gradients(attnkit.attention, call, OPERANDS)


def test_random_calls_match_fp64_autograd(isa, seeds):
    for seed in seeds(40):
        check(draw_dense(seed, extremes=False), f"seed {seed}")


@pytest.mark.parametrize(
    ("queries", "keys", "window"), [(1100, 1100, None), (520, 1300, 200), (1300, 600, None), (1, 2500, None)]
)
def test_many_tiles(isa, queries, keys, window):
    call = operands(1, queries, keys, 2, 1, 32) | {"causal": True, "window": window, "return_lse": True}
    check(call)


def test_it_agrees_with_pytorchs_attention():
    call = operands(queries=70, keys=70)

    def sdpa(**operands):
        head_major = (x.transpose(1, 2) for x in operands.values())
        return torch.nn.functional.scaled_dot_product_attention(
            *head_major, is_causal=True, enable_gqa=True
        ).transpose(1, 2)

    torch.testing.assert_close(step(call | {"causal": True}), results_and_gradients(sdpa, call, OPERANDS))


@pytest.mark.parametrize("axis", ["batch", "queries", "keys"])
def test_an_empty_axis_gives_zeros(isa, axis):
    results = step(operands(**{axis: 0}) | {"return_lse": True})
    assert results.pop("lse").isneginf().all()
    assert not any(x.any() for x in results.values())


def test_rows_that_see_no_key(isa):
    call = operands(1, 3, 1) | {"value": torch.full((1, 1, 2, 8), 7.0), "causal": True, "scale": 0.0}
    results = step(call | {"return_lse": True})
    assert results["out"][0, :, 0, 0].tolist() == [0, 0, 7]
    assert results["lse"][0, :, 0].tolist() == [-math.inf, -math.inf, 0]
    assert all(results[name].isfinite().all() for name in OPERANDS[:3])


def test_a_huge_finite_mask_keeps_the_sum(isa):
    call = operands(keys=100)
    results = step(call | {"mask": torch.tensor(torch.finfo(torch.float32).min)})
    flat = step(call | {"scale": 0.0})
    for name in "out", "value":
        torch.testing.assert_close(results[name], flat[name])


def test_bits_depend_on_neither_the_batch_nor_the_threads(isa):
    call = operands(3, 600, 800, dtype=torch.bfloat16)
    grad_out = torch.randn_like(call["query"])

    def run(threads, rows):
        torch.set_num_threads(threads)
        leaves = [x[rows].requires_grad_() for x in call.values()]
        out = attnkit.attention(*leaves, causal=True)
        return [x[-1].detach() for x in (out, *torch.autograd.grad(out, leaves, grad_out[rows]))]

    wanted = run(1, slice(None))
    for threads, rows in (2, slice(None)), (3, slice(2, 3)):
        assert all(map(same_bits, run(threads, rows), wanted))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": torch.ones(2, 7, 2, 9)}, "key has shape .*: axis D differs"),
        ({"value": torch.ones(2, 6, 2, 8)}, "value has shape .*: axis Lk differs"),
        ({"value": torch.ones(2, 7, 2, 8).half()}, "value has dtype float16"),
        ({"query": torch.ones(5, 4, 8)}, r"query has shape .* needs \[B, Lq, Hq, D\]"),
        ({"query": torch.ones(2, 5, 3, 8)}, "query has 3 heads"),
        ({"mask": torch.ones(2, 5, 7)}, "mask has shape .*: axis Hq differs"),
        ({"mask": torch.ones(7, requires_grad=True)}, "mask requires grad"),
        ({"sinks": torch.ones(2)}, "sinks has shape"),
        ({"window": 0}, "window is 0"),
        (operands(size=1025), "query has D=1025"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=f"attention: {message}"):
        attnkit.attention(**operands() | changes)
