"""A forked child has none of its parent's OpenMP threads. Its calls still work, and give the same bits."""

import ctypes
import functools
import multiprocessing
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import fresh_process
import numpy as np
import torch

import attnkit
from attnkit import _core

ROWS = np.random.default_rng(0).standard_normal((3, 1, 200, 4, 32), np.float32)


def attend(_=None):
    """The calls are large enough for two threads, and use none of PyTorch's own operators."""
    tensors = map(torch.from_numpy, ROWS)
    return attnkit.attention(*ROWS).tobytes() + attnkit.attention(*tensors).numpy().tobytes()


def in_child(check, fork=os.fork):
    if (child := fork()) == 0:
        signal.alarm(60)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def fork_in_every_way():
    torch.set_num_threads(1)
    wanted = attnkit.attention(*map(torch.from_numpy, ROWS)).numpy().tobytes() * 2
    torch.set_num_threads(2)

    def works(threads=2):
        assert attend() == wanted
        assert fresh_process.thread_count() == _core.threads(2) == threads

    def works_alone_and_so_does_its_child():
        works(1)
        in_child(functools.partial(works, 1))
        assert ThreadPoolExecutor(1).submit(lambda: (attend(), _core.threads(2))).result() == (wanted, 2)

    # Python's hooks do not see a fork that C code makes.
    fork_in_c = ctypes.PyDLL(None).fork
    torch.ones(1 << 20).exp()  # Only PyTorch has started OpenMP's threads so far.
    in_child(functools.partial(works, 1), fork_in_c)
    in_child(works)
    assert attend() == wanted
    in_child(lambda: (works(), in_child(works), works()))
    assert attend() == wanted
    in_child(works_alone_and_so_does_its_child, fork_in_c)

    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(lambda: (attend(), in_child(works))).result()
        done = threading.Event()

        def keep_calling():
            while not done.is_set():
                assert attend() == wanted

        calling = other_thread.submit(keep_calling)
        try:
            for _ in range(5):
                in_child(works)
        finally:
            done.set()
        calling.result()

    with multiprocessing.get_context("fork").Pool(2) as workers:
        assert workers.map_async(attend, range(4)).get(60) == [wanted] * 4
    assert (attend(), _core.threads(2)) == (wanted, 2)


@fresh_process.needs_two_cores
def test_a_forked_child_gives_the_same_bits():
    fresh_process.run(fork_in_every_way)
