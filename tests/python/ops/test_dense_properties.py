"""Random calls of dense attention, in which all the options combine, forward and backward."""

import functools
import math

import pytest
import torch
from dense_cases import DENSE_OPERANDS, batches_of, draw_dense, summary_of
from drawing import Draw, as_numpy, same_bits
from error_bounds import assert_typically_near_unfused, assert_within, dense_bounds
from training_cases import (
    assert_all_within,
    assert_near_unfused,
    exact_and_bounds,
    operands_for,
    results_and_gradients,
    unfused_dense,
    upstream_gradients,
)

import attnkit
from attnkit import reference

pytestmark = pytest.mark.usefixtures("nan_in_new_tensors")

SEEDS = 120


@functools.lru_cache(2 * SEEDS)  # fp64 takes most of the time, and is the same for every instruction set
def case(seed, extremes=True):
    call = draw_dense(seed, extremes)
    return call, *exact_and_bounds(
        reference.attention, dense_bounds, call, operands_for(seed, DENSE_OPERANDS)
    )


def step(function, call, seed, **options):
    return results_and_gradients(function, call, operands_for(seed, DENSE_OPERANDS), **options)


def label_of(seed, call):
    return f"seed {seed} ({summary_of(call)})"


def check(seed):
    call, exact, bounds = case(seed)
    assert_all_within(step(attnkit.attention, call, seed), exact, bounds, label_of(seed, call))


def test_every_element_is_within_its_bound(isa, seeds):
    for seed in seeds(SEEDS):
        check(seed)


def test_the_largest_error_is_near_unfused_pytorchs(isa, seeds):
    for seed in seeds(24):
        call, exact, bounds = case(seed, extremes=False)
        ours, unfused = (step(function, call, seed) for function in (attnkit.attention, unfused_dense))
        assert_near_unfused(ours, unfused, exact, bounds, label_of(seed, call))


@functools.cache
def calls_in_fp32():
    """Each with PyTorch's output and the exact one."""
    calls = (draw_dense(seed, extremes=False) | {"return_lse": False} for seed in range(90))
    calls = [call for call in calls if call["query"].dtype == torch.float32]
    return [(call, unfused_dense(**call), reference.attention(**call)) for call in calls]


def test_the_typical_error_in_fp32_is_near_unfused_pytorchs(isa):
    assert_typically_near_unfused(attnkit.attention, calls_in_fp32())


def taken_out(call, number):
    """One sequence as a call of its own, and where each of its tensors lies in the whole call's."""
    packed = "cu_seqlens_q" in call
    batch = list(batches_of(call))[number if packed else 0]
    if not packed:
        batch.sequences = batch.rows = batch.slots = slice(number, number + 1)
    places = dict.fromkeys(("query", "out", "lse"), batch.rows) | dict.fromkeys(("key", "value"), batch.slots)
    alone = {name: x[places[name]] if name in places else x for name, x in call.items() if "cu_" not in name}
    if "alibi_slopes" in call and call["alibi_slopes"].ndim == 2:
        alone["alibi_slopes"] = call["alibi_slopes"][number]
    if "mask" in call:
        mask = call["mask"][(None,) * (4 - call["mask"].ndim)]
        alone["mask"] = mask[batch.part_of(mask.shape)]
        if len(mask) > 1:  # otherwise its gradient sums over the sequences
            places["mask"] = batch.part_of(mask.shape)
    return alone, places


