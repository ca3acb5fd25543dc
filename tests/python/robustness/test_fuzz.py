"""A damaged call of any entry point gets a clear error and writes nothing, or gets fp64's answer.

Every array lies between guard pages. If one ends the process, `pytest -s` shows which call touched it.
"""

import collections
import dataclasses
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import guarded
import numpy as np
import pytest
import torch
from ascend_entry_points import ENTRY_POINTS
from drawing import FP8, Draw, unpacked
from entry_points import OWN, as_tuple, has_bounds
from error_bounds import assert_within
from guarded import guarded_results, tensor_copy
from mutations import Mutant
from write_checks import page_values

import attnkit
from attnkit import _core, ascend
from attnkit._ops import seeds as dropout_seeds
from attnkit.cache import OutOfPagesError

MUTANTS_A_CALL = 8
# These serve every entry point and any call that is drawn. Most native operators have derived bounds too.
TOLERANCES = {torch.float16: 0.005, torch.bfloat16: 0.04, torch.int8: 0.04}
# NumPy's and PyTorch's own errors, which a missing check lets through, do not say what is needed.
# The last two are NumPy's for a flag and a dtype, which are clear enough.
CLEAR = re.compile(r"\b(needs?|takes a)\b|\(rule \w+|truth value of an array|data type .* not understood")


def assert_close(name, result, exact, tolerance):
    result = tensor_copy(result)
    assert result.shape == exact.shape, name
    if result.dtype in (torch.uint8, *FP8):  # neighbouring codes have neighbouring bits
        result, exact = (
            x.view(torch.int8) if x.dtype in FP8 else unpacked(x).char() for x in (result, exact)
        )
    if not result.is_floating_point():
        tie = result.dtype == torch.int8  # a code may be rounded the other way
        assert ((result.long() - exact.long()).abs() <= tie).all(), name
        return
    result, exact = result.double(), exact.detach().double()
    # Each row is measured by its own largest entry, or by 1, the size of what is drawn. Ascend's masks are
    # -FLT_MAX, which would excuse any row.
    sizes = exact.abs().where(exact.abs() < 1e30, 0).clamp(min=1)
    largest = sizes.amax(-1, keepdim=True) if sizes.numel() else sizes
    close = ((result - exact).abs() <= tolerance * exact.abs().maximum(largest)) & exact.isfinite()
    wrong = ~(close | (result == exact) | exact.isnan())
    assert not wrong.any(), f"{name} has {result[wrong][:3].tolist()} for {exact[wrong][:3].tolist()}"


def assert_close_pages(part, arguments, values):
    """A tie may choose another grid for a page, so this compares what the codes stand for."""
    names = f"{part}_cache", f"{part}_scale"
    result, _ = page_values({name: tensor_copy(arguments[name]) for name in names}, part)
    exact, step = page_values(values, part)
    steps = 3 if values[names[0]].dtype == torch.uint8 else 1.5
    assert not ((result - exact).abs() > steps * step.abs()).any(), names[0]
    assert torch.equal(result.isnan(), exact.isnan()), names[0]


def assert_within_derived_bounds(entry, values, results):
    """The bounds apply only to the finite elements of a call that is not empty."""
    call = {name: x.item() if isinstance(x, np.generic) else x for name, x in values.items() if x is not None}
    is_empty = any(torch.is_tensor(x) and x.numel() == 0 for x in call.values())
    if not entry.bounds or is_empty or not has_bounds(call):
        return
    # Given `out`, the reference would round its result.
    exact = as_tuple(entry.exact(**{name: x for name, x in values.items() if name != "out"}))
    for index, (result, wanted, bound) in enumerate(zip(results, exact, entry.bounds(call), strict=False)):
        known = wanted.isfinite() & bound.isfinite()
        assert_within(
            tensor_copy(result)[known], wanted.detach().double()[known], bound[known], f"result {index}"
        )


def is_accepted(entry, mutant):
    arguments, values, written = mutant.place(entry.in_place)
    before = {name: block.bytes.copy() for name, block in written.items()}
    try:
        with guarded_results(mutant.draw.sometimes(0.7)):
            results = as_tuple(entry.function(**arguments))
    except (TypeError, ValueError, OutOfPagesError) as error:
        if not CLEAR.search(str(error)):
            raise
        assert all(np.array_equal(written[name].bytes, x) for name, x in before.items()), "it wrote"
        return False

    exact = as_tuple(entry.exact(**values))
    tensors = [x for n, x in values.items() if torch.is_tensor(x) and (x.is_floating_point() or n == "query")]
    tolerance = max(TOLERANCES.get(x.dtype, 2e-4) for x in tensors) if tensors else 0
    assert len(results) == len(exact)
    for index, result in enumerate(results):
        assert_close(f"result {index}", result, exact[index], tolerance)
    assert_within_derived_bounds(entry, values, results)
    for name in written:
        part = name.partition("_")[0]
        if getattr(values.get(f"{part}_scale"), "ndim", 0) != 5:
            assert_close(name, arguments[name], values[name], tolerance)
        elif name.endswith("_cache"):
            assert_close_pages(part, arguments, values)
    for name, block in written.items():
        block.array().view(f"V{block.dtype.itemsize}")[...] = b"\xff" * block.dtype.itemsize
        assert (block.bytes == 255).all(), f"it wrote between the elements of {name}"
    return True


