import functools
import itertools
import math

import pytest
import torch
from drawing import FLOATS, same_bits
from error_bounds import assert_typically_near_unfused, floyd_bounds
from training_cases import (
    FLOYD_OPERANDS,
    assert_accurate,
    assert_within_bounds,
    draw_floyd,
    operands_for,
    results_and_gradients,
    unfused_floyd,
)

import attnkit
from attnkit import reference
from attnkit.floydnet import pivotal_attention

FLOYDNET_OPERANDS = ("q_ik", "k_ij", "v_ij", "k_jk", "v_jk")


def operands(n=5, m=7, k=6, size=8, batch=2, heads=3, dtype=torch.float32, names=FLOYD_OPERANDS):
    shapes = [(n, m), (n, k), (n, k), (k, m), (k, m)]
    return {
        name: torch.randn(batch, heads, *s, size).to(dtype) for name, s in zip(names, shapes, strict=True)
    }


@pytest.fixture
def floydnet():
    return pytest.importorskip("floydnet")


def check(call, label="", operands=FLOYD_OPERANDS):
    assert_accurate(
        attnkit.floyd_attention, reference.floyd_attention, unfused_floyd, floyd_bounds, call, operands, label
    )


def step(call):
    return results_and_gradients(attnkit.floyd_attention, call, FLOYD_OPERANDS)


def test_random_calls_match_fp64_autograd(isa, seeds, nan_in_new_tensors):
    for seed in seeds(25):
        check(draw_floyd(seed), f"seed {seed}", operands_for(seed, FLOYD_OPERANDS))


@functools.cache
def calls_in_fp32():
    """Each with PyTorch's output and the exact one."""
    calls = [call for call in map(draw_floyd, range(90)) if call["query"].dtype == torch.float32]
    return [(call, unfused_floyd(**call), reference.floyd_attention(**call)) for call in calls]


def test_the_typical_error_in_fp32_is_near_unfused_pytorchs(isa):
    assert_typically_near_unfused(attnkit.floyd_attention, calls_in_fp32())


LARGE_SIZES = [pytest.param(sizes, marks=pytest.mark.large) for sizes in ((131, 70, 135), (67, 193, 66))]


@pytest.mark.parametrize("sizes", [*LARGE_SIZES, (1, 1, 300), (65, 1, 2), (33, 34, 1)])
def test_many_tiles_and_thin_axes(isa, sizes):
    check(draw_floyd(sum(sizes), sizes))


@pytest.mark.parametrize(
    ("dtype", "parity"), [(torch.float32, 0), pytest.param(torch.bfloat16, 1, marks=pytest.mark.large)]
)
def test_a_bias_of_every_shape_gets_its_gradient(isa, dtype, parity, nan_in_new_tensors):
    """Each dtype takes half of the shapes."""
    call = operands(n=3, m=18, k=67, batch=2, heads=2, dtype=dtype)
    shapes = itertools.product((1, 2), (1, 2), (1, 3), (1, 18), (1, 67))
    for shape in (*(shape for shape in shapes if shape.count(1) % 2 == parity), (18, 1), (67,), ()):
        bias = torch.randn(shape).masked_fill(torch.rand(shape) < 0.2, -math.inf)
        functions = attnkit.floyd_attention, reference.floyd_attention, floyd_bounds
        ours, _, _ = assert_within_bounds(*functions, call | {"mask": bias}, ["mask"], f"a bias {shape}")
        assert not ours["mask"][bias.isneginf()].any()


def test_heads_narrower_than_a_tile_of_weights(isa):
    check(operands(n=40, m=47, k=70, size=3, batch=1, heads=1, dtype=torch.bfloat16))


def test_pivots_in_several_blocks_and_the_largest_head():
    check(operands(n=66, m=2, k=270, size=1024, batch=1, heads=1, dtype=torch.bfloat16))


@pytest.mark.parametrize("axis", ["batch", "heads", "n", "m", "k"])
def test_an_empty_axis_gives_zeros(isa, axis):
    call = operands(**{axis: 0})
    for name, result in step(call).items():
        assert result.shape == call.get(name, call["query"]).shape
        assert not result.any()


