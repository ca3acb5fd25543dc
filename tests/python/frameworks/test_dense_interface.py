"""What Python adds to the dense kernels: leading axes, seeds, layouts, and the saved output."""

import itertools
import math

import numpy as np
import pytest
import torch
from drawing import Draw, as_numpy, same_bits
from recorder import Recorder
from torch.nn.functional import scaled_dot_product_attention
from training_cases import FLOYD_OPERANDS, results_and_gradients

import attnkit
from attnkit import reference
from attnkit._ops import leading_axes
from attnkit._ops.training import dense_attention
from attnkit.floydnet import pivotal_attention

OWN_SHAPES = {
    "query": (5, 4, 8),
    "key": (7, 2, 8),
    "value": (7, 2, 3),
    "mask": (4, 5, 7),
    "alibi_slopes": (4,),
}


def operands(batch=2):
    return {name: torch.randn(batch, *OWN_SHAPES[name]) for name in ("query", "key", "value")}


@pytest.mark.parametrize("in_slices", [False, True])
def test_leading_axes_act_as_one_flat_batch(seeds, monkeypatch, in_slices):
    monkeypatch.setattr(leading_axes, "_ELEMENTS_WORTH_A_CALL", 1 if in_slices else math.inf)
    for seed in seeds(25):
        draw = Draw(seed)

        def part_of(sizes, draw=draw):
            return [1 if draw.sometimes(0.3) else size for size in sizes][draw.choice((0, 0, 1)) :]

        sizes = [draw.randint(2, 3) for _ in range(seed % 4)]
        shapes = {name: part_of(sizes) for name in ("query", "key", "value")}
        leading = torch.broadcast_shapes(*shapes.values())
        shapes |= {"mask": part_of(leading), "alibi_slopes": part_of(leading)}
        call = {name: torch.randn(*shapes[name], *own) for name, own in OWN_SHAPES.items()}
        options = {"return_lse": True, "dropout": draw.choice((0.0, 0.3)), "seed": 2**63 - 1 - seed}

        def flat(leading=leading, **call):
            for name, own in OWN_SHAPES.items():
                call[name] = call[name].expand(*leading, *own).reshape(-1, *own)
            return [x.reshape(*leading, *x.shape[1:]) for x in reference.attention(**call)]

        tracked = ("query", "key", "value", "mask")
        ours = results_and_gradients(attnkit.attention, call | options, tracked)
        exact = results_and_gradients(flat, call | options, tracked, torch.Tensor.double)
        torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4, check_dtype=False)
        out, _ = attnkit.attention(**{name: x.numpy() for name, x in call.items()}, **options)
        assert same_bits(torch.from_numpy(out), ours["out"])


def test_a_bias_that_rows_of_a_batch_share_is_never_copied():
    query, bias = torch.randn(2, 16, 128, 1, 2), torch.randn(2, 1, 1, 128, 128, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        attnkit.attention(query, query, query, mask=bias).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= bias.nbytes


def test_operands_that_fold_reach_the_kernel_as_views():
    query, key = torch.randn(2, 3, 4, 5, 8).transpose(2, 3), torch.randn(7, 2, 8)
    with Recorder() as recorder:
        attnkit.attention(query, key, key)
    ((_, arguments, _),) = recorder.calls
    assert [x.data_ptr() for x in arguments[:2]] == [query.data_ptr(), key.data_ptr()]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"key": torch.ones(2, 7, 2, 8)},
            ValueError,
            r"key has shape \[2, 7, 2, 8\], .* broadcast with \[2, 3\]",
        ),
        ({"mask": torch.ones(4, 2, 3, 1, 1, 7)}, ValueError, r"mask has shape .* broadcast to \[2, 3\]"),
        ({"alibi_slopes": torch.ones(2, 4)}, ValueError, r"alibi_slopes has shape \[2, 4\]"),
        ({"value": torch.ones(7, 3)}, ValueError, r"value has shape \[7, 3\], but needs \[..., L, H, D\]"),
        ({"mask": np.ones(7, bool)}, TypeError, "mask has type ndarray"),
        ({"seed": 1.5}, TypeError, "seed has type float"),
        ({"seed": 2**64}, ValueError, "seed is 18446744073709551616, but needs to fit in 64 bits"),
        ({"seed": torch.tensor(1.0)}, ValueError, "seed has dtype float32"),
        ({"seed": torch.tensor([1, 2])}, ValueError, r"seed has shape \[2\]"),
        ({"dropout": "half"}, TypeError, "dropout has type str"),
    ],
)
def test_a_bad_argument_is_named(changes, error, message):
    with pytest.raises(error, match=f"attention: {message}"):
        attnkit.attention(**operands(3) | {"query": torch.ones(2, 3, 5, 4, 8)} | changes)


