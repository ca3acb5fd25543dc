"""Times calls."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

Sample = TypeVar("Sample")

MOST_EXTRA_SECONDS = 20  # how far a slow workload may overrun to reach its least number of rounds
_LEAST_SAMPLE_SECONDS = 0.002


def time_of(function: Callable[[], object], calls: int = 1) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


def sampler(function: Callable[[], object] | None) -> Callable[[], float]:
    """Warms the function up, and returns one that times it. Short calls are timed many at once."""
    if function is None:
        return lambda: 0
    seconds = time_of(function)
    if seconds < 0.5:
        seconds = min(time_of(function) for _ in range(2))
    if seconds > MOST_EXTRA_SECONDS:
        return lambda: seconds  # so long a call needs no warming up, and is timed once
    calls = max(round(_LEAST_SAMPLE_SECONDS / seconds), 1)
    return lambda: time_of(function, calls)


def sample_in_alternation(
    samplers: Sequence[Callable[[], Sample]], seconds: float, least_rounds: int
) -> list[list[Sample]]:
    """Returns each sampler's samples. They alternate, so that a change in load affects all alike."""
    rounds: list[list[Sample]] = []
    deadline = time.perf_counter() + seconds
    while not rounds or time.perf_counter() < deadline + MOST_EXTRA_SECONDS * (len(rounds) < least_rounds):
        rounds.append([sample() for sample in samplers])
    return [list(column) for column in zip(*rounds, strict=True)]