@pytest.mark.large
def test_bits_depend_on_neither_the_batch_nor_the_threads(isa):
    call = operands(n=70, m=45, k=130, size=32, batch=3, heads=2, dtype=torch.bfloat16)
    grad_out, bias = torch.randn_like(call["query"]), torch.randn(3, 1, 70, 1, 130)

    def run(threads, rows):
        torch.set_num_threads(threads)
        leaves = [x[rows].requires_grad_() for x in (*call.values(), bias)]
        out = attnkit.floyd_attention(*leaves[:-1], mask=leaves[-1])
        return [x[-1].detach() for x in (out, *torch.autograd.grad(out, leaves, grad_out[rows]))]

    wanted = run(1, slice(None))
    for threads, rows in (2, slice(None)), (3, slice(2, 3)), (64, slice(1, 3)):
        assert all(map(same_bits, run(threads, rows), wanted))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_pivot_masked_everywhere_gets_exactly_zero(isa, dtype, nan_in_new_tensors):
    call = operands(n=35, m=34, k=70, batch=1, heads=1, dtype=dtype)
    _, *gradients = step(call | {"mask": torch.arange(70) != 66}).values()
    assert all(x.isfinite().all() for x in gradients)
    for gradient in (*(x.transpose(2, 3) for x in gradients[1:3]), *gradients[3:]):
        assert not gradient[:, :, 66].any()
        assert gradient[:, :, 65].any()


def test_a_huge_finite_mask_keeps_the_sum(isa):
    call = operands(k=100)
    results = step(call | {"mask": torch.tensor(torch.finfo(torch.float32).min)})
    flat = step(call | {"scale": 0.0})
    for name in "out", "value1", "value2":
        torch.testing.assert_close(results[name], flat[name])


def test_the_output_is_laid_out_like_the_query():
    projection = torch.randn(2, 9, 9, 5, 3, 16)
    call = dict(zip(FLOYD_OPERANDS, projection.permute(3, 0, 4, 1, 2, 5), strict=True))
    assert attnkit.floyd_attention(**call).permute(0, 2, 3, 1, 4).is_contiguous()
    check(call)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"key2": c["key2"].transpose(2, 3)}, "key2 has shape .* K=6, M=7.*: axis K differs"),
        (lambda c: {"value1": c["key2"], "key2": c["value1"]}, "value1 has shape .*: axis N differs"),
        (lambda c: {"value2": c["value2"][:, :, :, 1:]}, "value2 has shape .*: axis M differs"),
        (lambda c: {"key1": c["key1"][..., 1:]}, "key1 has shape .*: axis D differs"),
        (lambda c: {"value1": c["value1"][:, :1]}, "value1 has shape .*: axis H differs"),
        (lambda c: {"query": c["query"][0]}, r"query has shape .* needs \[B, H, N, M, D\]"),
        (lambda c: {"key1": c["key1"].half()}, "key1 has dtype float16, but needs float32"),
        (lambda c: {"query": c["query"].double()}, "query has dtype torch.float64"),
        (lambda c: {"mask": torch.ones(5, 6, 7)}, "mask has shape .*: axis M differs"),
        (lambda c: {"mask": torch.ones(6, dtype=torch.int32)}, "mask has dtype int32"),
        (lambda c: {"scale": math.inf}, "scale is inf"),
        (lambda c: {"softcap": -1.0}, "softcap is -1"),
        (lambda c: operands(size=1025), "query has D=1025"),
        (lambda c: {"key1": torch.ones(()).expand(2, 3, 5, 1 << 21, 8)}, "key1 has K=2097152"),
    ],
)
def test_bad_input(change, message):
    call = operands()
    with pytest.raises(ValueError, match=f"floyd_attention: {message}"):
        attnkit.floyd_attention(**call | change(call))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.7, "softmax_cap": 2.0},
        {"attn_mask": torch.rand(2, 1, 9, 1, 70) < 0.5},
        {"attn_mask": torch.rand(9, 7, 1) < 0.5},  # A row that is wholly excluded gives a plain mean.
        {"attn_mask": torch.rand(9, 7, 70) < 0.5, "inf": 1.5, "softmax_cap": 3.0},
        {"attn_mask": torch.randn(3, 1, 7, 70)},
        {"attn_mask": torch.arange(70) % 3},
        {"dropout": 1.0},
    ],
)
def test_the_drop_in_matches_the_floydnet_package(floydnet, isa, options):
    call = operands(n=9, m=7, k=70, names=FLOYDNET_OPERANDS) | options
    ours, theirs = (
        results_and_gradients(f, call, (*FLOYDNET_OPERANDS, "attn_mask"))
        for f in (pivotal_attention, floydnet.pivotal_attention)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=2e-5)


def test_the_drop_in_serves_floydnets_own_block(floydnet, monkeypatch):
    block = floydnet.PivotalAttentionBlock(32, 2)
    torch.nn.init.normal_(block.c_proj.weight, std=0.2)
    call = {"x": torch.randn(2, 11, 11, 32), "attn_mask": torch.rand(2, 1, 11, 1, 11) < 0.3}
    theirs = results_and_gradients(block, call, ["x"])
    monkeypatch.setattr(floydnet.transformer, "pivotal_attention", pivotal_attention)
    torch.testing.assert_close(results_and_gradients(block, call, ["x"]), theirs, rtol=1e-5, atol=2e-5)
