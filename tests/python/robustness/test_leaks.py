"""A hundred thousand calls, accepted and refused, keep no memory and no reference."""

import ctypes
import gc
import sys
import threading
from typing import NamedTuple

import fresh_process
import torch
from ascend_entry_points import ENTRY_POINTS
from drawing import Draw, as_numpy

import attnkit
from attnkit import _core, ascend

CALLS, STRETCHES = 100_000, 4


class Growth(NamedTuple):
    resident_bytes: int
    malloc_bytes: int
    python_blocks: int
    references: int


def malloc_meter():
    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    if (mallinfo2 := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return lambda: 0
    mallinfo2.restype = Info
    return lambda: sum(mallinfo2().counts[4:8:3])  # hblkhd and uordblks


def variants(entry):
    """A small valid call, and the same with a wrong shape, a wrong dtype and a wrong kind of object."""
    draws = [entry.draw(Draw(seed)) for seed in range(12)]
    sizes = [[x.numel() for x in call.values() if torch.is_tensor(x)] for call in draws]
    call = min(zip(draws, sizes, strict=True), key=lambda pair: (0 in pair[1], sum(pair[1])))[0]
    _, second, *_, last = (name for name, x in call.items() if torch.is_tensor(x) and name != "grad_out")
    misshapen = call[last].new_ones(call[last].numel() + 1, 1, 1, 1, 1, 3)
    changes = {}, {last: misshapen}, {second: call[second].double()}, {last: object()}
    calls = [call | change for change in changes]
    return calls + [{name: as_numpy(x) for name, x in call.items()} for call in calls if entry.takes_numpy]


def succeeds(function, call):
    try:
        function(**call)
    except (TypeError, ValueError):
        return False
    return True


def lasting_growth(jobs, rounds):
    """The least of several stretches: a leak shows in each, and an allocator that is settling does not.

    Every other round of the jobs runs on a new thread.
    """
    arguments = [x for _, call in jobs for x in call.values() if hasattr(x, "shape") or type(x) is object]
    in_use = malloc_meter()

    def one_round():
        for job in jobs:
            succeeds(*job)

    def measure_after(count):
        for _ in range(count // 2):
            one_round()
            (thread := threading.Thread(target=one_round)).start()
            thread.join()
        gc.collect()
        sys._clear_type_cache()  # it holds thousands of attributes' names
        _core.release_memory()
        references = sum(sys.getrefcount(x) + (torch.is_tensor(x) and x._use_count()) for x in arguments)
        return fresh_process.mapped_and_resident_bytes()[1], in_use(), sys.getallocatedblocks(), references

    readings = torch.tensor([measure_after(count) for count in [2] + [rounds] * STRETCHES])
    return Growth(*readings.diff(dim=0).amin(0).tolist())


def assert_no_leak(jobs, rounds):
    """A job that kept one allocation or one object a call would exceed these bounds."""
    growth = lasting_growth(jobs, rounds)
    print(growth)
    assert growth.resident_bytes < 1 << 18, growth
    assert growth.malloc_bytes < 24 * rounds, growth
    assert growth.python_blocks < rounds / 2, growth
    assert growth.references == 0, growth


def call_many_times():
    ascend.set_profile("any")
    torch.set_num_threads(1)
    jobs = [(entry.function, call) for entry in ENTRY_POINTS.values() for call in variants(entry)]
    assert sum(succeeds(*job) for job in jobs) == len(jobs) / 4
    assert_no_leak(jobs, CALLS // STRETCHES // len(jobs) + 2)

    # A thread has a workspace and a pool of OpenMP's threads, which have to end with it.
    rows = torch.ones(1, 128, 2, 64).numpy()
    threads = fresh_process.thread_count()
    assert_no_leak([(attnkit.attention, dict.fromkeys(("query", "key", "value"), rows))], 400)
    assert fresh_process.thread_count() < threads + 10

    kept = []
    planted = lasting_growth([(lambda rows: kept.append((rows, rows.copy())), {"rows": rows})], 20)
    assert planted.resident_bytes > 1 << 18, planted
    assert planted.python_blocks >= planted.references == 20, planted


def test_nothing_leaks():
    print(fresh_process.run(call_many_times))
