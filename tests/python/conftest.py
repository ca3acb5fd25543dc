import math
import os
import sys

import fresh_process
import on_cuda
import pytest
import torch

fresh_process.load_other_core()

# With "gpu" or "stand-in", only the kernels' tests run, and they run on the CUDA kernels.
CUDA = os.environ.get("ATTNKIT_TEST_CUDA")
if CUDA:
    sys.modules["attnkit._core"] = on_cuda.CoreOnCuda(sys.modules["attnkit._core"], CUDA)

from attnkit import _core, ascend  # noqa: E402

# A slow build takes a share of each property test's seeds, and each round has seeds of its own.
SEED_FACTOR = float(os.environ.get("ATTNKIT_SEED_FACTOR", "1"))
SEED_ROUND = int(os.environ.get("ATTNKIT_SEED_ROUND", "0"))


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "seeds" in item.fixturenames:
            item.add_marker("seeded")

    def is_for_this_run(item):
        if not CUDA:
            return "device" not in item.fixturenames
        left_out = ["cpu_only", *(["gpu_only", "large"] if CUDA == "stand-in" else [])]
        return {"isa", "device"} & {*item.fixturenames} and not any(map(item.get_closest_marker, left_out))

    config.hook.pytest_deselected(items=[item for item in items if not is_for_this_run(item)])
    items[:] = filter(is_for_this_run, items)


@pytest.fixture(params=["cuda"] if CUDA else _core.supported_isas())
def isa(request):
    """Runs a test once on each instruction set that the CPU has, or on the CUDA kernels."""
    _core.force_isa(None if CUDA else request.param)
    yield request.param
    _core.force_isa(None)


@pytest.fixture
def device():
    """For a test of the CUDA back end alone: where its tensors go, which are then passed as they are."""
    with _core.unchanged():
        yield _core.device


@pytest.fixture
def seeds():
    def of_this_round(count):
        count = math.ceil(count * SEED_FACTOR)
        return range(SEED_ROUND * count, (SEED_ROUND + 1) * count)

    return of_this_round


@pytest.fixture
def nan_in_new_tensors():
    """Makes an element that a kernel leaves unwritten show, where fresh memory would often hold a right 0."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _seeded_and_threads_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def profile():
    """Sets the Ascend profile for one test."""
    yield ascend.set_profile
    ascend.set_profile("910B")


@pytest.fixture
def set_strict():
    yield ascend.set_strict
    ascend.set_strict(False)