def fuzz(entry, seeds, log=lambda label: None):
    """Counts the calls accepted, under True, and those refused."""
    outcomes, isas = collections.Counter(), _core.supported_isas()
    for seed in seeds:
        draw = Draw(seed)
        elements, threads = (30_000, 1) if seed % 4 else (120_000, 2)
        call = entry.draw_within(draw, elements)
        torch.set_num_threads(threads)
        for index in range(MUTANTS_A_CALL):
            _core.force_isa(isa := isas[(seed + index) % len(isas)])
            mutant = Mutant(call, draw, entry.takes_numpy and index % 2 == 1)
            label = f"seed {seed}.{index}, {isa}, {'NumPy' if mutant.as_numpy else 'torch'}: {mutant.changes}"
            log(label)
            try:
                outcomes[is_accepted(entry, mutant)] += 1
            except Exception as error:
                raise AssertionError(f"{label}: {error!r}") from error
    return outcomes


@pytest.fixture(autouse=True)
def _any_profile(profile):
    profile("any")
    yield
    _core.force_isa(None)


@pytest.fixture(autouse=True)
def _one_seed_for_the_operator_and_the_reference(monkeypatch):
    """A damaged call may have lost its seed."""
    monkeypatch.setattr(dropout_seeds, "draw_seed", lambda like: dropout_seeds.as_seed(like, 5))


def test_every_operator_is_in_the_table():
    """The others compute nothing. test_torch_npu_refusals.py accounts for torch_npu's functions."""
    others = {"check_errors", "isa", "plan", "Plan", "PLATFORMS", "AscendError", "get_profile", "set_profile"}
    others |= {"infer_shape", "tiling", "override_sdpa", "emulate_npu", "set_strict"}
    others |= {name for name in ascend.__all__ if "npu_" in name}
    names = {*attnkit.__all__} - others | {f"ascend.{name}" for name in {*ascend.__all__} - others}
    assert names <= ENTRY_POINTS.keys()


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_damaged_call_is_refused_or_right(name, seeds, pytestconfig):
    log = print if pytestconfig.option.capture == "no" else lambda label: None
    outcomes = fuzz(ENTRY_POINTS[name], seeds(24), log)
    assert min(outcomes[True], outcomes[False]) >= outcomes.total() / 6, outcomes


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_numpy_scalars_serve_as_options(name):
    entry, scalars = ENTRY_POINTS[name], {int: np.int64, bool: np.bool_, float: np.float64}
    for seed in range(6):
        draw = Draw(seed)
        call = entry.draw_within(draw, 30_000)
        mutant = Mutant(call, draw, as_numpy=False)
        mutant.call = {key: scalars.get(type(x), lambda x: x)(x) for key, x in call.items()}
        mutant.strides, mutant.shifts = {}, {}
        assert is_accepted(entry, mutant), f"seed {seed}"


def clamps_its_slots(slots, **call):
    attnkit.write_kv_cache(slots=slots.clip(0) if hasattr(slots, "clip") else slots, **call)


def checks_too_late(**call):
    attnkit.write_kv_cache(**call)
    raise ValueError("it needs something else")


def checks_nothing(**call):
    attnkit.reference.write_kv_cache(**call)


@pytest.mark.parametrize(
    ("faulty", "finding"),
    [(clamps_its_slots, "_cache"), (checks_too_late, "it wrote"), (checks_nothing, "Error")],
)
def test_a_planted_fault_is_found(faulty, finding):
    with pytest.raises(AssertionError, match=finding):
        fuzz(dataclasses.replace(OWN["write_kv_cache"], function=faulty), range(24))


def test_a_read_past_the_end_meets_a_guard():
    code = """
import attnkit, guarded, numpy as np, resource, torch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
row, lse = guarded.Guarded([7], [1], torch.float32, True).array(), np.zeros((), np.float32)
for size in 7, 8:
    attnkit.merge_attention(*[np.lib.stride_tricks.as_strided(row, [size]), lse] * 2)
    print(size, flush=True)
"""
    env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:handle_segv=0"}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(guarded.__file__).parent,
        env=env,
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.returncode) == ("7\n", -signal.SIGSEGV)
