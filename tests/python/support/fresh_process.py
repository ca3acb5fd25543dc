"""For the tests that fork, cap or measure a process, and so need one to themselves."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="no thread would start")


def run(function, **environment):
    """Calls a test module's function in a new interpreter with two threads, and gives what it printed."""
    folder = str(Path(inspect.getfile(function)).parent)
    call = f"import {function.__module__} as m; m.{function.__name__}()"
    with subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", f"import sys; sys.path.append({folder!r}); {call}"],
        cwd=Path(__file__).parent,
        env=os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any child that hangs
    assert process.returncode == 0, output + errors
    return output


def thread_count():
    return len(os.listdir("/proc/self/task"))


def mapped_and_resident_bytes():
    return [
        int(pages) * os.sysconf("SC_PAGESIZE") for pages in Path("/proc/self/statm").read_text().split()[:2]
    ]
