import math

import pytest
import torch
from attention_cases import allowed_error, largest_error
from drawing import FLOATS, Draw, same_bits
from error_bounds import merge_bounds
from training_cases import assert_within_bounds, results_and_gradients

import attnkit
from attnkit import reference

STATES = ("out_a", "lse_a", "out_b", "lse_b")


def draw_states(seed):
    draw = Draw(seed)
    rows = [draw.choice((1, 2, 3, 19)) for _ in range(draw.randint(0, 3))] + [1, 2][: draw.randint(0, 2)]
    size = draw.choice((1, 7, 32, 64, 100, 1100))
    call = {}
    for side in "ab":
        empty = torch.rand(rows) < 0.2
        out = torch.randn(*rows, size).masked_fill(empty[..., None], math.nan)
        call[f"out_{side}"] = draw.view(out.to(draw.choice(FLOATS)))
        call[f"lse_{side}"] = draw.view(
            (torch.randn(rows) * draw.choice((0.1, 3, 80))).masked_fill(empty, -math.inf)
        )
    return call


def test_random_states_match_fp64_autograd(isa, seeds):
    for seed in seeds(80):
        call = draw_states(seed)
        ours, exact, _ = assert_within_bounds(
            attnkit.merge_attention, reference.merge_attention, merge_bounds, call, STATES, f"seed {seed}"
        )
        assert ours["out"].dtype == call["out_a"].dtype
        for name, result in ours.items():
            sums = 1e-6 * (call["out_a"].shape[-1] ** 0.5 * 4 if name.startswith("lse_") else 1)
            allowed = allowed_error(exact[name].to(result.dtype), exact[name]) + sums
            assert largest_error(result, exact[name]) <= allowed, (seed, name)


def test_in_place_gives_the_same_bits(isa, seeds):
    for seed in seeds(20):
        call = draw_states(seed)
        wanted = attnkit.merge_attention(**call)
        results = attnkit.merge_attention(**call, out=call["out_a"])
        assert results[0] is call["out_a"]
        assert all(map(same_bits, results, wanted))


@pytest.mark.large
def test_merged_halves_are_the_whole(isa):
    call = {name: torch.randn(2, 300, 4, 64) for name in ("query", "key", "value")}

    def in_halves(query, key, value):
        first, second = (
            attnkit.attention(query, k, v, return_lse=True)
            for k, v in zip(key.chunk(2, 1), value.chunk(2, 1), strict=True)
        )
        return attnkit.merge_attention(*first, *second)

    whole = results_and_gradients(attnkit.attention, call | {"return_lse": True}, call)
    torch.testing.assert_close(results_and_gradients(in_halves, call, call), whole)


def state(value, lse, dtype=torch.float32):
    return torch.full((3, 40), value, dtype=dtype), torch.full((3,), lse)


def test_empty_states(isa):
    empty = attnkit.merge_attention(*state(0.0, -math.inf), *state(0.0, -math.inf))
    assert all(map(torch.equal, empty, state(0.0, -math.inf)))
    assert all(map(torch.equal, attnkit.merge_attention(*empty, *state(7.0, 0.0)), state(7.0, 0.0)))
    assert attnkit.merge_attention(*[torch.ones(0, 4), torch.ones(0)] * 2)[0].shape == (0, 4)


def test_a_nan_lse_on_either_side_shows(isa):
    for states in (state(1.0, math.nan), state(1.0, 0.0)), (state(1.0, 0.0), state(1.0, math.nan)):
        assert all(x.isnan().all() for x in attnkit.merge_attention(*states[0], *states[1]))


def test_a_float32_state_takes_many_16_bit_parts(isa):
    running = state(0.0, -math.inf)
    for value in [1.0] * 512 + [2.0] * 512:
        running = attnkit.merge_attention(*running, *state(value, 0.0, torch.bfloat16), out=running[0])
    torch.testing.assert_close(running, state(1.5, math.log(1024)), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"out_b": torch.ones(3, 41)}, r"out_b has shape \[3, 41\], but needs \[3, 40\]"),
        (lambda c: {"lse_a": torch.ones(3, 1)}, "lse_a has shape"),
        (lambda c: {"lse_b": torch.ones(3).half()}, "lse_b has dtype float16"),
        (lambda c: {"out": torch.ones(3, 40).half()}, "out has dtype float16"),
        (lambda c: {"out_b": c["out"].view(40, 3).T}, "out overlaps out_b"),
        (lambda c: {"out_a": torch.ones(())}, "out_a has 0 axes"),
        (lambda c: {"out_a": c["out_a"].requires_grad_()}, "out is given, but needs torch.no_grad"),
    ],
)
def test_bad_input_writes_nothing(change, message):
    call = dict(zip(STATES, (*state(1.0, 0.0), *state(2.0, 0.0)), strict=True)) | {"out": torch.zeros(3, 40)}
    with pytest.raises(ValueError, match=f"merge_attention: {message}"):
        attnkit.merge_attention(**call | change(call))
    assert not call["out"].any()
