"""Random calls of dense attention, in which all the options combine, forward and backward."""

import functools

import pytest
import torch
from dense_cases import DENSE_OPERANDS, draw_dense, summary_of
from error_bounds import dense_bounds
from training_cases import assert_all_within, exact_and_bounds, results_and_gradients, unfused_dense

import attnkit
from attnkit import reference

pytestmark = pytest.mark.usefixtures("nan_in_new_tensors")

SEEDS = 120


def operands_of(seed):
    """A float mask takes another path if it needs a gradient, so it does only for every other seed."""
    return [name for name in DENSE_OPERANDS if name != "mask" or seed % 2]


@functools.lru_cache(SEEDS)  # fp64 takes most of the time, and is the same for every instruction set
def case(seed):
    call = draw_dense(seed)
    return call, *exact_and_bounds(reference.attention, dense_bounds, call, operands_of(seed))


def check(seed):
    call, exact, bounds = case(seed)
    ours = results_and_gradients(attnkit.attention, call, operands_of(seed))
    assert_all_within(ours, exact, bounds, f"seed {seed} ({summary_of(call)})")


def test_every_element_is_within_its_bound(isa, seeds):
    for seed in seeds(SEEDS):
        check(seed)


def test_the_reference_agrees_with_unfused_pytorch(seeds):
    for seed in seeds(40):
        call = draw_dense(seed, extremes=False)
        exact, unfused = (
            results_and_gradients(function, call, DENSE_OPERANDS, torch.Tensor.double)
            for function in (reference.attention, unfused_dense)
        )
        torch.testing.assert_close(exact, unfused, rtol=1e-9, atol=1e-9, msg=f"seed {seed}: {{}}".format)
