"""Dropout's statistics, and its replay in the backward pass, in dense and in Floyd attention."""

import functools
import math

import pytest
import torch
from dense_cases import starts_of
from drawing import FLOATS, same_bits
from error_bounds import floyd_bounds
from training_cases import FLOYD_OPERANDS, assert_accurate, results_and_gradients, unfused_floyd

import attnkit
from attnkit.floydnet import pivotal_attention


def one_channel_a_key(batch, queries, keys, heads, dtype=torch.float32):
    """The scores are flat, so that the output [B, Lq, Hq, Lk] is dropout's factor for each weight."""
    value = (torch.eye(keys) * keys)[:, None].repeat(batch, 1, heads, 1).to(dtype)
    return {"query": value.new_zeros(batch, queries, heads, 1), "key": 0 * value[..., :1], "value": value}


def dense_gains(chance, seed):
    return attnkit.attention(**one_channel_a_key(18, 48, 128, 6), dropout=chance, seed=torch.tensor(seed))


def floyd_gains(chance, seed, n=48, m=48, k=128):
    """The factors [1, 2, N, M, K], read in the same way."""
    pairs, first, second = (torch.zeros(1, 2, *sizes, k) for sizes in ((n, m), (n, k), (k, m)))
    torch.manual_seed(seed)
    return pivotal_attention(pairs, first, second, first + torch.eye(k) * k, second, dropout=chance)


@pytest.mark.parametrize("gains_of", [dense_gains, floyd_gains])
@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_it_is_independent_along_every_axis_and_from_seed_to_seed(gains_of, chance):
    def noise_of(gains):
        """It has mean 0 and variance 1."""
        return (gains - 1) * math.sqrt((1 - chance) / chance)

    gains = gains_of(chance, 0)
    torch.testing.assert_close(gains[gains != 0].aminmax(), (torch.tensor(1 / (1 - chance)),) * 2)
    noise = noise_of(gains)
    shifts = [(shift, axis) for axis, size in enumerate(noise.shape) for shift in (1, 2, 16) if shift < size]
    others = [1, *(noise.roll(*shift) for shift in shifts), noise_of(gains_of(chance, 1))]
    # A product's mean has twice the variance where the shift is half the axis, so this is six deviations.
    assert max(abs(float((noise * other).mean())) for other in others) < 6 * math.sqrt(2 / noise.numel())
    assert same_bits(gains, gains_of(chance, 0))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_backward_pass_drops_the_weights_that_the_forward_pass_dropped(isa, dtype):
    """With one channel for each query in the output's gradient, the values' gradient shows each weight."""
    call = one_channel_a_key(2, 130, 130, 2, dtype) | {"dropout": 0.3}
    grad_out = call["value"] / 130
    results = results_and_gradients(attnkit.attention, call, ["value"], upstream=[grad_out])
    kept = results["out"] != 0
    assert torch.equal(results["value"].transpose(1, 3) != 0, kept)
    assert abs(float(kept.float().mean()) - 0.7) < 6 * math.sqrt(0.3 * 0.7 / kept.numel())


def test_pytorchs_generator_gives_each_call_its_seed():
    def run():
        return attnkit.attention(**one_channel_a_key(1, 8, 32, 2), dropout=0.5)

    torch.manual_seed(7)
    first, second = run(), run()
    torch.manual_seed(7)
    assert same_bits(run(), first)
    assert not same_bits(second, first)


def test_it_changes_neither_the_lse_nor_with_the_layout_or_the_visible_keys(isa):
    call = one_channel_a_key(2, 70, 70, 2) | {"return_lse": True}
    options = {"dropout": 0.5, "seed": torch.tensor(-3)}
    gains, lse = attnkit.attention(**call, **options)
    torch.testing.assert_close(lse, attnkit.attention(**call)[1])
    packed = {name: call[name].flatten(0, 1) for name in ("query", "key", "value")}
    packed |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts_of([70, 70]))
    assert same_bits(attnkit.attention(**packed, **options), gains.flatten(0, 1))
    trimmed, _ = attnkit.attention(**call, **options, mask=torch.arange(70) >= 37)
    assert torch.equal(trimmed[..., 37:] != 0, gains[..., 37:] != 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_floyd_attention_replays_it_in_the_backward_pass(isa, dtype):
    gains = floyd_gains(0.3, 5, 20, 35, 80).round(decimals=4).bool() / 0.7
    shapes = (20, 35), (20, 80), (20, 80), (80, 35), (80, 35)
    call = {n: torch.randn(1, 2, *s, 16).to(dtype) for n, s in zip(FLOYD_OPERANDS, shapes, strict=True)}
    call["mask"] = torch.randn(2, 1, 35, 80)

    def dropped(query, key1, value1, key2, value2, mask):
        torch.manual_seed(5)
        return pivotal_attention(query, key1, key2, value1, value2, mask, dropout=0.3)

    unfused = functools.partial(unfused_floyd, gains=gains)
    bounds = functools.partial(floyd_bounds, gains=gains)
    assert_accurate(dropped, unfused, unfused, bounds, call, list(call), "dropout")


def test_floyd_attention_refuses_a_chance_above_one():
    with pytest.raises(ValueError, match=r"dropout is 1\.5"):
        pivotal_attention(*torch.ones(5, 1, 1, 2, 2, 8), dropout=1.5)