@pytest.mark.parametrize("convert", [torch.Tensor.clone, as_numpy])
def test_a_seed_is_drawn_or_given(convert):
    call = {name: convert(x) for name, x in operands().items()}

    def dropped(seed=None):
        return attnkit.attention(**call, dropout=0.5, seed=seed).tolist()

    def after_seeding():
        torch.manual_seed(1)
        np.random.seed(1)
        return dropped()

    assert after_seeding() == after_seeding() != dropped()
    state = torch.get_rng_state()
    assert dropped(-2) == dropped(2**64 - 2) == dropped(np.int32(-2)) == dropped(convert(torch.tensor(-2)))
    assert dropped(-2) != dropped(-3)
    attnkit.attention(**call)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("value_size", [8, 4])
def test_the_output_can_lie_in_memory_as_sdpas_does(value_size):
    for order in itertools.permutations(range(3)):
        sizes = (8, 8, value_size)
        inputs = [torch.empty_permuted((2, 3, 5, size), (*order, 3)).normal_() for size in sizes]
        wanted = scaled_dot_product_attention(*inputs)
        out = dense_attention(*(x.transpose(1, 2) for x in inputs), like_query=True).transpose(1, 2)
        torch.testing.assert_close(out, wanted, check_stride=True)
        assert attnkit.attention(*(x.transpose(1, 2) for x in inputs)).is_contiguous()


def test_torch_func_too_takes_the_gradient_from_the_output_before_its_rounding():
    """The output, 20.0625, rounds to 20. Taken from that, the gradient would be 6.3125."""
    key, value = torch.tensor([[100, 101], [20, 20.125]], dtype=torch.bfloat16).view(2, 2, 1, 1)
    gradient = torch.func.grad(lambda query: attnkit.attention(query, key, value).sum())
    assert torch.vmap(gradient)(key.new_zeros(2, 1, 1, 1)).flatten().tolist() == [0.03125] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_output_is_the_same_whether_or_not_a_gradient_is_needed(dtype):
    floyd = dict(zip(FLOYD_OPERANDS, torch.randn(5, 1, 2, 9, 9, 8), strict=True))
    for function, call in (attnkit.attention, operands(8)), (attnkit.floyd_attention, floyd):
        call = {name: x.to(dtype) for name, x in call.items()}
        assert same_bits(function(**call), results_and_gradients(function, call, ["query"])["out"])


def test_a_gradient_may_come_through_the_lse_alone():
    call = operands() | {"return_lse": True}
    ours, exact = (
        results_and_gradients(
            lambda module=module, **call: module.attention(**call)[1], call, ["query", "value"]
        )
        for module in (attnkit, reference)
    )
    torch.testing.assert_close(ours, exact, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floydnets_mask_gets_its_gradient(dtype):
    query, key1, value1, key2, value2 = torch.randn(5, 2, 2, 4, 4, 8)
    call = {"mask": torch.randn(2, 4, 1, 4, dtype=dtype)}
    ours, exact = (
        results_and_gradients(function, call, ["mask"])["mask"]
        for function in (
            lambda mask: pivotal_attention(query, key1, key2, value1, value2, mask),
            lambda mask: reference.floyd_attention(query, key1, value1, key2, value2, mask=mask),
        )
    )
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=1e-5)