def copy_in_same_layout(x):
    """On a GPU the strides and the alignment choose the kernel, and so the bits."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def nan_outside(x, place):
    spoiled = copy_in_same_layout(x).fill_(math.nan)
    spoiled[place] = x[place]
    return spoiled


def test_bits_depend_on_neither_the_threads_nor_the_other_sequences(isa, seeds):
    for seed in seeds(36):
        call, exact, _ = case(seed)
        upstream = {name: exact[name] for name in ("out", "lse") if name in exact}
        upstream = dict(zip(upstream, upstream_gradients(upstream.values()), strict=True))
        torch.set_num_threads(1)
        wanted = step(attnkit.attention, call, seed)
        torch.set_num_threads(2 + seed % 3)
        for name, x in step(attnkit.attention, call, seed).items():
            assert same_bits(x, wanted[name]), f"{label_of(seed, call)}, {name} on more threads"

        # Dropout knows a row by its number in the call, which only the first sequence keeps.
        count = len(call["cu_seqlens_q"]) - 1 if "cu_seqlens_q" in call else len(call["query"])
        alone, places = taken_out(call, 0 if "dropout" in call else seed // 2 % count)
        own = step(attnkit.attention, alone, seed, upstream=[x[places[n]] for n, x in upstream.items()])
        spoiled = call | {name: nan_outside(call[name], places[name]) for name in ("query", "key", "value")}
        among_nan = step(
            attnkit.attention,
            spoiled,
            seed,
            upstream=[nan_outside(x, places[n]) for n, x in upstream.items()],
        )
        for name in places.keys() & wanted.keys():
            part = wanted[name][places[name]]
            assert same_bits(own[name], part), f"{label_of(seed, call)}, {name} alone"
            assert same_bits(among_nan[name][places[name]], part), f"{label_of(seed, call)}, {name} among NaN"


def rows_that_see(call, marked):
    """Of each row, whether it sees a key that is marked [..., Lk, Hkv], and whether that key has weight."""
    group = call["query"].shape[-2] // marked.shape[-1]
    sees = torch.zeros(call["query"].shape[:-1], dtype=torch.bool)
    for batch in batches_of(call):
        own = marked[batch.slots].repeat_interleave(group, 2).transpose(1, 2)[:, :, None]
        sees[batch.rows] = (own & ~batch.mask.isneginf()).any(-1).transpose(1, 2)
    return sees, reference.attention(**call | {"value": marked[..., None], "return_lse": False})[
        ..., 0
    ] > 1e-6


@functools.lru_cache(SEEDS)
def case_with_marked_keys(seed):
    call = case(seed)[0] | {"return_lse": True}
    draw, marked = Draw.after(seed), torch.zeros(call["key"].shape[:-1], dtype=torch.bool)
    if marked.numel():
        marked.view(-1)[torch.randint(marked.numel(), (draw.choice((1, 3, 10)),))] = True
    return call, marked, *rows_that_see(call, marked)


@pytest.mark.parametrize("operand", ["key", "value"])
def test_what_is_not_finite_reaches_only_the_rows_that_see_it(isa, seeds, operand):
    for seed in seeds(60):
        (call, marked, sees, weighs), (_, exact, bounds) = case_with_marked_keys(seed), case(seed)
        poison, channel = (math.nan, math.inf, -math.inf)[seed % 3], seed % call[operand].shape[-1]
        label, spoiled = f"{label_of(seed, call)} with {poison}", copy_in_same_layout(call[operand])
        spoiled[..., channel][marked] = poison
        clean_out, clean_lse = attnkit.attention(**call)
        out, lse = attnkit.attention(**call | {operand: spoiled})
        assert same_bits(out[~sees], clean_out[~sees]), label
        assert same_bits(lse[~sees], clean_lse[~sees]), label
        if operand == "value":
            others = torch.arange(out.shape[-1]) != channel
            assert not out[..., channel][weighs].isfinite().any(), label
            assert_within(out[..., others], exact["out"][..., others], bounds["out"][..., others], label)
            torch.testing.assert_close(lse, clean_lse, msg=label)
        elif math.isnan(poison):  # no finite mask outweighs it
            assert out[sees].isnan().all(), label
            assert lse[sees].isnan().all(), label


def test_leading_axes_broadcast(seeds):
    for seed in seeds(20):
        draw = Draw(seed)
        leading = [draw.randint(1, 3) for _ in range(draw.randint(0, 3))]
        shapes = {
            "query": (5, 4, 8),
            "key": (7, 2, 8),
            "value": (7, 2, 3),
            "mask": (4, 5, 7),
            "alibi_slopes": (4,),
        }
        whole = draw.choice(("query", "key", "value"))
        call = {"dropout": 0.3, "seed": seed, "return_lse": True}
        for name, shape in shapes.items():
            some = [draw.choice((size, 1)) for size in leading[draw.randint(0, len(leading)) :]]
            call[name] = torch.randn(*(leading if name == whole else some), *shape)
        exact = step(reference.attention, call, seed, convert=torch.Tensor.double)
        torch.testing.assert_close(
            step(attnkit.attention, call, seed), exact, check_dtype=False, rtol=0, atol=1e-4
        )


def test_numpy_arrays_get_the_same_results(seeds):
    for seed in seeds(20):
        call = case(seed)[0] | {"return_lse": False}
        arrays = {name: as_numpy(x) for name, x in call.items()}
        assert attnkit.attention(**arrays).tobytes() == as_numpy(attnkit.attention(**call)).tobytes(), seed
        exact = torch.from_numpy(reference.attention(**arrays))
        torch.testing.assert_close(exact, case(seed)[1]["out"], rtol=1e-9, atol=1e-9)


def test_the_reference_agrees_with_unfused_pytorch(seeds):
    for seed in seeds(24):
        call = draw_dense(seed, extremes=False)
        exact, unfused = (
            results_and_gradients(function, call, DENSE_OPERANDS, torch.Tensor.double)
            for function in (reference.attention, unfused_dense)
        )
        torch.testing.assert_close(exact, unfused, rtol=1e-9, atol=1e-9, msg=f"seed {seed}: {{}}".format)
