"""For the tests that fork, cap or measure a process, and so need one to themselves."""

import contextlib
import importlib.util
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="no thread would start")


def load_other_core():
    """Puts the build of the kernels that ATTNKIT_TEST_CORE names, if any, in place of the installed one."""
    if other_core := os.environ.get("ATTNKIT_TEST_CORE"):
        os.environ["ATTNKIT_TEST_CORE"] = os.path.abspath(other_core)  # for children, which start elsewhere
        spec = importlib.util.spec_from_file_location("attnkit._core", other_core)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def run(function, **environment):
    """Calls a test module's function in a new interpreter with two threads, and gives what it printed."""
    folder = str(Path(inspect.getfile(function)).parent)
    call = "import fresh_process; fresh_process.load_other_core(); "
    call += f"import {function.__module__} as m; m.{function.__name__}()"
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
