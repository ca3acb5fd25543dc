"""Calls from several Python threads at once."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ascend_entry_points import ENTRY_POINTS
from drawing import Draw, as_numpy
from entry_points import as_tuple
from guarded import tensor_copy

THREADS = 4


def bits(entry, call, use_numpy):
    """Gives the bits of the results and of all that is written. The threads share only the inputs."""
    written = {name: call[name].clone() for name in entry.in_place if call.get(name) is not None}
    call = call | written
    if use_numpy and entry.takes_numpy:
        call = {name: as_numpy(x) for name, x in call.items()}
    try:
        results = as_tuple(entry.function(**call))
    except ValueError as error:
        return str(error)
    return [as_numpy(tensor_copy(x)).tobytes() for x in (*results, *written.values())]


@pytest.fixture
def _frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.usefixtures("_frequent_switches")
def test_every_operator_gives_the_bits_that_it_gives_alone(profile, seeds):
    profile("any")
    jobs = []
    for entry in ENTRY_POINTS.values():
        for seed in seeds(4):
            call = entry.draw_within(Draw(seed), 1_000_000)
            jobs.append((entry, call, seed % 2))
        first = next(name for name, x in call.items() if torch.is_tensor(x))
        jobs.append((entry, call | {first: call[first].double()}, seed % 2))
    wanted = [bits(*job) for job in jobs]
    assert sum(isinstance(x, str) for x in wanted) == len(ENTRY_POINTS)
    together = threading.Barrier(THREADS, timeout=120)

    def mismatches(thread):
        wrong = []
        for index, job in enumerate(jobs):  # all in one operator at once
            together.wait()
            wrong += [index] * (bits(*job) != wanted[index])
        order = random.Random(thread).sample(range(len(jobs)), len(jobs))  # and then in different ones
        return wrong + [index for index in order if bits(*jobs[index]) != wanted[index]]

    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(mismatches, range(THREADS))) == [[]] * THREADS
